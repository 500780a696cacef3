"""A cgroup held by descriptor, so that a new cgroup at the same path never gets the old one's grant."""

import errno
import os
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from reconciler.base.errors import GoneError, is_exhaustion
from reconciler.core.actual import MAX_CHILDREN

# What the kernel answers for a cgroup that has been removed.
REMOVED = (errno.ENOENT, errno.ENODEV)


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
