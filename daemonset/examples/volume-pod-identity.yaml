# Each pod reaches the bucket with its own service account's IAM role (IRSA).
# For EKS Pod Identity, leave out the annotation and associate the role with the service account.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: s3-pod-identity
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/example
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: s3-pod-identity
spec:
  capacity:
    storage: 1Gi
  accessModes: [ReadWriteMany]
  storageClassName: ""
  mountOptions:
    - region us-east-1
    - allow-delete
    - allow-overwrite
  csi:
    driver: s3.csi-node-agent
    volumeHandle: s3-pod-identity
    volumeAttributes:
      bucketName: example-bucket
      authenticationSource: pod
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: s3-pod-identity
spec:
  accessModes: [ReadWriteMany]
  storageClassName: ""
  volumeName: s3-pod-identity
  resources:
    requests:
      storage: 1Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: s3-pod-identity
spec:
  serviceAccountName: s3-pod-identity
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
        claimName: s3-pod-identity
