"""Reconciles one container at a time: read, compare, plan, write, read back.

`reconcile` uses only memory and the kernel. The slow sources are asked by the coroutines, which only
change what a container is expected to have. A dry run takes the same path and skips the writes.
"""

import asyncio
import errno
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from typing import NamedTuple

from reconciler import drift, expected
from reconciler.cgroup import bpf
from reconciler.cgroup.filter import Actual, DeviceFilter
from reconciler.cgroup.goal import Goal, Step
from reconciler.config import Config
from reconciler.devices import Driver
from reconciler.errors import GoneError, UnreadableError, reason
from reconciler.findings import Code, Finding
from reconciler.host import Host
from reconciler.model import Entitlement, State, Status
from reconciler.nvidia import nvml
from reconciler.registry import Registry
from reconciler.sources import process
from reconciler.sources.docker import DockerFacts
from reconciler.tracked import Tracked

# How often a plan is made again when the owner changed the programs under it.
ATTEMPTS = 4


class Outcome(NamedTuple):
    lost: bool = False  # devices went missing since the last look
    tried: bool = False  # a repair was attempted
    overtaken: bool = False  # or was undone before it could be read back
    unsettled: bool = False  # look again soon
    has_work: bool = False  # there was something to repair or to tidy
    seconds: float = 0.0  # how long it took, read-back included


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
        if "pod" in tracked.site.cgroup and self.host.refresh_files():
            self.expect_all()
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
        before = tracked.goal, tracked.entitlement, tracked.ignored, tracked.awaits
        expected.update(tracked, self.host)
        if not tracked.status or before != (
            tracked.goal,
            tracked.entitlement,
            tracked.ignored,
            tracked.awaits,
        ):
            self.on_goal(tracked)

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
            tracked.status = unreadable if tracked.is_guarded else Status(State.OK)
            if tracked.site.rule and not tracked.entitlement.source:
                tracked.entitlement = replace(tracked.entitlement, doubt=unreadable.findings[0])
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
            if not self._still_as_described(tracked):
                return Outcome(unsettled=True)
            after, failure = _write(device_filter, tracked.goal, steps)
        outcome = _record(tracked, before, after, failure, write=write)
        tracked.met = None if steps or outcome.unsettled else tracked.goal
        return outcome._replace(seconds=time.monotonic() - started, has_work=bool(steps) or outcome.lost)

    def _still_as_described(self, tracked: Tracked) -> bool:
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
        rule = tracked.site.rule
        if not rule or rule.gpus is not None or tracked.entitlement.source not in ("", "config"):
            return False
        if tracked.entitlement.doubt:
            tracked.entitlement = replace(tracked.entitlement, doubt=None)
            expected.update(tracked, self.host)
        known = tracked.held or device_filter.ledger.load().held
        held, lasting = expected.seen_to_hold(known, actual, self.host.inventory)
        if not self.host.inventory.gpus or held == tracked.held:
            return False
        tracked.held = held
        if lasting and not self.host.config.dry_run:
            device_filter.ledger.note_held(held)
        expected.update(tracked, self.host)
        return True

    def is_curious(self, tracked: Tracked, *, regardless: bool = False) -> bool:
        """Docker is asked only about containers that may have to do with GPUs."""
        container = tracked.container
        if not container or container.runtime != "docker" or tracked.docker:
            return False
        return (
            bool(regardless or tracked.awaits or tracked.is_reported or container.spec.env)
            and self.host.has_docker
        )

    async def ask_docker(self, containers: Iterable[Tracked]) -> None:
        async def ask(tracked: Tracked) -> UnreadableError | None:
            try:
                tracked.docker = await self.host.docker.inspect(tracked.site.id) or DockerFacts("", {}, ())
            except UnreadableError as error:
                self.host.note("docker", error)
                return error
            finally:
                tracked.asked.add("docker")
                if tracked in self.registry:
                    self.expect(tracked)
            return None

        errors = await asyncio.gather(*map(ask, containers))
        if errors and not any(errors):
            self.host.note("docker")

    async def ask_nvml(self) -> None:
        """Each container keeps an answer given after it started, since MIG layouts change without notice."""
        asking = [tracked for tracked in self.registry if tracked.entitlement.wants_nvml]
        if not asking:
            return
        config, inventory = self.host.config, self.host.inventory
        try:
            facts = await nvml.query(nvml.library(config.paths), config.source_timeout)
            self.host.note("nvml")
        except UnreadableError as error:
            facts = None
            self.host.note("nvml", error)
        for tracked in asking:
            if tracked in self.registry and inventory == self.host.inventory:
                tracked.nvml = facts
                tracked.asked.add("nvml")
                self.expect(tracked)

    async def close(self) -> None:
        for tracked in self.registry:
            self.registry.drop(tracked)
        await self.host.close()


def _write(device_filter: DeviceFilter, goal: Goal, steps: list[Step]) -> tuple[Actual, Finding | None]:
    """Carries out a plan, and returns the filter as read back."""
    for _ in range(ATTEMPTS):
        try:
            for step in steps:
                step.run()
        except OSError as error:
            failure = Code.REPAIR_FAILED(f"cannot {step.summary}: {reason(error)}")
            actual = device_filter.read(goal)
            # ENOENT says only that the owner got there first.
            if error.errno != errno.ENOENT:
                break
            steps = actual.plan()
        else:
            return device_filter.read(goal), None
    return actual, failure


def _record(
    tracked: Tracked, before: Actual, after: Actual, failure: Finding | None, *, write: bool
) -> Outcome:
    goal, previous = tracked.goal, tracked.status or Status()
    lost = before.denials(goal.needed)
    # The owner may have written again before our read-back. Only the same result twice is a failure.
    is_repeat = previous.missing and after.fingerprint == tracked.fingerprint
    is_open = after is not before and lost and not failure and not is_repeat
    overtaken = bool(is_open and after.denials(goal.needed) and after.plan())
    tried = write and not overtaken
    tracked.status = drift.compare(
        goal, after, lost=[*lost, *previous.restored], tried=tried, failure=failure
    )
    tracked.risk_is_stale |= after is not before or after.fingerprint != tracked.fingerprint
    tracked.fingerprint = after.fingerprint
    is_new = bool(lost) and not previous.missing
    tracked.losses += is_new and previous.state != State.UNKNOWN
    return Outcome(is_new, tried and bool(lost), overtaken, unsettled=after.unsettled or overtaken)
