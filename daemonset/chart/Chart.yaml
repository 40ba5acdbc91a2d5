apiVersion: v2
name: csi-node-agent
description: Holds nodes until their storage works, serves S3 volumes in-node, and explains stuck volumes
type: application
version: 0.4.0
appVersion: "0.4.0"
keywords: [csi, storage, s3, mountpoint, taint]
annotations:
  artifacthub.io/license: Apache-2.0
