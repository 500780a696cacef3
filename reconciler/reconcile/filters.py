"""Opens containers' device filters, and makes sure that only one thread uses each at a time."""

import asyncio
import resource
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from functools import partial
from typing import Any, TypeVar

from reconciler.base.errors import GoneError
from reconciler.base.threads import in_thread
from reconciler.cgroup.filter import DeviceFilter
from reconciler.reconcile.registry import Registry
from reconciler.reconcile.tracked import Tracked

T = TypeVar("T")

# Reserved for HTTP clients, sockets and the files that a check opens briefly.
SPARE_DESCRIPTORS = 256


class Filters:
    """Every method that opens a filter may raise GoneError or OSError."""

    def __init__(self, registry: Registry, *, records_dry_runs: bool) -> None:
        self._registry = registry
        self._records_dry_runs = records_dry_runs
        self._lent: dict[Tracked, asyncio.Future[Any]] = {}  # the filters that a thread is using
        soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.descriptor_budget = soft_limit - min(SPARE_DESCRIPTORS, soft_limit // 2)

    def hold(self, tracked: Tracked) -> DeviceFilter | None:
        """Keeps a watched container's cgroups open, if enough file descriptors are free."""
        state = tracked.state
        if not tracked.places and state.result.is_watched and state.description and tracked in self._registry:
            opened = self._registry.open_filter(tracked)
            tracked.places = tuple((hierarchy, directory.cgroup) for hierarchy, directory in opened.own)
            # The kernel hands out the lowest free descriptor, so a high one means that few are left.
            if opened.highest_descriptor < self.descriptor_budget:
                tracked.filter = opened
            else:
                opened.close()
        return tracked.filter

    def of(self, tracked: Tracked) -> AbstractContextManager[DeviceFilter]:
        """Opens the filter. The caller must know that no thread is using it, and must not await."""
        return closing(self._open(tracked))

    def _open(self, tracked: Tracked) -> DeviceFilter:
        if tracked not in self._registry or not tracked.state.description:
            raise GoneError
        host = self._registry.host
        tracked.memory.may_write = not host.config.dry_run or (
            self._records_dry_runs and not host.standing_by_for
        )
        held = self.hold(tracked)
        return held.share() if held else self._registry.open_filter(tracked)

    def is_lent(self, tracked: Tracked) -> bool:
        return tracked in self._lent

    def is_slow(self, tracked: Tracked) -> bool:
        """Whether using its filter could block the event loop."""
        if tracked.state.result.is_large:
            return True
        if tracked.filter:
            return tracked.filter.has_children
        return tracked.state.is_guarded and self._registry.has_children(tracked)

    async def use(self, tracked: Tracked, call: Callable[[DeviceFilter], T]) -> T:
        """Makes the call as the filter's only user, and in a thread if it is slow."""
        await self.wait_until_free(tracked)
        if self.is_slow(tracked):
            return await self.lend(tracked, call)
        with self.of(tracked) as device_filter:
            return call(device_filter)

    async def wait_until_free(self, tracked: Tracked) -> None:
        """Waits until no thread uses its filter."""
        while lent := self._lent.get(tracked):
            await asyncio.wait([lent])

    async def lend(
        self, tracked: Tracked, call: Callable[[DeviceFilter], T], *, is_high_priority: bool = False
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
