"""Reads a container's root file system, which its tenant controls.

We resolve symlinks ourselves, because the kernel would resolve an absolute link from our root. Each name is
opened with O_PATH, which neither calls a device driver nor waits for a FIFO. A file system can still hang.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from reconciler.base.errors import GoneError, UnreadableError
from reconciler.base.files import MAX_LINKS
from reconciler.core.container import Process
from reconciler.sources import process

MAX_NAMES = 1024
MAX_DEPTH = 64

_THREADS_TRIED = 8
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)


class Entry(NamedTuple):
    fd: int  # O_PATH
    path: str  # in the container, with no link left in it
    status: os.stat_result

    @property
    def handle(self) -> str:
        """A path that refers to this same file, even after a rename."""
        return f"/proc/self/fd/{self.fd}"

    def head(self, limit: int) -> bytes:
        """Its first bytes. Anything but an ordinary file reads as empty, and is not opened."""
        # Pseudo file systems have no blocks. Reading there can have side effects, as with /proc/kmsg.
        if not stat.S_ISREG(self.status.st_mode) or not os.fstatvfs(self.fd).f_blocks:
            return b""
        fd = os.open(self.handle, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.read(fd, min(limit, self.status.st_size))
        finally:
            os.close(fd)


class Root(NamedTuple):
    fd: int
    task: str  # the directory in /proc of the thread whose root it is

    @contextmanager
    def find(self, path: str) -> Iterator[Entry | None]:
        """Resolves a path as the container would. Yields None if there is no such file."""
        trail: list[Entry] = []
        try:
            yield trail[-1] if "\0" not in path and self._walk(path, trail) and trail else None
        finally:
            _close_last(trail, len(trail))

    def _walk(self, path: str, trail: list[Entry]) -> bool:
        """Leaves each directory on the way, and then the file, in `trail`."""
        names, links = _names(path), 0
        for _ in range(MAX_NAMES):
            if not names:
                return True
            if len(trail) >= MAX_DEPTH:
                break
            name = names.pop()
            if name == "..":
                _close_last(trail, 1)
                continue
            parent, place = (trail[-1].fd, trail[-1].path) if trail else (self.fd, "")
            try:
                trail.append(_entry(name, parent, f"{place}/{name}"))
            except OSError as error:
                if error.errno in _ABSENT:
                    return False
                raise
            if stat.S_ISLNK(trail[-1].status.st_mode):
                if (links := links + 1) > MAX_LINKS:
                    return False
                target = os.readlink("", dir_fd=trail[-1].fd)
                _close_last(trail, len(trail) if target.startswith("/") else 1)
                names += _names(target)
        raise UnreadableError("a path in the container is too deep")


def _names(path: str) -> list[str]:
    """The path's components in reverse order, for use as a stack."""
    return [name for name in reversed(path.split("/")) if name not in ("", ".")]


def _entry(name: str, parent: int, path: str) -> Entry:
    fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
    try:
        return Entry(fd, path, os.fstat(fd))
    except OSError:
        os.close(fd)
        raise


def _close_last(trail: list[Entry], count: int) -> None:
    for _ in range(min(count, len(trail))):
        os.close(trail.pop().fd)


@contextmanager
def root_of(proc: str, init: Process) -> Iterator[Root]:
    """Raises GoneError if the process ends meanwhile, since its pid may then be another's."""
    try:
        root = _open(proc, init.pid)
        try:
            yield root
        finally:
            os.close(root.fd)
    except OSError:
        if process.is_alive(proc, init.pid, init.started_at):
            raise
    if not process.is_alive(proc, init.pid, init.started_at):
        raise GoneError


def _open(proc: str, pid: int) -> Root:
    """The main thread may have exited, and then has no root."""
    with os.scandir(f"{proc}/{pid}/task") as threads:
        tasks = [thread.path for thread in islice(threads, _THREADS_TRIED)]
    for task in tasks:
        try:
            return Root(os.open(f"{task}/root", os.O_PATH | os.O_DIRECTORY), task)
        except (FileNotFoundError, ProcessLookupError):
            continue
    raise GoneError
