"""Reads a container's root file system, which its tenant controls.

The kernel never follows a link for us: it would resolve an absolute one from our root. Each name is opened
with O_PATH, which reaches no driver and waits for no FIFO. Any call may still hang on a file system.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from reconciler.base.errors import GoneError, UnreadableError
from reconciler.sources import process
from reconciler.sources.process import Process

MOST_LINKS = 40  # as in the kernel
MOST_NAMES = 1024
MOST_DEPTH = 64

_THREADS_TRIED = 8
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)


class Entry(NamedTuple):
    fd: int  # O_PATH
    path: str  # in the container, with no link left in it
    status: os.stat_result

    @property
    def handle(self) -> str:
        """A path to this very file, whatever has been renamed since."""
        return f"/proc/self/fd/{self.fd}"

    def head(self, limit: int) -> bytes:
        """Its first bytes. Anything but an ordinary file reads as empty, and is not opened."""
        # procfs, sysfs and their like have no blocks. Reading there can take messages from the kernel's log.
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
        """What the container finds at that path."""
        trail: list[Entry] = []
        try:
            yield trail[-1] if "\0" not in path and self._walk(path, trail) and trail else None
        finally:
            _leave(trail, len(trail))

    def _walk(self, path: str, trail: list[Entry]) -> bool:
        """Leaves each directory on the way, and then the file, in `trail`."""
        names, links = _names(path), 0
        for _ in range(MOST_NAMES):
            if not names:
                return True
            if len(trail) >= MOST_DEPTH:
                break
            name = names.pop()
            if name == "..":
                _leave(trail, 1)
                continue
            parent, place = (trail[-1].fd, trail[-1].path) if trail else (self.fd, "")
            try:
                trail.append(_entry(name, parent, f"{place}/{name}"))
            except OSError as error:
                if error.errno in _ABSENT:
                    return False
                raise
            if stat.S_ISLNK(trail[-1].status.st_mode):
                if (links := links + 1) > MOST_LINKS:
                    return False
                target = os.readlink("", dir_fd=trail[-1].fd)
                _leave(trail, len(trail) if target.startswith("/") else 1)
                names += _names(target)
        raise UnreadableError("a path in the container is too deep")


def _names(path: str) -> list[str]:
    """Last first."""
    return [name for name in reversed(path.split("/")) if name not in ("", ".")]


def _entry(name: str, parent: int, path: str) -> Entry:
    fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
    try:
        return Entry(fd, path, os.fstat(fd))
    except OSError:
        os.close(fd)
        raise


def _leave(trail: list[Entry], count: int) -> None:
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
        if process.is_alive(proc, init):
            raise
    if not process.is_alive(proc, init):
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
