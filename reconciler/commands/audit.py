"""One pass over the node, for `once`, `explain` and `doctor`."""

import asyncio
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress

from reconciler.base.errors import GoneError
from reconciler.cgroup.claims import Claim, Claims
from reconciler.commands.writers import WriterWait
from reconciler.history.recorder import Recorder
from reconciler.output import journal
from reconciler.reconcile import enquiries, updates
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.prevent import Preventer
from reconciler.reconcile.repair import Outcome
from reconciler.reconcile.tracked import Tracked
from reconciler.sources import pods

LONG_AUDIT = 200  # containers
BATCH = 100
POLL = 0.01  # seconds between looks at a v1 list whose writer may not have finished
ROUNDS = 2  # attempts for a container that changes while we work on it
REPAIR_ROUNDS = 8  # each gives way to an update by an old runc


def _in_batches(containers: list[Tracked], description: str) -> Iterable[list[Tracked]]:
    """Splits the containers into batches. On a terminal, a long audit shows a progress bar."""
    batches = [containers[start : start + BATCH] for start in range(0, len(containers), BATCH)]
    if len(containers) < LONG_AUDIT or not sys.stderr.isatty():
        return batches
    from rich.console import Console
    from rich.progress import track

    return track(batches, description, console=Console(stderr=True), transient=True)


async def audit(
    engine: Engine,
    *,
    name_all: bool = False,
    choose: Callable[[], Iterable[Tracked]] | None = None,
    amend: Callable[[list[Tracked]], Iterable[Tracked]] = lambda chosen: (),
) -> list[Tracked]:
    """Checks and repairs the node's containers, and returns those that were checked.

    `name_all` asks Docker even about containers that have nothing to do with GPUs. `choose` limits the pass,
    and is called once every container has been described. `amend` is called after the check and before any
    repair, and returns the containers whose evidence it has changed.
    """
    host, registry, recorder = engine.host, engine.registry, Recorder(engine)
    await host.refresh_driver()
    for _ in registry.walk():
        pass
    await registry.read_unmatched_bundles()
    for batch in _in_batches(list(registry), "Reading containers"):
        await engine.describe(batch)
    if any(state.site.nested and not state.description for state in registry.states()):
        # A cgroup that is only named like a container may have kept us from reading the real one's bundle.
        await engine.describe(await registry.read_unmatched_bundles())
    await host.read_files()  # only a checkpoint that is read after a pod was found counts for it
    await _ask_docker(engine, registry, regardless=name_all)

    chosen = list(choose() if choose else registry)
    has_work = await _survey(engine, recorder, chosen)
    if choose and any(map(_is_in_pod, chosen)):  # another pod may hold the same GPU
        await _survey(engine, recorder, [t for t in registry if _is_in_pod(t) and t not in has_work])
    amended = list(amend(chosen))
    has_work |= await _survey(engine, recorder, amended)
    if not host.config.dry_run:
        await _repair(engine, recorder, [tracked for tracked in chosen if has_work[tracked]])
    await _protect(engine, recorder, chosen)
    for tracked in amended:
        _notify_daemon(tracked)
    chosen = [tracked for tracked in chosen if tracked in registry]
    await _use_history(recorder, chosen if choose else [], may_write=not host.config.dry_run)
    return chosen


def _is_in_pod(tracked: Tracked) -> bool:
    return pods.uid_in(tracked.site.cgroup) is not None


async def _ask_docker(engine: Engine, containers: Iterable[Tracked], *, regardless: bool = False) -> None:
    unasked = (tracked for tracked in containers if not tracked.state.answers.has_asked_docker)
    await enquiries.inspect_all(
        engine, [t for t in unasked if enquiries.wants_docker(engine, t, regardless=regardless)]
    )


async def _survey(engine: Engine, recorder: Recorder, containers: list[Tracked]) -> dict[Tracked, bool]:
    """Checks the containers without changing their access. Returns whether each has work to be done."""
    has_work = {
        tracked: _check(engine, recorder, tracked, write=False).has_work
        for batch in _in_batches(containers, "Checking devices")
        for tracked in batch
    }

    async def check_again(is_due: Callable[[Tracked], object]) -> None:
        for tracked in containers:
            if tracked in engine.registry and is_due(tracked):
                is_pending = tracked.state.result.unfinished
                guard = await updates.guard_by_version(engine.host, tracked.state) if is_pending else None
                has_work[tracked] = _check(engine, recorder, tracked, write=False, guard=guard).has_work

    # Only a check of the filter and the record shows which containers need Docker or NVML.
    await _ask_docker(engine, containers)
    for tracked in containers:
        enquiries.recall(tracked)
    await check_again(engine.is_outdated)
    if any(tracked.state.awaits == "nvml" for tracked in containers):
        await enquiries.survey_gpus(engine)
        await check_again(engine.is_outdated)
    for _ in range(ROUNDS):
        if grown := [tracked for tracked in containers if tracked.state.result.needs_description]:
            await engine.describe(grown)
            await _ask_docker(engine, grown)
            await check_again(grown.__contains__)
        while any(tracked.state.result.unfinished for tracked in containers if tracked in engine.registry):
            await asyncio.sleep(POLL)
            await check_again(lambda tracked: tracked.state.result.unfinished)
    return has_work


async def _protect(engine: Engine, recorder: Recorder, chosen: list[Tracked]) -> None:
    """On systemd 257, a call about one unit applies an earlier reload to its neighbours.

    So after a change we also repair and protect every other container that had its devices before it.
    """
    registry, preventer = engine.registry, Preventer(engine)
    neighbours = []
    if preventer.has_systemd and engine.host.config.prevent and not engine.host.config.dry_run:
        neighbours = sorted(set(registry).difference(chosen), key=lambda tracked: tracked.site.cgroup)
        has_work = await _survey(engine, recorder, neighbours)
        neighbours = [tracked for tracked in neighbours if tracked.state.is_guarded and not has_work[tracked]]
    with closing(preventer.systemd):
        unprotected = chosen
        for _ in range(ROUNDS):
            if not (changed := await preventer.protect(t for t in unprotected if t in registry)):
                break
            exposed = [
                tracked for tracked in chosen if tracked in registry and tracked.state.unit.risk.at_risk
            ]
            hit = [t for t, has_lost in (await _survey(engine, recorder, neighbours)).items() if has_lost]
            await _repair(engine, recorder, list(dict.fromkeys([*changed, *exposed, *hit])))
            unprotected = [tracked for tracked in (*changed, *hit) if tracked.state.unit.revision < 0]
    if not engine.host.config.dry_run and not _has_repairing_daemon(engine):
        await _survey(engine, recorder, await preventer.hand_back(chosen))


def _has_repairing_daemon(engine: Engine) -> bool:
    with closing(Claims(engine.host.hierarchies[0])) as claims:
        return any(map(claims.is_held_by_another, (Claim.HOST_REPAIRS, Claim.POD_REPAIRS)))


async def _use_history(recorder: Recorder, named: Sequence[Tracked], *, may_write: bool) -> None:
    recorder.on_incidents = journal.log_incidents
    if may_write:
        await recorder.recall()
    await recorder.load(named, may_recover=may_write)
    if may_write and (recorder.close_stale() or recorder.unsaved):
        await recorder.record()
        if named and recorder.health.is_up:
            await recorder.load(named)


def _check(
    engine: Engine,
    recorder: Recorder,
    tracked: Tracked,
    *,
    write: bool,
    guard: updates.UpdateGuard | None = None,
) -> Outcome:
    try:
        outcome = engine.reconcile(tracked, write=write, guard=guard)
    except Exception as error:  # one container's failure must not stop the others' checks
        engine.mark_failed(tracked, error)
        return Outcome()
    lost = tuple(device for device in outcome.denied if device not in engine.reclaimed.get(tracked, ()))
    incident = recorder.note(tracked, outcome._replace(denied=lost))
    if outcome.tried:
        journal.ChangeLog().note(tracked.state, outcome, incident)
        _notify_daemon(tracked)
    return outcome


def _notify_daemon(tracked: Tracked) -> None:
    """Raises an inotify event that changes nothing, so that a running daemon checks the container."""
    for hierarchy, cgroup in tracked.places:
        directory = hierarchy.directory(cgroup)
        with suppress(OSError):
            if hierarchy.version == 2:
                os.close(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))
            else:
                os.truncate(f"{directory}/devices.allow", 0)


async def _repair(engine: Engine, recorder: Recorder, containers: Sequence[Tracked]) -> None:
    if not containers:
        return

    async def is_settled(tracked: Tracked, writers: WriterWait, *, is_retry: bool) -> bool:
        if engine.needs_description(tracked, verify=True):
            await engine.describe([tracked])
        with suppress(GoneError, OSError):  # the check that follows reports these
            engine.filters.hold(tracked)
        guard = await updates.guard_by_version(engine.host, tracked.state)
        if guard and is_retry:
            await guard.wait()
        writers.wait(tracked)
        return not _check(engine, recorder, tracked, write=True, guard=guard).unsettled

    with closing(WriterWait(engine.host)) as writers:
        # Every container has its first turn before we wait for any.
        for attempt in range(REPAIR_ROUNDS):
            containers = [t for t in containers if not await is_settled(t, writers, is_retry=attempt > 0)]
            await _survey(engine, recorder, [t for t in containers if t.state.result.unfinished])
