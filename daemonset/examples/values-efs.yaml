# Hold each new node until the EFS driver works, and again whenever it stops working.
# The agent runs unprivileged.
gate:
  mode: continuous
  drivers:
    - efs.csi.aws.com
s3:
  enabled: false
