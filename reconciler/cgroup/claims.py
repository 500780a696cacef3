"""How the daemons on one node learn of each other: each locks one byte of a file that all of them have.

The file is the root cgroup's `cgroup.procs`, which is never written. It needs no disk and no more mounts, and
the kernel ends a claim with its process. A claim is a write lock, so only root can make one.
"""

import fcntl
import os
import struct
from contextlib import suppress
from enum import IntEnum

from reconciler.cgroup.hierarchy import Hierarchy

# These locks belong to the open file. A Python that was built for an old glibc lacks their names.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid


class Claim(IntEnum):
    """The value is the offset of the byte. Other releases use the same offsets, so none may change."""

    HOST_REPAIRS = 0
    POD_REPAIRS = 2


class Claims:
    """No method raises. A daemon that cannot see the others works as if it were alone."""

    def __init__(self, hierarchy: Hierarchy) -> None:
        self.own: Claim | None = None
        self._path = f"{hierarchy.root}/cgroup.procs"
        self._fd = -1

    def hold(self, claim: Claim | None) -> None:
        """Takes this claim, and releases the previous one."""
        if claim == self.own:
            return
        previous, self.own = self.own, None
        if claim is not None and self._lock(_F_OFD_SETLK, fcntl.F_WRLCK, claim) is not None:
            self.own = claim
        if previous is not None:
            self._lock(_F_OFD_SETLK, fcntl.F_UNLCK, previous)

    def is_held_by_another(self, claim: Claim) -> bool:
        # Any user can take a read lock, so we test with one: only a write lock conflicts with it.
        return self._lock(_F_OFD_GETLK, fcntl.F_RDLCK, claim) == fcntl.F_WRLCK

    def _lock(self, command: int, kind: int, claim: Claim) -> int | None:
        """The type of lock in the kernel's answer, or None for a failure."""
        with suppress(OSError):
            if self._fd < 0:
                self._fd = os.open(self._path, os.O_WRONLY)
            answer = fcntl.fcntl(self._fd, command, _FLOCK.pack(kind, os.SEEK_SET, claim, 1, 0))
            return int(_FLOCK.unpack(answer)[0])
        return None

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._fd, self.own = -1, None
