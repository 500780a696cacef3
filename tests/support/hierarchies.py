"""The cgroup hierarchies that this host has mounted."""

from pathlib import Path


def mounts():
    """Maps each option of a v1 mount, such as its controllers, to the mount point. For v2 the key is ""."""
    found = {}
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, point, kind, options, *_ = line.split()
        for key in {"cgroup": options.split(","), "cgroup2": [""]}.get(kind, ()):
            found.setdefault(key, Path(point))
    return found


def mount_point(version):
    """That of the hierarchy that filters devices, or None."""
    return mounts().get("devices" if version == 1 else "")


def lacking(version):
    """Why a test of this version cannot run here, or None if it can."""
    if mount_point(version):
        return None
    return f"needs {'a cgroup v1 devices hierarchy' if version == 1 else 'cgroup v2'}, which this host lacks"
