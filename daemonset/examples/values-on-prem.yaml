# A cluster with an S3 store of its own. PersistentVolumes then name only their bucket.
# For a private certificate authority, add: --set-file s3.caBundle=ca.pem
s3:
  defaults:
    endpoint: https://s3.example.com
    mountOptions:
      - region us-east-1
      - force-path-style
  # A second store, which a volume may choose with `endpoint` in its Secret.
  secretEndpoints:
    - https://archive.example.com
extraEnv:
  # These nodes have no instance metadata, so daemons need not wait for it.
  - name: AWS_EC2_METADATA_DISABLED
    value: "true"
