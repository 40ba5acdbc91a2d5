# A bucket in another S3 store, with keys of its own. The driver's identity is never used.
apiVersion: v1
kind: Secret
metadata:
  name: s3-secret
stringData:
  key_id: EXAMPLE-KEY-ID
  access_key: EXAMPLE-ACCESS-KEY
  # For a store with a private certificate authority, add its PEM certificates as ca.crt.
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: s3-secret
spec:
  capacity:
    storage: 1Gi
  accessModes: [ReadWriteOnce]
  storageClassName: ""
  # Only this claim can bind the volume, and so use its keys.
  claimRef:
    namespace: default
    name: s3-secret
  mountOptions:
    - endpoint-url https://s3.example.com
    - force-path-style
    - region us-east-1
    - allow-delete
    - allow-overwrite
  csi:
    driver: s3.csi-node-agent
    volumeHandle: s3-secret
    volumeAttributes:
      bucketName: example-bucket
      authenticationSource: secret
    nodePublishSecretRef:
      namespace: default
      name: s3-secret
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: s3-secret
spec:
  accessModes: [ReadWriteOnce]
  storageClassName: ""
  volumeName: s3-secret
  resources:
    requests:
      storage: 1Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: s3-secret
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
      persistentVolumeClaim:
        claimName: s3-secret
