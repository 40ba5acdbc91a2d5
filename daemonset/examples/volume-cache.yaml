# A read-only data set with a cache on the node's disk, and limits for its daemon.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: s3-cache
spec:
  capacity:
    storage: 1Gi
  accessModes: [ReadOnlyMany]
  storageClassName: ""
  mountOptions:
    - region us-east-1
    - allow-other
    - metadata-ttl 300
  csi:
    driver: s3.csi-node-agent
    volumeHandle: s3-cache
    volumeAttributes:
      bucketName: example-bucket
      cache: emptyDir
      cacheEmptyDirSizeLimit: 200Mi
      # For a cache in memory, add cacheEmptyDirMedium: Memory.
      mountpointContainerResourcesLimitsMemory: 768Mi
      mountpointContainerResourcesLimitsCpu: 1500m
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: s3-cache
spec:
  accessModes: [ReadOnlyMany]
  storageClassName: ""
  volumeName: s3-cache
  resources:
    requests:
      storage: 1Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: s3-cache
spec:
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "ls /data; trap exit TERM; sleep 86400 & wait"]
      volumeMounts:
        - name: data
          mountPath: /data
  volumes:
    - name: data
      persistentVolumeClaim:
        claimName: s3-cache
