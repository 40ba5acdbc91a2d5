"""The CSI Controller service, which gives each claim a folder in a bucket that exists."""
