"""One pass over the node, for `once`, `explain` and `doctor`."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress

from reconciler.base.errors import GoneError
from reconciler.commands.writers import WriterWait
from reconciler.history.recorder import Recorder
from reconciler.output import journal
from reconciler.reconcile import enquiries
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.prevent import Preventer
from reconciler.reconcile.repair import Guard, Outcome
from reconciler.reconcile.tracked import Tracked

LONG_AUDIT = 200  # containers
BATCH = 100
ROUNDS = 2  # attempts for a container that changes while we work on it
GUARDED_ROUNDS = 4  # earlier attempts that give way to an old runc. A tenant can imitate one, so they end.


def _in_batches(containers: list[Tracked], description: str) -> Iterable[list[Tracked]]:
    """Splits the containers into batches. On a terminal, a long audit shows a progress bar."""
    batches = [containers[start : start + BATCH] for start in range(0, len(containers), BATCH)]
    if len(containers) < LONG_AUDIT or not sys.stderr.isatty():
        return batches
    from rich.console import Console
    from rich.progress import track

    return track(batches, description, console=Console(stderr=True), transient=True)


async def audit(
    engine: Engine, *, name_all: bool = False, choose: Callable[[], Iterable[Tracked]] | None = None
) -> list[Tracked]:
    """Checks and repairs the node's containers, and returns those that were checked.

    `name_all` asks Docker even about containers that have nothing to do with GPUs. `choose` limits the pass,
    and is called once every container has been described.
    """
    host, registry, recorder = engine.host, engine.registry, Recorder(engine)
    await host.refresh_driver()
    for _ in registry.walk():
        pass
    await host.read_files()
    await registry.read_unmatched_bundles()
    for batch in _in_batches(list(registry), "Reading containers"):
        await engine.describe(batch)

    async def ask_docker(containers: Iterable[Tracked]) -> None:
        unasked = (tracked for tracked in containers if not tracked.state.answers.has_asked_docker)
        await enquiries.inspect_all(
            engine, [t for t in unasked if enquiries.wants_docker(engine, t, regardless=name_all)]
        )

    await ask_docker(registry)
    chosen = list(choose() if choose else registry)
    has_work = {
        tracked: _check(engine, recorder, tracked, write=False).has_work
        for batch in _in_batches(chosen, "Checking devices")
        for tracked in batch
    }

    def catch_up() -> None:
        for tracked in chosen:
            if tracked in registry and engine.is_outdated(tracked):
                has_work[tracked] = _check(engine, recorder, tracked, write=False).has_work

    # Only a check of the filter and the record shows which containers need Docker or NVML.
    await ask_docker(chosen)
    catch_up()
    if any(tracked.state.awaits == "nvml" for tracked in chosen):
        await enquiries.survey_gpus(engine)
        catch_up()
    if not host.config.dry_run:
        await _repair(engine, recorder, [tracked for tracked in chosen if has_work[tracked]])

    preventer = Preventer(engine)
    with closing(preventer.systemd):
        unprotected = chosen
        for _ in range(ROUNDS):
            changed = await preventer.protect(tracked for tracked in unprotected if tracked in registry)
            # On systemd 257 a call about one unit applies an earlier reload to the others in its slice.
            exposed = [t for t in chosen if changed and t in registry and t.state.unit.risk.at_risk]
            await _repair(engine, recorder, list(dict.fromkeys([*changed, *exposed])))
            unprotected = [tracked for tracked in changed if tracked.state.unit.revision < 0]
    chosen = [tracked for tracked in chosen if tracked in registry]
    await _use_history(recorder, chosen if choose else [], may_write=not host.config.dry_run)
    return chosen


async def _use_history(recorder: Recorder, named: Sequence[Tracked], *, may_write: bool) -> None:
    await recorder.load(named, may_recover=may_write)
    if may_write and (recorder.close_stale() or recorder.unsaved):
        recorder.on_incidents = journal.log_incidents
        await recorder.record()
        if named and recorder.health.is_up:
            await recorder.load(named)


def _check(
    engine: Engine, recorder: Recorder, tracked: Tracked, *, write: bool, guard: Guard | None = None
) -> Outcome:
    try:
        outcome = engine.reconcile(tracked, write=write, guard=guard)
    except Exception as error:  # one container's failure must not stop the others' checks
        engine.mark_failed(tracked, error)
        return Outcome()
    incident = recorder.note(tracked, outcome)
    if outcome.tried:
        journal.ChangeLog().note(tracked.state, outcome, incident)
        _notify_daemon(tracked)
    return outcome


def _notify_daemon(tracked: Tracked) -> None:
    """Opens the cgroup to raise an inotify event, so that a running daemon notices our v2 repair."""
    for hierarchy, cgroup in tracked.places:
        if hierarchy.version == 2:
            with suppress(OSError):
                os.close(os.open(hierarchy.directory(cgroup), os.O_RDONLY | os.O_DIRECTORY))


async def _repair(engine: Engine, recorder: Recorder, containers: Sequence[Tracked]) -> None:
    if not containers:
        return
    with closing(WriterWait(engine.host)) as writers:
        for tracked in containers:
            guarded_rounds = GUARDED_ROUNDS if await writers.needs_guard(tracked) else 0
            for attempt in range(guarded_rounds + ROUNDS):
                if engine.needs_description(tracked, verify=True):
                    await engine.describe([tracked])
                with suppress(GoneError, OSError):  # the check that follows reports these
                    engine.filters.hold(tracked)
                writers.wait(tracked)
                guard = writers.guard(tracked) if attempt < guarded_rounds else None
                if not _check(engine, recorder, tracked, write=True, guard=guard).unsettled:
                    break
