"""A virtual machine like a production node: systemd, cgroup v2 and an older kernel."""
