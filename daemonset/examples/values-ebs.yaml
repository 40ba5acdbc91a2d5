# Hold each new node until the EBS driver works and the scheduler knows its volume limit.
# The agent runs unprivileged.
gate:
  drivers:
    - ebs.csi.aws.com
s3:
  enabled: false
