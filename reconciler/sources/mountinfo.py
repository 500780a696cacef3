"""/proc/PID/mountinfo, and the traces that NVIDIA's hook leaves in it."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from reconciler.config import Paths
from reconciler.devices import DYNAMIC_DRIVERS
from reconciler.errors import UnreadableError
from reconciler.model import Injection, Node, Spec, Toolkit
from reconciler.nvidia import hostnodes, nodes
from reconciler.sources.files import MIB, read_bytes

LIMIT = 16 * MIB

_LINE = re.compile(rb"[0-9]+ [0-9]+ ([0-9]{1,4}):([0-9]{1,7}) (\S+) (\S+) .* - .*")
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2})")
_DELETED = "//deleted"
_CAPS = "/dev/nvidia-caps"


class Mount(NamedTuple):
    filesystem: int  # its st_dev
    source: str  # the path within that file system
    point: str


def parse(data: bytes) -> Iterator[Mount]:
    """The mounts at or below /dev/nvidia*."""
    for line in data.split(b"\n"):
        if b" /dev/nvidia" not in line:
            continue
        match = _LINE.fullmatch(line)
        if not match:
            raise UnreadableError(f"mountinfo has a line that is not a mount: {line[:60]!r}")
        source, point = (os.fsdecode(_ESCAPE.sub(lambda m: bytes([int(m[1], 8)]), match[i])) for i in (3, 4))
        if point.startswith("/dev/nvidia"):
            yield Mount(os.makedev(int(match[1]), int(match[2])), source, point)


def read_injection(paths: Paths, pid: int, spec: Spec, toolkit: Toolkit) -> Injection:
    """Raises OSError once the process is gone."""
    hosts = {os.stat(dev).st_dev: dev for dev in paths.dev_directories if os.path.isdir(dev)}
    by_spec = Counter(spec.dev_mounts)
    mounted, strangers, majors = set(), set(), dict[Node, int]()
    all_caps = False
    for mount in parse(read_bytes(f"{paths.proc}/{pid}/mountinfo", LIMIT)):
        if by_spec[mount.point]:
            by_spec[mount.point] -= 1  # a user's bind mount, which the hook may have mounted over
            continue
        # A tenant with a user namespace can mount anything of its own here, but nothing of the host's.
        source = mount.source.removesuffix(_DELETED)
        genuine = mount.filesystem in hosts and source.endswith(mount.point.removeprefix("/dev"))
        if mount.point == _CAPS:
            all_caps = genuine
        elif not (node := nodes.node_at(mount.point)) or nodes.path_of(node) != mount.point:
            continue
        elif not genuine:
            strangers.add(node)
        else:
            mounted.add(node)
            if node.driver in DYNAMIC_DRIVERS:
                dev = hosts[mount.filesystem] if source == mount.source else f"{paths.proc}/{pid}/root/dev"
                majors |= _major(dev, node)
    return Injection(
        toolkit, frozenset(mounted), frozenset(strangers - mounted), all_caps, tuple(majors.items())
    )


def _major(dev: str, node: Node) -> dict[Node, int]:
    number = hostnodes.number_at(hostnodes.place(dev, node))
    return {node: number[0]} if number else {}
