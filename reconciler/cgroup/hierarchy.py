"""Where the hierarchies that filter devices are mounted."""

import os
from contextlib import suppress
from typing import NamedTuple

from reconciler.base.errors import UnreadableError


class Hierarchy(NamedTuple):
    version: int
    root: str

    def directory(self, cgroup: str) -> str:
        return self.root + cgroup.rstrip("/")


def detect(root: str) -> tuple[Hierarchy, ...]:
    """`root` is /sys/fs/cgroup or a single hierarchy. A hybrid host has two, v1 first."""
    root = root.rstrip("/")
    found = []
    for version, marker, below in ((1, "devices.list", "devices"), (2, "cgroup.controllers", "unified")):
        for directory in (root, f"{root}/{below}"):
            if os.path.exists(f"{directory}/{marker}"):
                found.append(Hierarchy(version, directory))
                break
    if not found:
        raise UnreadableError(
            f"no cgroup v2 hierarchy and no v1 devices controller under {root}",
            "Set paths.cgroup to where cgroups are mounted. In a container, mount the host's.",
        )
    return tuple(found)


def identity(hierarchies: tuple[Hierarchy, ...], cgroup: str) -> int | None:
    """The cgroup's inode in the first hierarchy that has it. A recreated cgroup has another."""
    for hierarchy in hierarchies:
        with suppress(OSError):
            return os.stat(hierarchy.directory(cgroup)).st_ino
    return None


def mode(hierarchies: tuple[Hierarchy, ...]) -> str:
    return "hybrid" if len(hierarchies) > 1 else f"v{hierarchies[0].version}"
