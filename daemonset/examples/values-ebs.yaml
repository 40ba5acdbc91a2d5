# Hold each new node until the EBS driver works and the scheduler knows its volume limit.
# The agent runs unprivileged.
gate:
  drivers:
    - ebs.csi.aws.com
s3:
  enabled: false
# The EBS driver does not run on EKS hybrid nodes, so the agent has nothing to wait for there.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [hybrid]}
