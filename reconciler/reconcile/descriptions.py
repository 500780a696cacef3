"""Knows when a container has to be described again, and reads its bundle and mounts off the event loop."""

import os
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

from reconciler.base.threads import BlockingCalls
from reconciler.cgroup.directory import Directory
from reconciler.core.container import Container
from reconciler.reconcile.state import TrackedContainer
from reconciler.sources import process
from reconciler.sources.describe import Describer
from reconciler.sources.host import Host

# An empty configured cgroup is still being set up until it is this many seconds old.
SETUP_TIME = 2.0


class Described(NamedTuple):
    container: Container | None  # None if it is not running
    may_start: bool = True  # False if not worth polling: a tenant can create any number of such cgroups


class Descriptions:
    def __init__(self, host: Host, describer: Describer) -> None:
        self._host = host
        self._describer = describer
        self._calls = BlockingCalls[TrackedContainer, Described]()

    def is_due(self, tracked: TrackedContainer, *, verify: bool) -> bool:
        """`verify` also detects an exit that left the cgroup in place."""
        state = tracked.state
        if not state.is_described or state.check.needs_description:
            return True
        if not verify:
            return False
        # A manager mounts and removes nodes in a running container, and may leave a finished job's cgroup.
        if tracked.cgroup.manager or state.is_partly_described or self.has_ended(tracked):
            return True
        return state.is_guarded and self._may_have_other_cgroups(tracked)

    def has_ended(self, tracked: TrackedContainer) -> bool:
        init = tracked.state.description and tracked.state.description.init
        return bool(init and process.has_exited(self._host.config.paths.proc, init.pid, init.started_at))

    def has_children(self, tracked: TrackedContainer) -> bool:
        """The child that its runtime runs the processes in does not count."""
        directory = self._host.hierarchies[0].directory(tracked.cgroup.path)
        description = tracked.state.description
        for leaf in (f"{directory}/{description.subgroup}" if description else directory, directory):
            with suppress(OSError):
                return os.stat(leaf).st_nlink > 2
        return False

    def _may_have_other_cgroups(self, tracked: TrackedContainer) -> bool:
        """Whether some of its processes may be in a cgroup whose filter a check does not read."""
        description = tracked.state.description
        if not (description and description.init and tracked.places):
            return False
        hierarchy = tracked.places[0][0]
        if hierarchy.version == 2 and self.has_children(tracked):
            return True
        # The kernel's path is longer when the hierarchy is mounted from below its root, as in kind.
        path = process.cgroup_of(self._host.config.paths.proc, description.init.pid, hierarchy)
        return path is not None and f"{tracked.cgroup.path}/" not in f"{path}/"

    async def read(
        self, containers: Iterable[TrackedContainer], first_scan_end: float
    ) -> dict[TrackedContainer, Described | Exception]:
        """Reads each in a thread, because its bundle is on a disk that may hang."""
        calls = {tracked: partial(self._read, tracked, first_scan_end) for tracked in containers}
        return await self._calls.run(calls, self._host.timeout())

    def _read(self, tracked: TrackedContainer, first_scan_end: float) -> Described:
        cgroup, host = tracked.cgroup, self._host
        # A cgroup that existed before our first scan is assumed to be fully set up.
        settled = tracked.found_at <= first_scan_end or time.monotonic() - tracked.found_at >= SETUP_TIME
        with closing(Directory.find(host.hierarchies, cgroup.path, cgroup.inode)) as directory:
            container = self._describer.describe(cgroup, directory, settled=settled)
        if container and (late := tracked.state.check.late_nodes):
            container = self._describer.with_late_nodes(container, host.inventory.numbered(late))
        return Described(container, may_start=not (self._describer.is_lookalike(cgroup) or cgroup.user))
