"""The host adapter: mounts, cgroups and processes."""
