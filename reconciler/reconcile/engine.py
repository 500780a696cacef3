"""Collects a container's inputs, calls `repair.reconcile` on its device filter, and stores the result."""

from collections.abc import Iterable, Sequence, Set
from functools import partial

from reconciler.base.errors import GoneError, reason
from reconciler.cgroup import bpf
from reconciler.cgroup.ledger import Memory
from reconciler.config import Config
from reconciler.core import losses
from reconciler.core.devices import Device
from reconciler.core.findings import Code
from reconciler.core.model import Status
from reconciler.reconcile import repair
from reconciler.reconcile.filters import Filters
from reconciler.reconcile.inputs import inputs_of
from reconciler.reconcile.judging import NO_WRITES, Writes, note_unlisted
from reconciler.reconcile.registry import DescribeResult, Registry
from reconciler.reconcile.repair import Conditions, Outcome
from reconciler.reconcile.state import Inputs, Result, Seen, Snapshot
from reconciler.reconcile.tracked import Tracked
from reconciler.reconcile.updates import UpdateGuard
from reconciler.sources import process
from reconciler.sources.host import Host
from reconciler.sources.nvidia import procfs


class Engine:
    def __init__(
        self, config: Config, *, records_dry_runs: bool = False, registry: Registry | None = None
    ) -> None:
        """With `records_dry_runs`, each container's record is written even in a dry run."""
        bpf.raise_limits()
        self.registry = registry or Registry(Host(config))
        self.host = self.registry.host
        self.sweep = 0
        self.vouched: Set[Tracked] = frozenset()  # named by the operator with --trust-mounts
        self.reclaimed: dict[Tracked, Set[Device]] = {}  # by `release --undo`, so their lack is no incident
        self.filters = Filters(self.registry, records_dry_runs=records_dry_runs)

    def snapshot(self, containers: Iterable[Tracked] | None = None) -> Snapshot:
        host = self.host
        sources = {source: health.is_up for source, health in host.health.items() if health.is_used}
        everyone = self.registry.states()
        states = everyone if containers is None else tuple(tracked.state for tracked in containers)
        allocations = host.files.checkpoint.value
        exclusive_ids = allocations.exclusive_ids if allocations else frozenset[str]()
        return Snapshot(host.facts, sources, tuple(host.findings()), states, everyone, exclusive_ids)

    def _keep(self, tracked: Tracked, result: Result) -> None:
        tracked.state = tracked.state._replace(result=result)

    def mark_failed(self, tracked: Tracked, error: Exception) -> None:
        """Handles an unexpected error. The container is unknown until a check succeeds."""
        finding = Code.CHECK_FAILED(f"the check failed with {type(error).__name__}: {reason(error)}")
        self.registry.describe_as_unknown(tracked, finding)
        self._keep(
            tracked,
            tracked.state.result._replace(status=Status(findings=(finding,)), is_met=False, unfinished=None),
        )

    def needs_description(self, tracked: Tracked, *, verify: bool) -> bool:
        """Whether to read its bundle and mounts.

        `verify` also detects an exit that left the cgroup in place.
        """
        state = tracked.state
        if not state.is_described or state.result.needs_description:
            return True
        if not verify:
            return False
        # A manager mounts and removes nodes in a running container, and may leave a finished job's cgroup.
        if tracked.site.manager or state.is_partly_described or self.has_ended(tracked):
            return True
        return state.is_guarded and self._may_have_other_cgroups(tracked)

    def _may_have_other_cgroups(self, tracked: Tracked) -> bool:
        """Whether some of its processes may be in a cgroup whose filter a check does not read."""
        description = tracked.state.description
        if not (description and description.init and tracked.places):
            return False
        hierarchy = tracked.places[0][0]
        if hierarchy.version == 2 and self.registry.has_children(tracked):
            return True
        # The kernel's path is longer when the hierarchy is mounted from below its root, as in kind.
        cgroup = process.cgroup_of(self.host.config.paths.proc, description.init.pid, hierarchy)
        return cgroup is not None and f"{tracked.site.cgroup}/" not in f"{cgroup}/"

    def has_ended(self, tracked: Tracked) -> bool:
        init = tracked.state.description and tracked.state.description.init
        try:
            return bool(init and not process.is_alive(self.host.config.paths.proc, init))
        except OSError:
            return False  # the check before a write reports the error

    async def describe(self, containers: Iterable[Tracked]) -> None:
        """Reads their bundles and mounts, off the event loop."""
        for tracked, described in (await self.registry.read_descriptions(containers)).items():
            self.store_description(tracked, described)
        self.host.refresh_majors()  # a new container may have been the first to load a module

    def store_description(self, tracked: Tracked, described: DescribeResult | Exception) -> None:
        earlier = tracked.state
        has_ended = self.has_ended(tracked)
        if isinstance(described, Exception) and earlier.is_described and not has_ended:
            # It is still the same container, so keep its description if the bundle cannot be read again.
            self._keep(tracked, earlier.result._replace(needs_description=False))
            return
        self.registry.store_description(tracked, described)
        description, result = tracked.state.description, earlier.result
        is_unchanged = description == earlier.description and not result.needs_description
        if is_unchanged or tracked not in self.registry:
            return
        tracked.close()
        seen = result.seen._replace(rules=None)
        if has_ended:
            # It may start again in the same cgroup, with other devices.
            tracked.memory, seen = Memory(), Seen()
        if has_ended or not description:
            result = Result(losses=result.losses, revision=result.revision + 1)
        self._keep(tracked, result._replace(seen=seen, needs_description=False, is_met=False))

    def inputs(self, tracked: Tracked) -> Inputs:
        return inputs_of(tracked, self.host, trust_mounts=tracked in self.vouched)

    def release(self, tracked: Tracked, devices: Sequence[Device], *, undo: bool) -> str:
        """Notes the operator's word in the record, for the next check. Returns why that failed, if it did."""
        if undo:
            self.reclaimed[tracked] = set(devices).intersection(tracked.state.entitlement.released)
        with self.filters.of(tracked) as device_filter:
            ledger = device_filter.ledger
            ledger.update(access=losses.by_command(ledger.read().access, devices, undo=undo))
            note_unlisted(ledger, {device.pair for device in self.reclaimed.get(tracked, ())})
            return ledger.memory.error if ledger.memory.is_unsaved else ""

    def is_outdated(self, tracked: Tracked) -> bool:
        """Whether the container's inputs have changed since its last check."""
        return tracked.state.description is not None and self.inputs(tracked) != tracked.state.result.inputs

    def still_holds(self, tracked: Tracked, inputs: Inputs) -> bool:
        """Whether the inputs are still valid, just before a write.

        It changes nothing, so any thread may call it.
        """
        state, proc = tracked.state, inputs.node.config.paths.proc
        if tracked not in self.registry or not state.description or self.inputs(tracked) != inputs:
            return False
        if state.tenants or self.registry.has_unchecked_cgroups(tracked):
            return False
        if inputs.site.rule and not self.registry.has_same_rule(tracked):
            return False
        init = inputs.description.init
        if init and not process.is_alive(proc, init):
            return False  # it may be starting again in the same cgroup
        # An old major may now be another driver's.
        return not procfs.moved_majors(proc, inputs.node.inventory)

    def reconcile(
        self,
        tracked: Tracked,
        *,
        write: bool = True,
        guard: UpdateGuard | None = None,
        writes: Writes = NO_WRITES,
    ) -> Outcome:
        """Checks and repairs a container now. With `write` off, drift is only recorded."""
        if not tracked.state.description:
            return Outcome()
        inputs, result = self.inputs(tracked), tracked.state.result
        try:
            with self.filters.of(tracked) as device_filter:
                found = repair.reconcile(
                    inputs, result, device_filter, self._conditions(tracked, inputs, write, guard, writes)
                )
        except (GoneError, OSError) as error:
            return self._store_error(tracked, inputs, error)
        return self._store_result(tracked, *found)

    async def reconcile_in_thread(
        self, tracked: Tracked, *, write: bool, guard: UpdateGuard | None = None, writes: Writes = NO_WRITES
    ) -> Outcome:
        """Like `reconcile`, for a container that is too large to check on the event loop."""
        await self.filters.wait_until_free(tracked)
        if not tracked.state.description:
            return Outcome()
        inputs, result = self.inputs(tracked), tracked.state.result
        try:
            self.filters.hold(tracked)
            conditions = self._conditions(tracked, inputs, write, guard, writes)
            work = partial(repair.reconcile, inputs, result, conditions=conditions)
            # A runc waits for as long as the thread has the list locked.
            found = await self.filters.lend(tracked, work, is_high_priority=guard is not None)
        except (GoneError, OSError) as error:
            return self._store_error(tracked, inputs, error)
        return self._store_result(tracked, *found)

    def _conditions(
        self, tracked: Tracked, inputs: Inputs, write: bool, guard: UpdateGuard | None, writes: Writes
    ) -> Conditions:
        return Conditions(
            write=write and not inputs.node.config.dry_run,
            is_watched=bool(tracked.places),
            is_shared=bool(tracked.state.tenants)
            or (tracked.site.cgroup.endswith(".slice") and not tracked.site.bundle),
            is_current=partial(self.still_holds, tracked, inputs),
            sweep=self.sweep,
            guard=guard,
            writes=writes,
            is_incident=not self.reclaimed.get(tracked),
            may_record=tracked.memory.may_write,
        )

    def _store_result(self, tracked: Tracked, result: Result, outcome: Outcome) -> Outcome:
        if outcome.unsettled:
            self.host.refresh_majors()
            result = result._replace(needs_description=result.needs_description or self.has_ended(tracked))
        self._keep(tracked, result)
        return outcome

    def _store_error(self, tracked: Tracked, inputs: Inputs, error: Exception) -> Outcome:
        if isinstance(error, GoneError):
            self.registry.drop(tracked)
        else:
            self._keep(tracked, repair.unreadable(inputs, tracked.state.result, error))
        return Outcome()

    async def close(self) -> None:
        for tracked in self.registry:
            self.registry.drop(tracked)
        await self.host.close()
