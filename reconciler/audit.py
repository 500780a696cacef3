"""One pass over the node, for `once`, `explain` and `doctor`."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import closing

from reconciler import enquiries
from reconciler.engine import Engine
from reconciler.output.journal import Journal
from reconciler.prevent import Preventer
from reconciler.tracked import Tracked
from reconciler.watch.turns import Turns

LONG_AUDIT = 200  # containers


def _progress(containers: Sequence[Tracked], description: str) -> Iterable[Tracked]:
    if len(containers) < LONG_AUDIT or not sys.stderr.isatty():
        return containers
    from rich.console import Console
    from rich.progress import track

    return track(containers, description, console=Console(stderr=True), transient=True)


async def audit(engine: Engine, *, name_all: bool = False) -> None:
    """`name_all` asks Docker even about containers that have nothing to do with GPUs."""
    host, registry = engine.host, engine.registry
    await engine.refresh_sources()
    for tracked in _progress(list(registry.scan()), "Reading containers"):
        engine.adopt(tracked)

    async def ask_docker() -> None:
        unasked = (tracked for tracked in registry if "docker" not in tracked.asked)
        await enquiries.ask_docker(
            engine, [t for t in unasked if enquiries.wants_docker(engine, t, regardless=name_all)]
        )

    await ask_docker()
    await enquiries.ask_nvml(engine)
    pending = []
    for tracked in _progress(list(registry), "Checking devices"):
        if engine.reconcile(tracked, write=False).has_work:
            pending.append(tracked)
    if not host.config.dry_run:
        _repair(engine, pending)

    # Containers that showed up only by their excess access have no name yet.
    changed: list[Tracked] = []
    engine.on_goal = changed.append
    await ask_docker()
    preventer = Preventer(engine)
    try:
        changed += await preventer.protect(registry)
    finally:
        preventer.systemd.close()
    _repair(engine, list(changed))


def _repair(engine: Engine, containers: Sequence[Tracked]) -> None:
    if not containers:
        return
    journal = Journal()
    with closing(Turns(engine.host)) as turns:
        for tracked in containers:
            for _ in range(2):
                turns.wait(tracked)
                outcome = engine.reconcile(tracked)
                if not outcome.unsettled:
                    break
            if outcome.tried:
                journal.record(tracked, outcome)
