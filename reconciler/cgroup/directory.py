"""Where cgroups are mounted, and how to hold one.

A cgroup is held by descriptor, so that a new cgroup at the same path never gets the old one's grant.
"""

import errno
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from reconciler.base.errors import GoneError, UnreadableError, is_exhaustion
from reconciler.core.filters import MAX_CHILDREN

# What the kernel answers for a cgroup that has been removed.
REMOVED = (errno.ENOENT, errno.ENODEV)

SHIELD_PREFIX = "gpu-cgroup-reconciler-shield."
SHIELD_NAME = re.compile(re.escape(SHIELD_PREFIX) + r"([0-9]{1,7})")


class Hierarchy(NamedTuple):
    version: int
    root: str

    def directory(self, cgroup: str) -> str:
        return self.root + cgroup.rstrip("/")


def detect_hierarchies(root: str) -> tuple[Hierarchy, ...]:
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


def inode_of(hierarchies: tuple[Hierarchy, ...], cgroup: str) -> int | None:
    """The cgroup's inode in the first hierarchy that has it. A recreated cgroup has another."""
    for hierarchy in hierarchies:
        with suppress(OSError):
            return os.stat(hierarchy.directory(cgroup)).st_ino
    return None


def cgroup_mode(hierarchies: tuple[Hierarchy, ...]) -> str:
    return "hybrid" if len(hierarchies) > 1 else f"v{hierarchies[0].version}"


class Directory(NamedTuple):
    cgroup: str
    fd: int

    @classmethod
    def open(cls, cgroup: str, path: str, parent: int | None = None) -> "Directory":
        # O_PATH raises no inotify event, so our own reads do not wake us.
        try:
            return cls(cgroup, os.open(path, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent))
        except FileNotFoundError as error:
            raise GoneError from error

    @classmethod
    def find(cls, hierarchies: Sequence[Hierarchy], cgroup: str, inode: int | None = None) -> "Directory":
        """Opens it in the first hierarchy that has it, with that inode if one is given. Raises GoneError."""
        for hierarchy in hierarchies:
            with suppress(GoneError):
                directory = cls.open(cgroup, hierarchy.directory(cgroup))
                if inode in (None, os.fstat(directory.fd).st_ino):
                    return directory
                directory.close()
        raise GoneError

    def child(self, name: str) -> "Directory":
        return self.open(f"{self.cgroup}/{name}", name, self.fd)

    def lineage(self) -> Iterator["Directory"]:
        """Itself and then its ancestors, up to the root. Each ancestor is open until the next is taken."""
        yield self
        cgroup, path = self.cgroup, "."
        while cgroup != "/":
            cgroup, path = os.path.dirname(cgroup) or "/", f"{path}/.."
            with closing(self.open(cgroup, path, self.fd)) as ancestor:
                yield ancestor

    def read(self, name: str) -> bytes:
        fd = os.open(name, os.O_RDONLY, dir_fd=self.fd)
        try:
            return read_whole(fd)
        finally:
            os.close(fd)

    def write(self, name: str, text: str) -> None:
        fd = os.open(name, os.O_WRONLY, dir_fd=self.fd)
        try:
            os.write(fd, text.encode())
        finally:
            os.close(fd)

    def exists(self) -> bool:
        try:
            os.stat("cgroup.procs", dir_fd=self.fd)
        except OSError:
            return False
        return True

    def descendants(self) -> Iterator[str]:
        """Relative paths, parents first, and MAX_CHILDREN of them at most."""
        queue = ["."]
        for path in queue:
            try:
                if os.stat(path, dir_fd=self.fd).st_nlink <= 2:
                    continue
                with os.scandir(f"/proc/self/fd/{self.fd}/{path}") as entries:
                    names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
            except OSError as error:
                if is_exhaustion(error):
                    raise
                continue
            for name in names[: MAX_CHILDREN + 1 - len(queue)]:
                queue.append(os.path.normpath(f"{path}/{name}"))
                yield queue[-1]

    def pids(self) -> list[int]:
        """The processes here and below."""
        return [pid for path in (".", *self.descendants()) for pid in self.pids_in(path)]

    def pids_in(self, path: str) -> list[int]:
        try:
            return [int(pid) for pid in self.read(f"{path}/cgroup.procs").split()]
        except OSError as error:
            if is_exhaustion(error):
                raise
            return []

    def is_crowded(self) -> bool:
        """Whether it may have descendants that we do not look at."""
        return sum(1 for _ in self.descendants()) >= MAX_CHILDREN

    def close(self) -> None:
        os.close(self.fd)


def read_whole(fd: int) -> bytes:
    data = b""
    while chunk := os.pread(fd, 65536, len(data)):
        data += chunk
    return data


def is_shield(name: str) -> bool:
    """Whether a child cgroup is one that `prevention.shield` has made."""
    return bool(SHIELD_NAME.fullmatch(name))
