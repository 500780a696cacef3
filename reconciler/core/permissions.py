"""Whether a process may open a file, by the kernel's rules for modes, ACLs and capabilities."""

from typing import NamedTuple

R_OK, W_OK = 4, 2
ACL_USER, ACL_GROUP_OBJ, ACL_GROUP = 0x02, 0x04, 0x08


class IdRange(NamedTuple):
    """A line of uid_map or gid_map."""

    inside: int
    outside: int
    length: int


IdMap = tuple[IdRange, ...] | None  # None in our own user namespace


class User(NamedTuple):
    """A process's credentials. Its ids, like a file's, are those of our own user namespace."""

    uid: int
    gid: int
    groups: frozenset[int] = frozenset()
    has_dac_override: bool = False
    uid_map: IdMap = None
    gid_map: IdMap = None


class AclEntry(NamedTuple):
    tag: int
    access: int
    id: int


class Permissions(NamedTuple):
    mode: int
    uid: int
    gid: int
    acl: tuple[AclEntry, ...] = ()


def inside(id_map: IdMap, outside: int) -> int | None:
    """The id as the process sees it, or None if its user namespace does not map it."""
    if id_map is None:
        return outside
    return next((r.inside + outside - r.outside for r in id_map if 0 <= outside - r.outside < r.length), None)


def allows(file: Permissions, user: User, access: int) -> bool:
    # A capability counts only for a file whose owner and group the user namespace maps.
    if user.has_dac_override and None not in (inside(user.uid_map, file.uid), inside(user.gid_map, file.gid)):
        return True
    return any(granted & access == access for granted in _granted(file, user))


def _granted(file: Permissions, user: User) -> list[int]:
    """The first class that the user is in decides, even if a later one allows more."""
    if user.uid == file.uid:
        return [file.mode >> 6]
    groups, mask = {user.gid, *user.groups}, file.mode >> 3 & 7
    if not (file.acl and mask):
        return [mask if file.gid in groups else file.mode]
    by_user = [e for e in file.acl if e.tag == ACL_USER and e.id == user.uid]
    by_group = [
        e
        for e in file.acl
        if (e.tag == ACL_GROUP and e.id in groups) or (e.tag == ACL_GROUP_OBJ and file.gid in groups)
    ]
    return [entry.access & mask for entry in by_user or by_group] or [file.mode]
