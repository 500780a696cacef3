"""Lets `once` wait until no other program is rewriting a container's cgroup v1 device list."""

import select
import time
from contextlib import suppress

from reconciler.reconcile.tracked import Tracked
from reconciler.sources.host import Host
from reconciler.triggers.cgroups import CgroupWatcher, Touched
from reconciler.triggers.pacing import Sign, WriterGate


class WriterWait:
    def __init__(self, host: Host) -> None:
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
        gate.see(Sign.ALLOW, time.monotonic())  # someone may have written just before we began to watch
        while (pause := gate.opens_at(now := time.monotonic()) - now) > 0:
            poller.poll(pause * 1000)
            for event in self._watcher.read():
                if isinstance(event, Touched) and event.tracked is tracked:
                    gate.see(event.sign, time.monotonic())

    def close(self) -> None:
        if self._watcher:
            self._watcher.close()
