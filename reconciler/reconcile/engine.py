"""Collects a container's inputs, calls `repair.reconcile` on its device filter, and keeps what that found."""

from collections.abc import Callable, Iterable, Sequence, Set
from functools import partial
from typing import NamedTuple

from reconciler.base.errors import GoneError, reason
from reconciler.cgroup import bpf
from reconciler.cgroup.directory import Hierarchy
from reconciler.cgroup.filter import DeviceFilter
from reconciler.cgroup.recordstore import RecordCache
from reconciler.config import Config
from reconciler.core.devices import Device
from reconciler.core.findings import Code
from reconciler.core.status import Status
from reconciler.entitlement import losses
from reconciler.reconcile import repair
from reconciler.reconcile.descriptions import Described, Descriptions
from reconciler.reconcile.filters import Filters
from reconciler.reconcile.judging import Writes, note_unlisted
from reconciler.reconcile.registry import Registry
from reconciler.reconcile.repair import Conditions, Outcome
from reconciler.reconcile.state import Check, Inputs, TrackedContainer
from reconciler.reconcile.updates import UpdateGuard
from reconciler.sources import driver, pods, process
from reconciler.sources.describe import Describer, unknown
from reconciler.sources.host import Host


class Order(NamedTuple):
    """The scheduler's order for one check."""

    write: bool  # without it, a loss is only noted
    guard: UpdateGuard | None
    writes: Writes


class Engine:
    def __init__(
        self,
        config: Config,
        *,
        records_dry_runs: bool = False,
        on_change: Callable[[], None] = lambda: None,
        on_enter: Callable[[Hierarchy, str], None] = lambda hierarchy, cgroup: None,
        on_drop: Callable[[TrackedContainer], None] = lambda tracked: None,
    ) -> None:
        """With `records_dry_runs`, each container's record is written even in a dry run.

        The daemon passes the callbacks, which `Host` and `Registry` describe.
        """
        bpf.raise_limits()
        self.host = host = Host(config, on_change)
        describer = Describer(config.paths, host.hierarchies)
        self.bundles = describer.bundles
        self.registry = Registry(host, self.bundles, on_enter, on_drop)
        self.descriptions = Descriptions(host, describer)
        self.filters = Filters(host, self.registry, self.descriptions, records_dry_runs=records_dry_runs)
        self.sweep = 0
        self.vouched: Set[TrackedContainer] = frozenset()  # named by the operator with --trust-mounts
        # What `release --undo` has asked for. The lack of those devices is no incident.
        self.reclaimed: dict[TrackedContainer, Set[Device]] = {}

    async def describe(self, containers: Iterable[TrackedContainer]) -> None:
        found = await self.descriptions.read(containers, self.registry.first_scan_end)
        for tracked, described in found.items():
            self._keep_description(tracked, described)
        self.host.refresh_majors()  # a new container may have been the first to load a module

    def _keep_description(self, tracked: TrackedContainer, described: Described | Exception) -> None:
        earlier, has_ended = tracked.state, self.descriptions.has_ended(tracked)
        if isinstance(described, GoneError) or tracked not in self.registry:
            self.registry.drop(tracked)
            return
        if isinstance(described, Exception):
            if earlier.is_described and not has_ended:  # it is still the container that we described
                _keep(tracked, earlier.check._replace(needs_description=False))
                return
            problem = Code.UNDESCRIBED(f"cannot inspect the container: {reason(described)}")
            described = Described(unknown(tracked.cgroup, problem))
        container, check = described.container, earlier.check
        self.registry.note_description(tracked, container, may_start=described.may_start)
        if container == earlier.description and not check.needs_description:
            return
        tracked.close()
        if has_ended:  # it may start again in the same cgroup, with other devices
            tracked.record_cache = RecordCache()
            check = Check(losses=check.losses, revision=check.revision + 1)
        elif not container:
            check = Check(
                evidence=check.evidence, stored=check.stored, losses=check.losses, revision=check.revision + 1
            )
        evidence = check.evidence._replace(rules=None)
        _keep(tracked, check._replace(evidence=evidence, needs_description=False, is_met=False))

    def inputs(self, tracked: TrackedContainer) -> Inputs:
        """What the sources have said about a container that has been described."""
        state, host, container = tracked.state, self.host, tracked.state.container
        assert state.description
        assert container
        # Read in this order, since a thread may be replacing the checkpoint.
        is_current = host.files.read_at >= tracked.found_at
        allocations = host.files.checkpoint.value
        node, pod, init = host.facts, container.pod, container.init
        is_unnamed = state.lacks_dockers_answer
        can_ask_docker = is_unnamed and (host.docker.is_installed or bool(tracked.record_cache.record.docker))
        uid = pods.uid_in(container.cgroup) if can_ask_docker else None
        may_be_in_gpu_pod = uid is not None and (
            "checkpoint" in node.down or any(pod_uid == uid for pod_uid, _ in allocations or ())
        )
        is_listed_since = init and init.started_by < host.driver.instances_listed_at
        return Inputs(
            cgroup=tracked.cgroup,
            description=state.description,
            answers=state.answers,
            node=node,
            listed=allocations.get((pod.uid, pod.container)) if pod and allocations else None,
            is_checkpoint_current=is_current or not pod,
            can_ask_docker=can_ask_docker,
            may_be_in_gpu_pod=may_be_in_gpu_pod,
            systemd_lifted=state.unit.is_lifted,
            trust_mounts=tracked in self.vouched,
            is_mig_current=bool(node.inventory.mig_instances and is_listed_since),
        )

    def is_outdated(self, tracked: TrackedContainer) -> bool:
        """Whether the container's inputs have changed since its last check."""
        return tracked.state.description is not None and self.inputs(tracked) != tracked.state.check.inputs

    def still_holds(self, tracked: TrackedContainer, inputs: Inputs) -> bool:
        """Whether the inputs are still valid, just before a write. Any thread may call it."""
        state, proc = tracked.state, inputs.node.config.paths.proc
        if tracked not in self.registry or not state.description or self.inputs(tracked) != inputs:
            return False
        if state.sharers or self.registry.has_unchecked_cgroups(tracked):
            return False
        if inputs.cgroup.rule and not self.registry.has_same_rule(tracked):
            return False
        init = inputs.description.init
        if init and not process.is_alive(proc, init.pid, init.started_at):
            return False  # it may be starting again in the same cgroup
        # An old major may now be another driver's.
        return not driver.moved_majors(proc, inputs.node.inventory)

    def check(self, tracked: TrackedContainer, order: Order) -> Outcome:
        """Checks and repairs a container now. Only the scheduler calls this and `check_in_thread`."""
        if not tracked.state.description:
            return Outcome()
        inputs = self.inputs(tracked)
        try:
            with self.filters.of(tracked) as device_filter:
                found = self._work(tracked, inputs, order)(device_filter)
        except (GoneError, OSError) as error:
            return self._keep_error(tracked, inputs, error)
        return self._keep_found(tracked, *found)

    async def check_in_thread(self, tracked: TrackedContainer, order: Order) -> Outcome:
        """Like `check`, for a container that is too large to check on the event loop."""
        await self.filters.wait_until_free(tracked)
        if not tracked.state.description:
            return Outcome()
        inputs = self.inputs(tracked)
        try:
            self.filters.hold(tracked)
            # A runc waits for as long as the thread has the list locked.
            is_awaited = order.guard is not None
            found = await self.filters.lend(
                tracked, self._work(tracked, inputs, order), is_high_priority=is_awaited
            )
        except (GoneError, OSError) as error:
            return self._keep_error(tracked, inputs, error)
        return self._keep_found(tracked, *found)

    def _work(
        self, tracked: TrackedContainer, inputs: Inputs, order: Order
    ) -> Callable[[DeviceFilter], tuple[Check, Outcome]]:
        """The one way into a repair."""
        cgroup = tracked.cgroup
        conditions = Conditions(
            write=order.write and not inputs.node.config.dry_run,
            is_watched=bool(tracked.places),
            is_shared=bool(tracked.state.sharers) or (cgroup.path.endswith(".slice") and not cgroup.bundle),
            is_current=partial(self.still_holds, tracked, inputs),
            sweep=self.sweep,
            guard=order.guard,
            writes=order.writes,
            is_incident=not self.reclaimed.get(tracked),
            may_record=tracked.record_cache.may_write,
        )
        return partial(repair.reconcile, inputs, tracked.state.check, conditions)

    def _keep_found(self, tracked: TrackedContainer, check: Check, outcome: Outcome) -> Outcome:
        if outcome.unsettled:
            self.host.refresh_majors()
            is_due = check.needs_description or self.descriptions.has_ended(tracked)
            check = check._replace(needs_description=is_due)
        _keep(tracked, check)
        return outcome

    def _keep_error(self, tracked: TrackedContainer, inputs: Inputs, error: Exception) -> Outcome:
        if isinstance(error, GoneError):
            self.registry.drop(tracked)
        else:
            _keep(tracked, repair.unreadable(inputs, tracked.state.check, error))
        return Outcome()

    def mark_failed(self, tracked: TrackedContainer, error: Exception) -> None:
        """Handles an unexpected error. The container is unknown until a check succeeds."""
        finding = Code.CHECK_FAILED(f"the check failed with {type(error).__name__}: {reason(error)}")
        if not tracked.state.description:  # or it would be missing from the report
            self.registry.note_description(tracked, unknown(tracked.cgroup, finding), may_start=True)
        status = Status(findings=(finding,))
        _keep(tracked, tracked.state.check._replace(status=status, is_met=False, unfinished=None))

    def release(self, tracked: TrackedContainer, devices: Sequence[Device], *, undo: bool) -> str:
        """Notes the operator's word in the record, for the next check. Returns why that failed, if it did."""
        if undo:
            self.reclaimed[tracked] = set(devices).intersection(tracked.state.entitlement.released)
        with self.filters.of(tracked) as device_filter:
            store = device_filter.store
            store.update(access=losses.by_command(store.read().access, devices, undo=undo))
            note_unlisted(store, {device.pair for device in self.reclaimed.get(tracked, ())})
            return store.cache.error if store.cache.is_unsaved else ""

    async def close(self) -> None:
        for tracked in self.registry:
            self.registry.drop(tracked)
        self.host.runtimes.close()


def _keep(tracked: TrackedContainer, check: Check) -> None:
    tracked.state = tracked.state._replace(check=check)
