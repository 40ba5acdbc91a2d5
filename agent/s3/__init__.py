"""The built-in S3 driver: one FUSE daemon per volume and identity, as a process on the node."""
