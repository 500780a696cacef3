"""One pass over the node, for `once`, `explain` and `doctor`."""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress

from reconciler.base.errors import GoneError
from reconciler.commands.turns import Turns
from reconciler.output.journal import Journal
from reconciler.reconcile import enquiries
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.prevent import Preventer
from reconciler.reconcile.tracked import Tracked

LONG_AUDIT = 200  # containers


def _progress(containers: Sequence[Tracked], description: str) -> Iterable[Tracked]:
    if len(containers) < LONG_AUDIT or not sys.stderr.isatty():
        return containers
    from rich.console import Console
    from rich.progress import track

    return track(containers, description, console=Console(stderr=True), transient=True)


async def audit(
    engine: Engine, *, name_all: bool = False, choose: Callable[[], Iterable[Tracked]] | None = None
) -> list[Tracked]:
    """Returns the containers that it checked.

    `name_all` asks Docker even about containers that have nothing to do with GPUs. `choose` limits the pass,
    and is called once every container has been described.
    """
    host, registry = engine.host, engine.registry
    await engine.refresh_sources()
    for tracked in _progress(list(registry.scan()), "Reading containers"):
        engine.adopt(tracked)

    async def ask_docker(containers: Iterable[Tracked]) -> None:
        unasked = (tracked for tracked in containers if "docker" not in tracked.asked)
        await enquiries.ask_docker(
            engine, [t for t in unasked if enquiries.wants_docker(engine, t, regardless=name_all)]
        )

    await ask_docker(registry)
    chosen = list(choose() if choose else registry)
    pending = _check(engine, _progress(chosen, "Checking devices"))
    # The filter and the record are evidence too, so only now is it known who needs the slow sources.
    waiting = [tracked for tracked in chosen if tracked.awaits]
    await ask_docker(waiting)
    if any(tracked.awaits == "nvml" for tracked in waiting):
        await enquiries.ask_nvml(engine)
    pending += _check(engine, waiting)
    if not host.config.dry_run:
        _repair(engine, pending)

    # Containers that showed up only by their excess access have no name yet.
    changed: set[Tracked] = set()
    engine.on_goal = changed.add
    await ask_docker(chosen)
    preventer = Preventer(engine)
    try:
        changed.update(await preventer.protect(tracked for tracked in chosen if tracked in registry))
    finally:
        preventer.systemd.close()
    _repair(engine, [tracked for tracked in chosen if tracked in changed])
    return [tracked for tracked in chosen if tracked in registry]


def _check(engine: Engine, containers: Iterable[Tracked]) -> list[Tracked]:
    """Returns those that have something to repair or to tidy."""
    return [tracked for tracked in containers if engine.reconcile(tracked, write=False).has_work]


def _repair(engine: Engine, containers: Sequence[Tracked]) -> None:
    if not containers:
        return
    journal = Journal()
    with closing(Turns(engine.host)) as turns:
        for tracked in containers:
            for _ in range(2):
                with suppress(GoneError, OSError):  # the look that follows reports these
                    engine.hold_filter(tracked)
                turns.wait(tracked)
                outcome = engine.reconcile(tracked)
                if not outcome.unsettled:
                    break
            if outcome.tried:
                journal.record(tracked, outcome)
