"""Checks the host's device nodes, whose majors go stale when a module is reloaded."""

import os
import stat
from collections.abc import Iterator

from reconciler.base.files import followed
from reconciler.config import Paths
from reconciler.core import nodes
from reconciler.core.findings import Code, Finding
from reconciler.core.inventory import Inventory
from reconciler.core.model import Node

_SAMPLES = (*nodes.NAMED.values(), nodes.MIG_CONFIG, nodes.MIG_MONITOR)


def number_at(path: str, *, filesystem: int | None = None) -> tuple[int, int] | None:
    """None unless there is a character device there, and on that file system if one is given."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    if not stat.S_ISCHR(status.st_mode) or filesystem not in (None, status.st_dev):
        return None
    return os.major(status.st_rdev), os.minor(status.st_rdev)


def place(dev: str, node: Node) -> str:
    return dev + nodes.path_of(node).removeprefix("/dev")


def named_by(paths: Paths, path: str) -> str:
    """Where we see what a path in the host's /dev names. NVIDIA's links in /dev/char are absolute."""

    def seen_at(each: str) -> str:
        return paths.dev + each.removeprefix("/dev") if each.startswith("/dev/") else paths.on_host(each)

    return followed(path, seen_at)


def stale(paths: Paths, inventory: Inventory) -> Iterator[Finding]:
    for dev in paths.dev_directories:
        for node in _SAMPLES:
            device, number = inventory.device(node), number_at(place(dev, node))
            if device and number and number[0] != device.major:
                yield Code.STALE_HOST_NODE(
                    f"{place(dev, node)} has major {number[0]}, but its driver now has major {device.major}"
                )
