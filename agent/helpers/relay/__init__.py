"""The relay: a FUSE server that answers for a dead daemon, from the mount that replaced it."""
