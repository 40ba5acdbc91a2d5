# Gives each claim a folder of its own in a bucket that exists. Needs controller.enabled=true.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: s3
provisioner: s3.csi-node-agent
parameters:
  bucketName: example-bucket
  prefixPattern: ${pvc.metadata.namespace}/${pv.metadata.name}/
  # With delete, deleting a claim deletes its folder too.
  onDelete: retain
mountOptions:
  - allow-delete
  - allow-overwrite
