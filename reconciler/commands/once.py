"""`reconciler once`: one pass over the node. `explain`, `doctor` and `release` make the same pass."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress

from reconciler.base.errors import GoneError
from reconciler.base.health import Health
from reconciler.core.findings import Code
from reconciler.daemon.scheduler import Scheduler
from reconciler.daemon.standby import Role, RoleLock
from reconciler.incidents.incident import Incident
from reconciler.incidents.recorder import Recorder
from reconciler.output import report
from reconciler.output.changes import ChangeLog, log_incidents
from reconciler.output.progress import Progress
from reconciler.output.snapshot import Snapshot
from reconciler.prevention.preventer import Preventer
from reconciler.reconcile import lookups, names
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.repair import Outcome
from reconciler.reconcile.state import ContainerState, TrackedContainer
from reconciler.sources import pods

BATCH = 100
ROUNDS = 2  # attempts to protect a container that changes while we work on it

Containers = list[TrackedContainer]


async def once(engine: Engine, targets: Sequence[str] = (), *, trust_mounts: bool = False) -> report.Report:
    """Without targets, `trust_mounts` covers every container that has unproven devices."""

    def vouch(checked: Containers) -> set[TrackedContainer]:
        engine.vouched = vouched = {t for t in checked if trust_mounts and _needs_no_name(t.state)}
        return vouched

    def choose() -> Containers:
        # Every name is checked before anything is written.
        found = (names.find(engine, target, is_order=trust_mounts) for target in targets)
        chosen = list(dict.fromkeys(tracked for each in found for tracked in each))
        if trust_mounts:
            engine.vouched = set(chosen)
        return chosen

    return report.from_snapshot(
        await (Audit(engine).run(choose) if targets else Audit(engine).run(amend=vouch))
    )


def _needs_no_name(state: ContainerState) -> bool:
    """A tenant with a user namespace could have made the mounts itself, so its container must be named."""
    is_unproven = any(doubt.code == Code.UNPROVEN_DEVICES.code for doubt in state.entitlement.partial_doubts)
    return is_unproven and not (state.container and state.container.injection.forgeable)


class Audit:
    """Surveys every container before it repairs any, so that a command can still refuse or amend its work."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._host = engine.host
        self._registry = engine.registry
        self._recorder = Recorder(engine, log_incidents)
        self._changes = ChangeLog()
        self._progress = Progress()
        self._repaired: set[TrackedContainer] = set()  # in this step

    async def run(
        self,
        choose: Callable[[], Iterable[TrackedContainer]] | None = None,
        amend: Callable[[Containers], Iterable[TrackedContainer]] = lambda chosen: (),
    ) -> Snapshot:
        """`choose` limits the pass, and is called once every container has been described and named.

        `amend` is called after the survey and before any repair, and returns the containers whose evidence it
        has changed.
        """
        with self._progress.shown():
            return await self._run(choose, amend)

    async def _run(
        self,
        choose: Callable[[], Iterable[TrackedContainer]] | None,
        amend: Callable[[Containers], Iterable[TrackedContainer]],
    ) -> Snapshot:
        registry = self._registry
        await self._find_containers()
        if choose:
            self._read_records()
        await self._ask_docker(registry, regardless=bool(choose))
        chosen = list(choose() if choose else registry)
        await self._survey(chosen)
        if choose and any(map(_is_in_pod, chosen)):  # another pod may hold the same GPU
            await self._survey([t for t in registry if _is_in_pod(t) and t not in chosen])
        amended = list(amend(chosen))
        await self._survey(amended)
        if not self._host.config.dry_run:
            await self._repair([tracked for tracked in chosen if tracked.state.check.has_work])
        await self._protect(chosen)
        for tracked in amended:
            _notify_daemon(tracked)
        chosen = [tracked for tracked in chosen if tracked in registry]
        incidents = await self._use_history(chosen if choose else [])
        snapshot = Snapshot.of(self._host, registry.states())
        if not choose:
            return snapshot
        return snapshot._replace(containers=tuple(t.state for t in chosen), incidents=tuple(incidents))

    async def _find_containers(self) -> None:
        engine, registry = self._engine, self._registry
        await self._host.refresh_driver()
        for _ in registry.walk():
            pass
        await registry.read_unmatched_bundles()
        for batch in self._in_batches(list(registry), "Reading containers"):
            await engine.describe(batch)
        if any(state.cgroup.nested and not state.description for state in registry.states()):
            # A cgroup that is only named like a container may have hidden the real one's bundle.
            await engine.describe(await registry.read_unmatched_bundles())
        await self._host.read_files()  # only a checkpoint that is read after a pod was found counts for it

    def _read_records(self) -> None:
        """They have the names that Docker gave last, in case it does not answer now."""
        for tracked in self._registry:
            with suppress(GoneError, OSError), self._engine.filters.of(tracked) as device_filter:
                device_filter.store.read()

    async def _ask_docker(self, containers: Iterable[TrackedContainer], *, regardless: bool = False) -> None:
        engine, unasked = self._engine, (t for t in containers if not t.state.answers.has_asked_docker)
        self._progress.begin("Asking Docker")
        await lookups.inspect_all(
            engine, [t for t in unasked if lookups.wants_docker(engine, t, regardless=regardless)]
        )

    async def _survey(self, containers: Containers) -> None:
        """Checks the containers without changing their access."""
        engine = self._engine
        for batch in self._in_batches(containers, "Checking devices"):
            await self._check(batch, write=False)
        # Only a check of the filter and the record shows which containers need Docker or NVML.
        await self._ask_docker(containers)
        self._progress.begin("Checking devices")
        for tracked in containers:
            lookups.recall(tracked)
        await self._check(list(filter(engine.is_outdated, containers)), write=False)
        if any(tracked.state.awaits == "nvml" for tracked in containers):
            await lookups.survey_gpus(engine)
            await self._check(list(filter(engine.is_outdated, containers)), write=False)

    async def _repair(self, containers: Containers) -> None:
        self._progress.begin("Repairing", len(containers))
        for tracked in containers:
            await lookups.lift_guard(self._host, tracked)
        await self._check(containers, write=True)

    async def _check(self, containers: Containers, *, write: bool) -> None:
        """Each step has a scheduler of its own, so that nothing is checked between the steps."""
        if not containers:
            return
        # Without inotify we repair anyway, so it is not one of the report's sources.
        scheduler = Scheduler(self._engine, Health("inotify"), self._after_check, write=write)
        try:
            await scheduler.settle(containers)
        finally:
            await scheduler.finish()
        while self._repaired:
            _notify_daemon(self._repaired.pop())

    def _after_check(self, tracked: TrackedContainer, outcome: Outcome) -> None:
        self._progress.advance(tracked)
        if reclaimed := self._engine.reclaimed.get(tracked):
            outcome = outcome._replace(
                denied=tuple(device for device in outcome.denied if device not in reclaimed)
            )
        incident = self._recorder.note(tracked, outcome)
        if outcome.tried:
            self._changes.note(tracked.state, outcome, incident)
            self._repaired.add(tracked)

    async def _protect(self, chosen: Containers) -> None:
        """On systemd 257, a call about one unit applies an earlier reload to its neighbours.

        So after a change we also repair and protect every other container that had its devices before it.
        """
        registry, config, preventer = self._registry, self._host.config, Preventer(self._engine)
        neighbours = []
        if preventer.has_systemd and config.prevent and not config.dry_run:
            neighbours = sorted(set(registry).difference(chosen), key=lambda tracked: tracked.cgroup.path)
            await self._survey(neighbours)
            neighbours = [t for t in neighbours if t.state.is_guarded and not t.state.check.has_work]
        with closing(preventer.systemd):
            unprotected = chosen
            for _ in range(ROUNDS):
                self._progress.begin("Checking systemd's units")
                if not (changed := await preventer.protect(t for t in unprotected if t in registry)):
                    break
                exposed = [
                    tracked for tracked in chosen if tracked in registry and tracked.state.unit.risk.at_risk
                ]
                await self._survey(neighbours)
                hit = [tracked for tracked in neighbours if tracked.state.check.has_work]
                await self._repair(list(dict.fromkeys([*changed, *exposed, *hit])))
                unprotected = [tracked for tracked in (*changed, *hit) if tracked.state.unit.revision < 0]
        if not config.dry_run and not self._has_repairing_daemon():
            await self._survey(await preventer.hand_back(chosen))

    def _has_repairing_daemon(self) -> bool:
        with closing(RoleLock(self._host.hierarchies[0])) as lock:
            return any(map(lock.is_held_by_another, Role))

    async def _use_history(self, named: Containers) -> list[Incident]:
        """Returns the latest incidents of the named containers."""
        recorder, may_write = self._recorder, not self._host.config.dry_run
        self._progress.begin("Opening the history")
        if may_write:
            await recorder.recall()
        incidents = await recorder.load(named, may_recover=may_write)
        if may_write and (recorder.close_stale() or recorder.unsaved):
            await recorder.record()
            if named and recorder.health.is_up:
                incidents = await recorder.load(named)
        return incidents or []

    def _in_batches(self, containers: Containers, step: str) -> Iterator[Containers]:
        self._progress.begin(step, len(containers))
        for start in range(0, len(containers), BATCH):
            yield (batch := containers[start : start + BATCH])
            self._progress.advance(*batch)


def _is_in_pod(tracked: TrackedContainer) -> bool:
    return pods.uid_in(tracked.cgroup.path) is not None


def _notify_daemon(tracked: TrackedContainer) -> None:
    """Raises an inotify event that changes nothing, so that a running daemon checks the container."""
    for hierarchy, cgroup in tracked.places:
        directory = hierarchy.directory(cgroup)
        with suppress(OSError):
            if hierarchy.version == 2:
                os.close(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))
            else:
                os.truncate(f"{directory}/devices.allow", 0)
