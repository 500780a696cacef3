"""Opens containers' device filters, and makes sure that only one thread uses each at a time."""

import asyncio
import resource
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from functools import partial
from typing import Any, TypeVar

from reconciler.base.errors import GoneError
from reconciler.base.threads import in_thread
from reconciler.cgroup.directory import Directory, Hierarchy
from reconciler.cgroup.filter import DeviceFilter
from reconciler.cgroup.recordstore import RecordCache, RecordStore
from reconciler.core.container import TICKS, Process
from reconciler.core.record import Run
from reconciler.reconcile.descriptions import Descriptions
from reconciler.reconcile.registry import Registry
from reconciler.reconcile.state import TrackedContainer
from reconciler.sources import process
from reconciler.sources.host import Host
from reconciler.sources.tree import ContainerCgroup

T = TypeVar("T")

# Reserved for HTTP clients, sockets and the files that a check opens briefly.
SPARE_DESCRIPTORS = 256


class Filters:
    """Every method that opens a filter may raise GoneError or OSError."""

    def __init__(
        self, host: Host, registry: Registry, descriptions: Descriptions, *, records_dry_runs: bool
    ) -> None:
        self._host = host
        self._registry = registry
        self._descriptions = descriptions
        self._records_dry_runs = records_dry_runs
        self._lent: dict[TrackedContainer, asyncio.Future[Any]] = {}  # the filters that a thread is using
        soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.descriptor_budget = soft_limit - min(SPARE_DESCRIPTORS, soft_limit // 2)

    def hold(self, tracked: TrackedContainer) -> DeviceFilter | None:
        """Keeps a watched container's cgroups open, if enough file descriptors are free."""
        state = tracked.state
        if not tracked.places and state.check.is_watched and state.description and tracked in self._registry:
            opened = self._open_anew(tracked)
            tracked.places = tuple((hierarchy, directory.cgroup) for hierarchy, directory in opened.own)
            # The kernel hands out the lowest free descriptor, so a high one means that few are left.
            if opened.highest_descriptor < self.descriptor_budget:
                tracked.filter = opened
            else:
                opened.close()
        return tracked.filter

    def of(self, tracked: TrackedContainer) -> AbstractContextManager[DeviceFilter]:
        """Opens the filter. The caller must know that no thread is using it, and must not await."""
        return closing(self._open(tracked))

    def _open(self, tracked: TrackedContainer) -> DeviceFilter:
        if tracked not in self._registry or not tracked.state.description:
            raise GoneError
        host = self._host
        tracked.record_cache.may_write = not host.config.dry_run or (
            self._records_dry_runs and not host.standing_by_for
        )
        held = self.hold(tracked)
        return held.share() if held else self._open_anew(tracked)

    def _open_anew(self, tracked: TrackedContainer) -> DeviceFilter:
        cgroup, container, paths = tracked.cgroup, tracked.state.description, self._host.config.paths
        assert container
        cache = RecordCache(may_write=False) if cgroup.user else tracked.record_cache
        current_run = partial(self._current_run, cgroup, container.init)

        def cgroup_in(hierarchy: Hierarchy) -> str | None:
            pids = [container.init.pid] if container.init else self._pids(cgroup)
            return process.cgroup_of(paths.proc, pids[0], hierarchy) if pids else None

        return DeviceFilter(
            self._host.hierarchies,
            cgroup.path,
            cgroup.inode,
            subgroup=container.subgroup,
            elsewhere=cgroup_in,
            devs=paths.dev_directories,
            open_store=lambda directory: RecordStore(directory, cache, current_run),
            read_only=bool(cgroup.user),
            lxc_name=container.lxc_name,
        )

    def _current_run(self, cgroup: ContainerCgroup, init: Process | None, stored: Run | None) -> Run | None:
        """Identifies this run of the container by its first process.

        The stored run stays valid while its process is in the cgroup, even if we would now pick another
        process as the first.
        """
        if not init or stored == (init.pid, init.started):
            return stored
        proc = self._host.config.paths.proc
        is_alive = stored and process.is_alive(proc, stored.pid, stored.started / TICKS)
        return (
            stored
            if stored and is_alive and stored.pid in self._pids(cgroup)
            else Run(init.pid, init.started)
        )

    def _pids(self, cgroup: ContainerCgroup) -> list[int]:
        with closing(Directory.find(self._host.hierarchies, cgroup.path, cgroup.inode)) as directory:
            return directory.pids()

    def is_lent(self, tracked: TrackedContainer) -> bool:
        return tracked in self._lent

    def is_slow(self, tracked: TrackedContainer) -> bool:
        """Whether using its filter could block the event loop."""
        if tracked.state.check.is_large:
            return True
        if tracked.filter:
            return tracked.filter.has_children
        return tracked.state.is_guarded and self._descriptions.has_children(tracked)

    async def use(self, tracked: TrackedContainer, call: Callable[[DeviceFilter], T]) -> T:
        """Makes the call as the filter's only user, and in a thread if it is slow."""
        await self.wait_until_free(tracked)
        if self.is_slow(tracked):
            return await self.lend(tracked, call)
        with self.of(tracked) as device_filter:
            return call(device_filter)

    async def wait_until_free(self, tracked: TrackedContainer) -> None:
        """Waits until no thread uses its filter."""
        while lent := self._lent.get(tracked):
            await asyncio.wait([lent])

    async def lend(
        self, tracked: TrackedContainer, call: Callable[[DeviceFilter], T], *, is_high_priority: bool = False
    ) -> T:
        """Makes the call in a thread, which has the filter to itself until the call returns."""
        assert tracked not in self._lent
        device_filter = self._open(tracked)
        try:
            running = in_thread(partial(call, device_filter), is_high_priority=is_high_priority)
        except BaseException:
            device_filter.close()
            raise

        def take_back(_: object) -> None:
            device_filter.close()
            del self._lent[tracked]

        self._lent[tracked] = running
        # The thread keeps running if the caller is cancelled, and needs the filter until it ends.
        running.add_done_callback(take_back)
        return await asyncio.shield(running)

    async def wait_for_threads(self, seconds: float) -> None:
        """Waits up to `seconds` for the threads that are using a filter now."""
        if self._lent:
            await asyncio.wait(list(self._lent.values()), timeout=seconds)
