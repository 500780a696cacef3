"""Keeps our writes to a v1 list out of an update by runc rc91 to rc95.

That runc reads the list, writes the difference, reads the list again, and fails unless it matches (Set in
libcontainer/cgroups/fs/devices.go). So we write only while both of these hold:

1. The list is locked, so that no runc can begin to read it.
2. No `runc update` of the container is running, which could have read it already.
"""

import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from typing import NamedTuple

from reconciler.base import clock
from reconciler.base.threads import in_thread
from reconciler.cgroup.listlock import ListLock
from reconciler.reconcile.state import ContainerState
from reconciler.sources import runcs, versions
from reconciler.sources.host import Host
from reconciler.sources.process import Process

STUCK = 10.0  # seconds after which we report an update that keeps us from repairing
LONGEST_CALL = 2.0
POLL = 0.002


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
        elif update := runcs.update_of(self.proc, self.container_id):
            raise (StuckUpdateError if _is_stuck(update) else NotNowError)(
                f"`runc update` (PID {update.pid}) has not ended, and a repair now would make it fail"
            )

    async def wait(self) -> bool:
        """Waits until an update has ended or is stuck. Returns False if it is sure that there was none."""
        return await in_thread(self._wait, is_high_priority=True)

    def _wait(self) -> bool:
        with suppress(OSError):  # the check that follows reports this
            if not (update := runcs.update_of(self.proc, self.container_id)):
                return False
            while not _is_stuck(update) and runcs.is_running(self.proc, update):
                time.sleep(POLL)
        return True


def guard_of(host: Host, state: ContainerState) -> UpdateGuard | None:
    """None if the container is known to run under no such runc."""
    description, hierarchy = state.description, host.hierarchies[0]
    is_runcs = description and description.has_bundle and not description.is_cruns
    if not (description and is_runcs) or hierarchy.version != 1 or state.unit.is_old_runc is False:
        return None
    return UpdateGuard(
        host.config.paths.proc, hierarchy.directory(state.site.cgroup), description.container.id
    )


async def guard_by_version(host: Host, state: ContainerState) -> UpdateGuard | None:
    """Like `guard_of`, but it asks for runc's version, which may be slow."""
    guard, description = guard_of(host, state), state.description
    if not (guard and description) or (runtime := description.container.runtime) == "podman":
        return guard
    version = await host.runc_version(description.runtime_binary, docker=runtime == "docker")
    return guard if not version or versions.runc_rewrites_on_update(version) else None


def _is_stuck(update: Process) -> bool:
    return clock.since_boot() - update.started_at > STUCK
