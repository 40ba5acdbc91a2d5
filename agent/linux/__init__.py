"""The Linux adapter: mounts, cgroups and processes."""
