"""Keeps each container's goal current, and reconciles one container at a time.

`reconcile` uses only memory and the kernel. A dry run takes the same path and skips the writes.
"""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from operator import attrgetter

from reconciler import expected, repair
from reconciler.cgroup import bpf
from reconciler.cgroup.filter import Actual, DeviceFilter
from reconciler.cgroup.goal import Goal
from reconciler.config import Config
from reconciler.devices import Driver
from reconciler.errors import GoneError, UnreadableError, reason
from reconciler.findings import Code
from reconciler.host import Host
from reconciler.model import Entitlement, State, Status
from reconciler.registry import Registry
from reconciler.repair import Outcome
from reconciler.sources import process
from reconciler.tracked import Tracked

_EXPECTATION = attrgetter("goal", "entitlement", "ignored", "awaits")


class Engine:
    def __init__(self, config: Config) -> None:
        bpf.raise_limits()
        self.host = Host(config)
        self.registry = Registry(self.host)
        self.on_goal: Callable[[Tracked], None] = lambda tracked: None
        self._driver_load: object = None  # what NVML's answers depend on

    def adopt(self, tracked: Tracked) -> None:
        """Describes a container, if it has started."""
        tracked.close()
        try:
            self.registry.describe(tracked)
        except GoneError:
            self.registry.drop(tracked)
            return
        if not tracked.description:
            tracked.status = tracked.container = None
            tracked.entitlement, tracked.goal, tracked.awaits = Entitlement(), Goal(), ""
            return
        # Events may lag, and a pod must not be judged by a checkpoint older than itself.
        spec = tracked.description.container.spec
        if "pod" in tracked.site.cgroup:
            self.refresh_files()
        if spec.hook or spec.nodes or tracked.site.rule:
            self.majors_moved()
        self.expect(tracked)

    def revisit(self, tracked: Tracked) -> None:
        """Notices what raises no event: a container that ended but left its cgroup, a source that is back."""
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

    def hold_filter(self, tracked: Tracked) -> DeviceFilter | None:
        """Only containers with something to lose keep descriptors open. Raises GoneError or OSError."""
        if not tracked.filter and (tracked.is_guarded or tracked.site.rule) and not tracked.ignored:
            tracked.filter = self.registry.open_filter(tracked)
        return tracked.filter

    def filter_of(self, tracked: Tracked) -> AbstractContextManager[DeviceFilter]:
        if tracked not in self.registry or not tracked.description:
            raise GoneError
        held = self.hold_filter(tracked)
        return nullcontext(held) if held else closing(self.registry.open_filter(tracked))

    def reconcile(self, tracked: Tracked, *, write: bool = True) -> Outcome:
        """Sets `status`. With `write` off, drift is only recorded."""
        if not tracked.description or tracked.awaits:
            return Outcome()
        if tracked.ignored:
            tracked.status = Status(State.IGNORED)
            return Outcome()
        outcome = Outcome()
        doubt = tracked.entitlement.doubt
        try:
            with self.filter_of(tracked) as device_filter:
                outcome = self._reconcile(tracked, device_filter, write and not self.host.config.dry_run)
        except GoneError:
            self.registry.drop(tracked)
        except (UnreadableError, OSError) as error:
            # A container that expects nothing can miss nothing.
            unreadable = Status(findings=(Code.UNREADABLE_FILTER(reason(error)),))
            tracked.status = unreadable if tracked.is_guarded or tracked.site.rule else Status(State.OK)
        if doubt and tracked.description:
            tracked.status = Status(findings=(doubt,))
        return outcome

    def _reconcile(self, tracked: Tracked, device_filter: DeviceFilter, write: bool) -> Outcome:
        started = time.monotonic()
        before = device_filter.read(tracked.goal)
        is_ok = tracked.status and tracked.status.state == State.OK
        if is_ok and tracked.goal is tracked.met and before.fingerprint == tracked.fingerprint:
            return Outcome()
        if self._learn(tracked, device_filter, before):
            before = device_filter.read(tracked.goal)
        after, failure, steps = before, None, before.plan()
        if steps and (tracked.tenants or tracked.site.cgroup.endswith(".slice")):
            failure = Code.SHARED_CGROUP("its cgroup is shared with other workloads, so it is never written")
        elif steps and write:
            if not self.is_current(tracked):
                return Outcome(unsettled=True)
            after, failure = repair.carry_out(device_filter, tracked.goal, steps)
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

    def _learn(self, tracked: Tracked, device_filter: DeviceFilter, actual: Actual) -> bool:
        """Follows the GPUs of a configured cgroup that lists none. Returns whether they changed."""
        rule, entitlement = tracked.site.rule, tracked.entitlement
        if not rule or rule.gpus is not None or entitlement.doubt or entitlement.source not in ("", "config"):
            return False
        known = tracked.held or device_filter.ledger.load().held
        held, lasting = expected.seen_to_hold(known, actual, self.host.inventory)
        if not self.host.inventory.gpus or held == tracked.held:
            return False
        tracked.held = held
        if lasting and not self.host.config.dry_run:
            device_filter.ledger.note_held(held)
        expected.update(tracked, self.host)
        return True

    async def close(self) -> None:
        for tracked in self.registry:
            self.registry.drop(tracked)
        await self.host.close()
