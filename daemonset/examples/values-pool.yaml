# A second release, for a pool of large nodes that use EBS and S3.
# The first release must select other nodes, and it owns the CSIDriver object.
nodeSelector:
  karpenter.sh/nodepool: analytics
gate:
  drivers:
    - ebs.csi.aws.com
s3:
  mountBudget: 16Gi
  reserveBudget: true
  csiDriver:
    create: false
