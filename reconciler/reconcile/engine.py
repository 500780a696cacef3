"""Gathers a container's inputs, lends its filter to `repair.reconcile`, and keeps the result."""

from collections.abc import Iterable, Set
from functools import partial

from reconciler.base.errors import GoneError, reason
from reconciler.cgroup import bpf
from reconciler.cgroup.ledger import Memory
from reconciler.config import Config
from reconciler.core.findings import Code
from reconciler.core.model import Manager, Status
from reconciler.reconcile import repair
from reconciler.reconcile.filters import Filters
from reconciler.reconcile.inputs import inputs_of
from reconciler.reconcile.registry import Registry, Sighting
from reconciler.reconcile.repair import Guard, Look, Outcome
from reconciler.reconcile.state import Inputs, Result, Seen, Snapshot
from reconciler.reconcile.tracked import Tracked
from reconciler.sources import process
from reconciler.sources.host import Host
from reconciler.sources.nvidia import procfs


class Engine:
    def __init__(
        self, config: Config, *, records_dry_runs: bool = False, registry: Registry | None = None
    ) -> None:
        """With `records_dry_runs` it keeps each container's record even while it only observes."""
        bpf.raise_limits()
        self.registry = registry or Registry(Host(config))
        self.host = self.registry.host
        self.sweep = 0
        self.vouched: Set[Tracked] = frozenset()  # by the operator, with --trust-mounts
        self.filters = Filters(self.registry, records_dry_runs=records_dry_runs)

    def snapshot(self, containers: Iterable[Tracked] | None = None) -> Snapshot:
        host = self.host
        sources = {source: health.is_up for source, health in host.health.items() if health.is_used}
        states = self.registry.states() if containers is None else tuple(t.state for t in containers)
        return Snapshot(host.facts, sources, tuple(host.findings()), states)

    def _keep(self, tracked: Tracked, result: Result) -> None:
        tracked.state = tracked.state._replace(result=result)

    def mark_failed(self, tracked: Tracked, error: Exception) -> None:
        """After an error that nothing expected. The container is unknown until a look succeeds."""
        finding = Code.CHECK_FAILED(f"the check failed with {type(error).__name__}: {reason(error)}")
        self.registry.describe_as_unknown(tracked, finding)
        self._keep(tracked, tracked.state.result._replace(status=Status(findings=(finding,)), is_met=False))

    def needs_description(self, tracked: Tracked, *, verify: bool) -> bool:
        """`verify` also notices what raises no event: a container that ended but left its cgroup."""
        state = tracked.state
        if not state.is_described or state.result.needs_description:
            return True
        # A system container's manager mounts and removes nodes while it runs.
        has_live_mounts = tracked.site.manager in (Manager.LXC, Manager.NSPAWN)
        return verify and (has_live_mounts or state.is_partly_described or self.has_ended(tracked))

    def has_ended(self, tracked: Tracked) -> bool:
        init = tracked.state.description and tracked.state.description.init
        try:
            return bool(init and not process.is_alive(self.host.config.paths.proc, init))
        except OSError:
            return False  # we cannot tell, and the check before a write says so

    async def describe(self, containers: Iterable[Tracked]) -> None:
        """Reads their bundles and mounts, off the event loop."""
        for tracked, sighting in (await self.registry.sight(containers)).items():
            self.take_sighting(tracked, sighting)
        self.host.refresh_majors()  # a new container may have been the first to load a module

    def take_sighting(self, tracked: Tracked, sighting: Sighting | Exception) -> None:
        earlier = tracked.state
        has_ended = self.has_ended(tracked)
        if isinstance(sighting, Exception) and earlier.is_described and not has_ended:
            # It is still the container that we knew, so a bundle that hangs takes nothing from it.
            self._keep(tracked, earlier.result._replace(needs_description=False))
            return
        self.registry.take_sighting(tracked, sighting)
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

    def is_outdated(self, tracked: Tracked) -> bool:
        """Whether a source has said something new about it since the last look."""
        return tracked.state.description is not None and self.inputs(tracked) != tracked.state.result.inputs

    def still_holds(self, tracked: Tracked, inputs: Inputs) -> bool:
        """The last check before a write. It changes nothing, so any thread may ask."""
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
        return not procfs.moved_majors(proc, inputs.node.inventory)  # an old one may now be another driver's

    def reconcile(self, tracked: Tracked, *, write: bool = True) -> Outcome:
        """Looks at a container now. With `write` off, drift is only recorded."""
        if not tracked.state.description:
            return Outcome()
        inputs, result = self.inputs(tracked), tracked.state.result
        try:
            with self.filters.of(tracked) as device_filter:
                found = repair.reconcile(inputs, result, device_filter, self._terms(tracked, inputs, write))
        except (GoneError, OSError) as error:
            return self._take_error(tracked, inputs, error)
        return self._take(tracked, *found)

    async def reconcile_in_thread(
        self, tracked: Tracked, *, write: bool, guard: Guard | None = None
    ) -> Outcome:
        """For a large container."""
        await self.filters.returned(tracked)
        if not tracked.state.description:
            return Outcome()
        inputs, result = self.inputs(tracked), tracked.state.result
        try:
            self.filters.hold(tracked)
            look = self._terms(tracked, inputs, write)._replace(guard=guard)
            work = partial(repair.reconcile, inputs, result, look=look)
            # A thread that loses the CPU between the guard's word and its write could still be in runc's way.
            found = await self.filters.lend(tracked, work, is_pressing=guard is not None)
        except (GoneError, OSError) as error:
            return self._take_error(tracked, inputs, error)
        return self._take(tracked, *found)

    def _terms(self, tracked: Tracked, inputs: Inputs, write: bool) -> Look:
        return Look(
            write=write and not inputs.node.config.dry_run,
            is_watched=bool(tracked.places),
            is_shared=bool(tracked.state.tenants) or tracked.site.cgroup.endswith(".slice"),
            is_current=partial(self.still_holds, tracked, inputs),
            sweep=self.sweep,
        )

    def _take(self, tracked: Tracked, result: Result, outcome: Outcome) -> Outcome:
        if outcome.unsettled:
            self.host.refresh_majors()
            result = result._replace(needs_description=result.needs_description or self.has_ended(tracked))
        self._keep(tracked, result)
        return outcome

    def _take_error(self, tracked: Tracked, inputs: Inputs, error: Exception) -> Outcome:
        if isinstance(error, GoneError):
            self.registry.drop(tracked)
        else:
            self._keep(tracked, repair.unreadable(inputs, tracked.state.result, error))
        return Outcome()

    async def close(self) -> None:
        for tracked in self.registry:
            self.registry.drop(tracked)
        await self.host.close()
