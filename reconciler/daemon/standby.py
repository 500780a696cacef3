"""Makes sure that only one daemon repairs a node.

With `defer_to_host`, this daemon stays on standby while another one repairs. Daemons learn of each other
through the role lock: each locks one byte of the root cgroup's `cgroup.procs`, which is never written. That
needs no disk and no more mounts, and the kernel ends the lock with its process. Only root can take a write
lock there.
"""

import asyncio
import fcntl
import logging
import os
import struct
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from typing import NoReturn

from reconciler.base.waiting import Wakeup
from reconciler.cgroup.directory import Hierarchy
from reconciler.sources.host import Host

# These locks belong to the open file. A Python that was built for an old glibc lacks their names.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid

POLL = 1.0


log = logging.getLogger(__name__)


class Role(IntEnum):
    """The value is the offset of the byte. Other releases use the same offsets, so none may change."""

    HOST_REPAIRS = 0
    POD_REPAIRS = 2


class RoleLock:
    """No method raises. A daemon that cannot see the others works as if it were alone."""

    def __init__(self, hierarchy: Hierarchy) -> None:
        self.own: Role | None = None
        self._path = f"{hierarchy.root}/cgroup.procs"
        self._fd = -1

    def hold(self, role: Role | None) -> None:
        """Takes this role, and releases the previous one."""
        if role == self.own:
            return
        previous, self.own = self.own, None
        if role is not None and self._fcntl(_F_OFD_SETLK, fcntl.F_WRLCK, role) is not None:
            self.own = role
        if previous is not None:
            self._fcntl(_F_OFD_SETLK, fcntl.F_UNLCK, previous)

    def is_held_by_another(self, role: Role) -> bool:
        # Any user can take a read lock, so we test with one: only a write lock conflicts with it.
        return self._fcntl(_F_OFD_GETLK, fcntl.F_RDLCK, role) == fcntl.F_WRLCK

    def _fcntl(self, command: int, kind: int, role: Role) -> int | None:
        """The type of lock in the kernel's answer, or None for a failure."""
        with suppress(OSError):
            if self._fd < 0:
                self._fd = os.open(self._path, os.O_WRONLY)
            answer = fcntl.fcntl(self._fd, command, _FLOCK.pack(kind, os.SEEK_SET, role, 1, 0))
            return int(_FLOCK.unpack(answer)[0])
        return None

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._fd, self.own = -1, None


class Standby:
    def __init__(self, host: Host, on_change: Callable[[], None], on_poll: Callable[[], None]) -> None:
        """`on_poll` is called about once a second during standby."""
        self.is_working, self.is_standing_by = asyncio.Event(), asyncio.Event()
        self._host = host
        self._on_change = on_change
        self._on_poll = on_poll
        self._lock = RoleLock(host.hierarchies[0])
        self._checked = Wakeup()

    def check(self) -> None:
        """Publishes this daemon's role, and decides whether to go on standby. It never blocks."""
        config, other = self._host.own_config, ""
        if not config.kubernetes.defer_to_host:
            self._lock.hold(None if config.dry_run else Role.HOST_REPAIRS)
        else:
            other = "the host's daemon" if self._lock.is_held_by_another(Role.HOST_REPAIRS) else ""
            # Role first and check second, so that two pods that start together do not both repair.
            self._lock.hold(None if other or config.dry_run else Role.POD_REPAIRS)
            if not other and self._lock.is_held_by_another(Role.POD_REPAIRS):
                other = "another pod"
        if other != self._host.standing_by_for:
            if not other:  # entering standby is a finding, which the next sweep logs
                log.info(
                    "taking over this node, because %s has stopped repairing it", self._host.standing_by_for
                )
            self._host.stand_by_for(other)
            self._on_change()
        (self.is_standing_by if other else self.is_working).set()
        (self.is_working if other else self.is_standing_by).clear()
        self._checked.set()

    async def run(self) -> NoReturn:
        while True:
            config = self._host.own_config
            is_polling = config.kubernetes.defer_to_host or not (config.dry_run or self._lock.own is not None)
            if not await self._checked.wait_at_most(POLL if is_polling else None):
                self.check()
                if self._host.standing_by_for:
                    self._on_poll()

    def close(self) -> None:
        self._lock.close()
