"""Lets `once` wait until no other program is rewriting a container's cgroup v1 device list."""

import select
import time
from contextlib import suppress
from functools import partial

from reconciler.base import clock
from reconciler.reconcile.tracked import Tracked
from reconciler.sources import runcs, versions
from reconciler.sources.host import Host
from reconciler.triggers.cgroups import CgroupWatcher, Touched
from reconciler.triggers.pacing import Sign, WriterGate
from reconciler.triggers.updates import UpdateGuard

RUNC_AGE = 5.0  # seconds; an older runc is taken to be running a container in the foreground
RUNC_POLL = 0.002


class WriterWait:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._watcher: CgroupWatcher | None = None
        if host.hierarchies[0].version == 1:
            with suppress(OSError):  # without inotify, repair anyway and do not wait
                self._watcher = CgroupWatcher(host.config.paths.cgroup)

    def wait(self, tracked: Tracked) -> None:
        if not self._watcher or not tracked.places:
            return
        self._watcher.watch(tracked)
        poller = select.poll()
        poller.register(self._watcher)
        gate = WriterGate()
        gate.read(time.monotonic())  # runc may have read the list just before we began to watch
        while (pause := gate.opens_at(now := time.monotonic()) - now) > 0:
            poller.poll(pause * 1000)
            for sign in self._signs(tracked):
                gate.see(sign, time.monotonic())

    async def needs_guard(self, tracked: Tracked) -> bool:
        """Whether its runtime may be a runc that reads the list back."""
        description = tracked.state.description
        if not (self._watcher and description and description.has_bundle) or description.subgroup:
            return False  # only crun makes a subgroup
        if (runtime := description.container.runtime) == "podman":
            return True
        version = await self._host.runc_version(description.runtime_binary, docker=runtime == "docker")
        return not version or versions.runc_rewrites_on_update(version)

    def guard(self, tracked: Tracked) -> UpdateGuard:
        return UpdateGuard(self._host.config.paths.cgroup, tracked.places, partial(self._is_clear, tracked))

    def _is_clear(self, tracked: Tracked) -> bool:
        """A list that was written meanwhile needs a new plan."""
        return self._wait_for_runcs() and not self._signs(tracked)

    def _signs(self, tracked: Tracked) -> list[Sign]:
        events = self._watcher.read() if self._watcher else []
        return [event.sign for event in events if isinstance(event, Touched) and event.tracked is tracked]

    def _wait_for_runcs(self) -> bool:
        """Any runc that is running may have read the list before we watched it. Returns whether all ended."""
        proc, deadline = self._host.config.paths.proc, time.monotonic() + WriterGate.PATIENCE_WITH_OLD_RUNC
        with suppress(OSError):  # without /proc, the check before the write fails too
            young = [runc for runc in runcs.running(proc) if clock.since_boot() - runc.started_at < RUNC_AGE]
            while young := [runc for runc in young if runcs.is_running(proc, runc)]:
                if time.monotonic() > deadline:
                    return False
                time.sleep(RUNC_POLL)
        return True

    def close(self) -> None:
        if self._watcher:
            self._watcher.close()
