# A bucket, mounted with the driver's identity, that a non-root pod writes to.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: s3-basic
spec:
  capacity:
    storage: 1Gi # Required by Kubernetes, and not used.
  accessModes: [ReadWriteMany]
  storageClassName: ""
  mountOptions:
    - region us-east-1
    - prefix reports/
    - allow-delete
    - allow-overwrite
  csi:
    driver: s3.csi-node-agent
    volumeHandle: s3-basic # Any text that no other PV uses.
    volumeAttributes:
      bucketName: example-bucket
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: s3-basic
spec:
  accessModes: [ReadWriteMany]
  storageClassName: ""
  volumeName: s3-basic
  resources:
    requests:
      storage: 1Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: s3-basic
spec:
  securityContext:
    runAsNonRoot: true
    runAsUser: 1234
    runAsGroup: 1234
    fsGroup: 2000
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "id > /data/hello.txt; trap exit TERM; sleep 86400 & wait"]
      volumeMounts:
        - name: data
          mountPath: /data
  volumes:
    - name: data
      persistentVolumeClaim:
        claimName: s3-basic
