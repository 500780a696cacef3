"""Keeps our writes to a v1 list out of an update by runc rc91 to rc95.

That runc reads the list, writes the difference, reads the list again, and fails unless it matches (Set in
libcontainer/cgroups/fs/devices.go). So we write only while both of these hold:

1. The list is locked, so that no runc can begin to read it.
2. No `runc update` of the container is running, which could have read it already.
"""

import ctypes
import logging
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from functools import cache
from typing import NamedTuple

from reconciler.base import clock
from reconciler.base.threads import in_thread
from reconciler.core.container import Process
from reconciler.reconcile.state import ContainerState
from reconciler.sources import process, runtimes
from reconciler.sources.host import Host

FAN_CLOEXEC = 0x1
FAN_CLASS_CONTENT = 0x4
FAN_MARK_ADD = 0x1
FAN_OPEN_PERM = 0x10000
AT_FDCWD = -100

_libc = ctypes.CDLL(None, use_errno=True)

STUCK = 10.0  # seconds after which we report an update that keeps us from repairing
LONGEST_CALL = 2.0
POLL = 0.002

log = logging.getLogger(__name__)
_libc.fanotify_mark.argtypes = (ctypes.c_int, ctypes.c_uint, ctypes.c_uint64, ctypes.c_int, ctypes.c_char_p)


class ListLock:
    """Makes other processes wait to open a cgroup's devices.list, which has no lock of its own.

    An open waits for a fanotify group that has a FAN_OPEN_PERM mark on the file. We never answer, because the
    kernel allows every waiting open when the group is closed (fanotify(7)). So the lock ends with our
    process. Our own opens wait too.
    """

    def __init__(self, directory: str) -> None:
        """Takes the lock. Where the kernel refuses fanotify, it warns once and holds nothing."""
        group: int = _libc.fanotify_init(FAN_CLASS_CONTENT | FAN_CLOEXEC, os.O_RDONLY)
        self._groups = [group] if group >= 0 else []
        path = os.fsencode(f"{directory}/devices.list")
        is_held = group >= 0 and _libc.fanotify_mark(group, FAN_MARK_ADD, FAN_OPEN_PERM, AT_FDCWD, path) == 0
        if not is_held and os.path.exists(path):
            _warn(ctypes.get_errno())

    def close(self) -> None:
        """Any thread may call this, also more than once."""
        try:
            group = self._groups.pop()
            # Closing frees the others at once, but then blocks its caller for milliseconds.
            threading.Thread(target=os.close, args=(group,), name="unlock", daemon=True).start()
        except IndexError:
            pass
        except RuntimeError:  # no thread can be started
            os.close(group)


@cache
def _warn(code: int) -> None:
    log.warning(
        "cannot lock a device list with fanotify: %s. An update by runc rc91 to rc95 can fail if it begins "
        "during a repair. Allow the fanotify system calls, or upgrade runc.",
        os.strerror(code),
    )


class NotNowError(Exception):
    """Something has changed since the plan was made, or a program is writing the container's rules."""


class StuckUpdateError(NotNowError):
    pass


class UpdateGuard(NamedTuple):
    proc: str
    directory: str
    container_id: str
    # Answers from events, in place of a search of every process, which is too slow for the event loop.
    is_ruled_out: Callable[[], bool] | None = None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Nothing inside may open the list. Raises NotNowError."""
        with closing(ListLock(self.directory)):
            self.check()
            yield

    @asynccontextmanager
    async def locked_for_a_call(self) -> AsyncIterator[None]:
        """For a change that systemd writes. Raises NotNowError."""
        with closing(ListLock(self.directory)) as lock:
            # The event loop goes on meanwhile, and would wait for ever if it opened the list.
            timer = threading.Timer(LONGEST_CALL, lock.close)
            timer.start()
            try:
                await in_thread(self.check, is_high_priority=True)
                yield
            finally:
                timer.cancel()

    def check(self) -> None:
        """Raises NotNowError if an update may be running."""
        if self.is_ruled_out:
            if not self.is_ruled_out():
                raise NotNowError
        elif update := runtimes.runc_update_of(self.proc, self.container_id):
            raise (StuckUpdateError if _is_stuck(update) else NotNowError)(
                f"`runc update` (PID {update.pid}) has not ended, and a repair now would make it fail"
            )

    async def wait(self) -> bool:
        """Waits until an update has ended or is stuck. Returns False if it is sure that there was none."""
        return await in_thread(self._wait, is_high_priority=True)

    def _wait(self) -> bool:
        with suppress(OSError):  # the check that follows reports this
            if not (update := runtimes.runc_update_of(self.proc, self.container_id)):
                return False
            while not _is_stuck(update) and process.is_alive(self.proc, update.pid, update.started_at):
                time.sleep(POLL)
        return True


def may_read_back(host: Host, state: ContainerState) -> bool:
    """False if the container is known to run under no such runc."""
    container = state.description
    is_runcs = container and container.has_bundle and not container.is_cruns
    return bool(is_runcs) and host.hierarchies[0].version == 1 and state.is_old_runc is not False


def guard_of(host: Host, state: ContainerState) -> UpdateGuard | None:
    if not may_read_back(host, state):
        return None
    return UpdateGuard(
        host.config.paths.proc, host.hierarchies[0].directory(state.cgroup.path), state.cgroup.id
    )


def _is_stuck(update: Process) -> bool:
    return clock.since_boot() - update.started_at > STUCK
