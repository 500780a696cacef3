"""Keeps each container's goal current, and reconciles one container at a time.

`reconcile` uses only memory and the kernel. A dry run takes the same path and skips the writes.
"""

import resource
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from operator import attrgetter

from reconciler.base.errors import GoneError, UnreadableError, reason
from reconciler.cgroup import bpf
from reconciler.cgroup.filter import DeviceFilter
from reconciler.config import Config
from reconciler.core import drift
from reconciler.core.devices import Driver
from reconciler.core.findings import Code
from reconciler.core.goal import Goal
from reconciler.core.model import Entitlement, State, Status
from reconciler.reconcile import expected, observe, repair
from reconciler.reconcile.registry import Registry
from reconciler.reconcile.repair import Outcome
from reconciler.reconcile.tracked import Tracked
from reconciler.sources import process
from reconciler.sources.host import Host

_EXPECTATION = attrgetter("goal", "entitlement", "ignored", "awaits", "observation")

# Left free for HTTP clients, sockets and the files that a look opens for a moment.
SPARE_DESCRIPTORS = 256


class Engine:
    def __init__(self, config: Config, *, records_dry_runs: bool = False) -> None:
        """With `records_dry_runs` it keeps each container's record even while it only observes."""
        bpf.raise_limits()
        self.host = Host(config)
        self.registry = Registry(self.host)
        self.on_goal: Callable[[Tracked], None] = lambda tracked: None
        self._records_dry_runs = records_dry_runs
        self._driver_load: object = None  # what NVML's answers depend on
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._descriptor_budget = limit - min(SPARE_DESCRIPTORS, limit // 2)

    def adopt(self, tracked: Tracked) -> None:
        """Describes a container, if it has started."""
        tracked.close()
        tracked.rules = None
        earlier = tracked.description and tracked.description.init
        try:
            self.registry.describe(tracked)
        except GoneError:
            self.registry.drop(tracked)
            return
        with suppress(OSError):  # then `describe` was short of descriptors too, and says so
            if earlier and not process.is_alive(self.host.config.paths.proc, earlier):
                tracked.end_run()
        if not tracked.description:
            tracked.status = tracked.container = None
            tracked.entitlement, tracked.goal, tracked.awaits = Entitlement(), Goal(), ""
            return
        # Events may lag, and a pod must not be judged by a checkpoint older than itself.
        container = tracked.description.container
        is_mounted = container.injection.has_mounts
        if "pod" in tracked.site.cgroup:
            self.refresh_files()
        if is_mounted or container.spec.hook or container.spec.nodes or tracked.site.rule:
            self.majors_moved()
        if is_mounted:
            # On v1 the hook's rules end with the first loss. The look that follows reports any error.
            with suppress(GoneError, UnreadableError, OSError), closing(self._open(tracked)) as device_filter:
                observe.record(tracked, device_filter)
                observe.rules(tracked, device_filter.read(Goal()), self.host.inventory)
        self.expect(tracked)

    def revisit(self, tracked: Tracked) -> None:
        """Notices what raises no event: a container that ended but left its cgroup, a source that is back."""
        with suppress(OSError):  # the look that follows reports it
            if self._has_ended(tracked):
                self.adopt(tracked)
            elif tracked.entitlement.doubt:
                self.expect(tracked)

    def _has_ended(self, tracked: Tracked) -> bool:
        init = tracked.description and tracked.description.init
        return bool(init and not process.is_alive(self.host.config.paths.proc, init))

    def expect(self, tracked: Tracked) -> None:
        if not tracked.description:
            return
        before = _EXPECTATION(tracked)
        expected.update(tracked, self.host)
        if not tracked.status or before != _EXPECTATION(tracked):
            self.on_goal(tracked)

    def refresh_files(self, *, force: bool = False) -> None:
        if self.host.refresh_files(force=force):
            for tracked in self.registry:
                if expected.files_matter(tracked, self.host):
                    self.expect(tracked)

    async def refresh_sources(self) -> None:
        """The node-wide ones."""
        if await self.host.refresh_driver():
            self.expect_all()
        self.refresh_files()

    def expect_all(self) -> None:
        inventory = self.host.inventory
        load = [gpu[:2] for gpu in inventory.gpus], inventory.majors.get(Driver.CAPS)
        was_reloaded, self._driver_load = load != self._driver_load, load
        for tracked in self.registry:
            if was_reloaded:
                tracked.nvml = None
                tracked.asked.discard("nvml")
            self.expect(tracked)

    def _open(self, tracked: Tracked) -> DeviceFilter:
        tracked.memory.may_write = self._records_dry_runs or not self.host.config.dry_run
        return self.registry.open_filter(tracked)

    def hold_filter(self, tracked: Tracked) -> DeviceFilter | None:
        """Keeps a watched container's cgroups open, while descriptors last. Raises GoneError or OSError."""
        if not tracked.places and tracked.is_watched and tracked.description:
            opened = self._open(tracked)
            tracked.places = tuple((hierarchy, directory.cgroup) for hierarchy, directory in opened.own)
            # The kernel hands out the lowest free descriptor, so a high one means that few are left.
            if opened.highest_descriptor < self._descriptor_budget:
                tracked.filter = opened
            else:
                opened.close()
        return tracked.filter

    def filter_of(self, tracked: Tracked) -> AbstractContextManager[DeviceFilter]:
        if tracked not in self.registry or not tracked.description:
            raise GoneError
        held = self.hold_filter(tracked)
        return nullcontext(held) if held else closing(self._open(tracked))

    def reconcile(self, tracked: Tracked, *, write: bool = True) -> Outcome:
        """Sets `status`. With `write` off, drift is only recorded."""
        if not tracked.description:
            return Outcome()
        outcome, earlier = Outcome(), tracked.status
        try:
            with self.filter_of(tracked) as device_filter:
                outcome = self._reconcile(tracked, device_filter, write and not self.host.config.dry_run)
        except GoneError:
            self.registry.drop(tracked)
        except (UnreadableError, OSError) as error:
            # A container that expects nothing can miss nothing.
            unreadable = Status(findings=(Code.UNREADABLE_FILTER(reason(error)),))
            tracked.status = (
                unreadable if tracked.entitlement.source or tracked.site.rule else Status(State.OK)
            )
        if tracked.awaits or not tracked.description or not tracked.status:
            return outcome
        tracked.status = status = drift.qualified(tracked.status, tracked.entitlement, tracked.ignored)
        if not tracked.seen_excess.issuperset(status.excess):
            tracked.seen_excess = tracked.seen_excess.union(status.excess)
            if earlier and tracked in self.registry:
                # Root may have put a GPU in the running container, which a restarted daemon would see.
                self.adopt(tracked)
                self.on_goal(tracked)
        return outcome

    def _reconcile(self, tracked: Tracked, device_filter: DeviceFilter, write: bool) -> Outcome:
        started = time.monotonic()
        # Only a container that is being watched waits for a v1 writer to finish.
        was_watched = bool(tracked.places)
        if observe.record(tracked, device_filter):
            self.expect(tracked)
        goal = tracked.goal
        before = device_filter.read(goal)
        if observe.rules(tracked, before, self.host.inventory):
            self.expect(tracked)
        observe.save(tracked, device_filter)
        if tracked.awaits:
            return Outcome()
        is_ok = tracked.status and tracked.status.state == State.OK
        if is_ok and tracked.goal is tracked.met and before.fingerprint == tracked.fingerprint:
            return Outcome()
        if tracked.goal is not goal:
            before = device_filter.read(tracked.goal)
        if observe.held(tracked, device_filter, before, self.host.inventory):
            expected.update(tracked, self.host)
            before = device_filter.read(tracked.goal)
        tracked.has_copies = before.has_copies
        if write and tracked.is_watched and not was_watched:
            self.on_goal(tracked)
            return Outcome(unsettled=True)

        after, failure, steps = before, None, before.plan()
        if steps and (tracked.tenants or tracked.site.cgroup.endswith(".slice")):
            failure = Code.SHARED_CGROUP("its cgroup is shared with other workloads, so it is never written")
        elif steps and write:
            if not self.is_current(tracked):
                return Outcome(unsettled=True)
            after, failure = repair.carry_out(device_filter, tracked.goal, steps)
            tracked.has_copies = after.has_copies
        outcome = repair.record(tracked, before, after, failure, write=write)
        tracked.met = None if steps or outcome.unsettled else tracked.goal
        return outcome._replace(seconds=time.monotonic() - started, has_work=bool(steps) or outcome.lost)

    def is_current(self, tracked: Tracked) -> bool:
        """The last check before a write. If it fails, the container has been given a new goal."""
        if self._has_ended(tracked):
            self.adopt(tracked)  # it may be starting again in the same cgroup
            return False
        return not self.majors_moved()

    def majors_moved(self) -> bool:
        if moved := self.host.refresh_majors():
            self.expect_all()
        return moved

    async def close(self) -> None:
        for tracked in self.registry:
            self.registry.drop(tracked)
        await self.host.close()
