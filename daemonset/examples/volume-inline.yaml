# A bucket written into the pod's spec, with no PV. The chart needs:
#   s3.inlineVolumes.enabled: true
#   s3.inlineVolumes.endpoints: [https://s3.example.com]
apiVersion: v1
kind: Secret
metadata:
  name: s3-inline
stringData:
  key_id: EXAMPLE-KEY-ID
  access_key: EXAMPLE-ACCESS-KEY
---
apiVersion: v1
kind: Pod
metadata:
  name: s3-inline
spec:
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "hostname > /data/hello.txt; trap exit TERM; sleep 86400 & wait"]
      volumeMounts:
        - name: data
          mountPath: /data
  volumes:
    - name: data
      csi:
        driver: s3.csi-node-agent
        nodePublishSecretRef:
          name: s3-inline
        volumeAttributes:
          bucketName: example-bucket
          mountOptions: |
            endpoint-url https://s3.example.com
            force-path-style
            region us-east-1
            allow-delete
            allow-overwrite
