"""The device nodes that a container sees, and the credentials of its first process. No node is opened."""

import errno
import os
import stat
import struct
from collections.abc import Sequence

from reconciler.core.inside import NodeFile, NodeView
from reconciler.core.permissions import AclEntry, IdMap, IdRange, Permissions, User
from reconciler.sources.process import Process
from reconciler.sources.rootfs import Root, root_of

_CAP_DAC_OVERRIDE = 1
_ACL_ENTRY = struct.Struct("<HHI")
_ACL_HEADER_SIZE = 4


def read_nodes(proc: str, init: Process, paths: Sequence[str]) -> NodeView:
    """Raises GoneError, OSError or UnreadableError."""
    with root_of(proc, init) as root:
        return NodeView(read_user(root.task), {path: node for path in paths if (node := _node(root, path))})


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
