# A claim of the class in class.yaml, and a pod that uses it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: s3-claim
spec:
  accessModes: [ReadWriteMany]
  storageClassName: s3
  resources:
    requests:
      # Kubernetes requires a size. Nothing enforces it.
      storage: 1Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: s3-claim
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
        claimName: s3-claim
