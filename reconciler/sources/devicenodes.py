"""Device nodes on the host and in containers, and who may open them. No node is opened.

A node's major goes stale when its module is reloaded.
"""

import errno
import os
import stat
import struct
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from reconciler.base.files import followed
from reconciler.config import Paths
from reconciler.core import nodes
from reconciler.core.container import Process
from reconciler.core.devices import (
    BLOCK,
    CHAR,
    Request,
)
from reconciler.core.findings import Code, Finding
from reconciler.core.inventory import Inventory
from reconciler.core.nodes import DeviceNode
from reconciler.core.permissions import AclEntry, IdMap, IdRange, Permissions, User
from reconciler.sources.rootfs import Root, root_of

_SAMPLES = (*nodes.NAMED.values(), nodes.MIG_CONFIG, nodes.MIG_MONITOR)

# A tenant can fill its /dev with any number of files.
MAX_ENTRIES, MAX_DEPTH = 4096, 3

_KINDS = {stat.S_IFCHR: CHAR, stat.S_IFBLK: BLOCK}
_WITHOUT_NODES = ("shm", "mqueue", "pts", "hugepages")  # or none but terminals
_CAP_DAC_OVERRIDE = 1
_ACL_ENTRY = struct.Struct("<HHI")
_ACL_HEADER_SIZE = 4


class NodeFile(NamedTuple):
    major: int
    minor: int
    permissions: Permissions
    is_nodev: bool = False


class NodeView(NamedTuple):
    user: User
    files: Mapping[str, NodeFile]  # by path, for those that are character devices


class SeenNode(NamedTuple):
    path: str
    request: Request
    is_hosts: bool  # it is there only because a whole directory of the host's /dev is mounted

    @property
    def label(self) -> str:
        return f"{self.path} ({self.request.major}:{self.request.minor})"


def number_at(path: str, *, filesystem: int | None = None) -> tuple[int, int] | None:
    """None unless there is a character device there, and on that file system if one is given."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    if not stat.S_ISCHR(status.st_mode) or filesystem not in (None, status.st_dev):
        return None
    return os.major(status.st_rdev), os.minor(status.st_rdev)


def host_path(dev: str, node: DeviceNode) -> str:
    return dev + nodes.path_of(node).removeprefix("/dev")


def named_by(paths: Paths, path: str) -> str:
    """Where we see what a path in the host's /dev names. NVIDIA's links in /dev/char are absolute."""

    def seen_at(each: str) -> str:
        return paths.dev + each.removeprefix("/dev") if each.startswith("/dev/") else paths.on_host(each)

    return followed(path, seen_at)


def stale_on_host(paths: Paths, inventory: Inventory) -> Iterator[Finding]:
    for dev in paths.dev_directories:
        for node in _SAMPLES:
            path = host_path(dev, node)
            device, number = inventory.device(node), number_at(path)
            if device and number and number[0] != device.major:
                yield Code.STALE_HOST_NODE(
                    f"{path} has major {number[0]}, but its driver now has major {device.major}"
                )


def read_nodes(proc: str, init: Process, paths: Sequence[str]) -> NodeView:
    """Raises GoneError, OSError or UnreadableError."""
    with root_of(proc, init) as root:
        return NodeView(read_user(root.task), {path: node for path in paths if (node := _node(root, path))})


def list_nodes(proc: str, init: Process, places: Sequence[str], host_devs: Set[int]) -> list[SeenNode]:
    """The device nodes at and below those paths. `host_devs` are the file systems of the host's /dev.

    Raises GoneError, OSError or UnreadableError.
    """
    found, left, queue = dict[str, SeenNode](), MAX_ENTRIES, [(place, 0) for place in places]
    with root_of(proc, init) as root:
        for path, depth in queue:
            with root.find(path) as entry:
                if entry and (kind := _KINDS.get(stat.S_IFMT(entry.status.st_mode))):
                    found.setdefault(path, SeenNode(path, _request(kind, entry.status), is_hosts=False))
                if not entry or not stat.S_ISDIR(entry.status.st_mode) or depth >= MAX_DEPTH:
                    continue
                is_hosts = entry.status.st_dev in host_devs
                with os.scandir(entry.handle) as listing:
                    children = list(islice(listing, left))
                left -= len(children)
                for child in children:
                    with suppress(FileNotFoundError):
                        status, below = child.stat(follow_symlinks=False), f"{path}/{child.name}"
                        if kind := _KINDS.get(stat.S_IFMT(status.st_mode)):
                            found.setdefault(below, SeenNode(below, _request(kind, status), is_hosts))
                        elif stat.S_ISDIR(status.st_mode) and child.name not in _WITHOUT_NODES:
                            queue.append((below, depth + 1))
    return sorted(found.values())


def _request(kind: int, status: os.stat_result) -> Request:
    return Request(kind, os.major(status.st_rdev), os.minor(status.st_rdev))


def _node(root: Root, path: str) -> NodeFile | None:
    with root.find(path) as entry:
        if not entry or not stat.S_ISCHR(entry.status.st_mode):
            return None
        status = entry.status
        return NodeFile(
            os.major(status.st_rdev),
            os.minor(status.st_rdev),
            read_permissions(entry.handle),
            is_nodev=bool(os.fstatvfs(entry.fd).f_flag & os.ST_NODEV),
        )


def read_permissions(path: str) -> Permissions:
    status = os.stat(path)
    return Permissions(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, _acl(path))


def _acl(path: str) -> tuple[AclEntry, ...]:
    try:
        data = os.getxattr(path, "system.posix_acl_access")
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.EOPNOTSUPP):
            return ()
        raise
    return tuple(AclEntry(*fields) for fields in _ACL_ENTRY.iter_unpack(data[_ACL_HEADER_SIZE:]))


def read_user(task: str) -> User:
    """The credentials of the process whose directory in /proc is `task`."""
    # The kernel escapes newlines in the process name, and the tenant controls no other line.
    with open(f"{task}/status", "rb") as file:
        fields = {key: value.split() for key, _, value in (line.partition(b":") for line in file)}
    has_maps = os.path.exists(f"{task}/uid_map")
    is_mapped = has_maps and os.readlink(f"{task}/ns/user") != os.readlink("/proc/self/ns/user")
    return User(
        uid=int(fields[b"Uid"][3]),  # the fourth id is the file system uid
        gid=int(fields[b"Gid"][3]),
        groups=frozenset(map(int, fields[b"Groups"])),
        has_dac_override=bool(int(fields[b"CapEff"][0], 16) >> _CAP_DAC_OVERRIDE & 1),
        uid_map=_id_map(f"{task}/uid_map") if is_mapped else None,
        gid_map=_id_map(f"{task}/gid_map") if is_mapped else None,
    )


def _id_map(path: str) -> IdMap:
    with open(path, "rb") as file:
        return tuple(IdRange(*map(int, line.split())) for line in file)
