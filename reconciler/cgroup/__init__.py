"""Device filters: what the kernel allows a cgroup, and how to add to it."""
