"""The device nodes that a container sees, and the credentials of its first process. No node is opened."""

import errno
import os
import stat
import struct
from collections.abc import Sequence, Set
from contextlib import suppress
from itertools import islice

from reconciler.core.closed import SeenNode
from reconciler.core.devices import BLOCK, CHAR, Request
from reconciler.core.inside import NodeFile, NodeView
from reconciler.core.permissions import AclEntry, IdMap, IdRange, Permissions, User
from reconciler.sources.process import Process
from reconciler.sources.rootfs import Root, root_of

# A tenant can fill its /dev with any number of files.
MAX_ENTRIES, MAX_DEPTH = 4096, 3

_KINDS = {stat.S_IFCHR: CHAR, stat.S_IFBLK: BLOCK}
_WITHOUT_NODES = ("shm", "mqueue", "pts", "hugepages")  # or none but terminals
_CAP_DAC_OVERRIDE = 1
_ACL_ENTRY = struct.Struct("<HHI")
_ACL_HEADER_SIZE = 4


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
