"""The FUSE protocol, for the helpers that serve a mount."""
