"""Keeps each container's hurt processes in its state, for as long as they run."""

from collections.abc import Iterable, Sequence

from reconciler.core.incident import Hurt, Incident, hurt_by
from reconciler.reconcile.tracked import Tracked
from reconciler.sources import suspects


def add_hurt(tracked: Tracked, incidents: Iterable[Incident]) -> None:
    hurt = {process[:2]: process for process in tracked.state.aftermath.hurt}
    for incident in incidents:
        for process in hurt_by(incident):
            if process.is_certain or process[:2] not in hurt:
                hurt[process[:2]] = process
    _keep_hurt(tracked, sorted(hurt.values(), key=lambda process: (process.started_at, process.pid)))


def drop_ended(tracked: Tracked, proc: str) -> None:
    hurt = tracked.state.aftermath.hurt
    _keep_hurt(tracked, [each for each in hurt if suspects.still_runs(proc, each.pid, each.started_at)])


def keep_incidents(tracked: Tracked, incidents: Sequence[Incident]) -> None:
    tracked.state = tracked.state._replace(
        aftermath=tracked.state.aftermath._replace(incidents=tuple(incidents))
    )


def _keep_hurt(tracked: Tracked, hurt: Sequence[Hurt]) -> None:
    if tuple(hurt) != tracked.state.aftermath.hurt:
        tracked.state = tracked.state._replace(aftermath=tracked.state.aftermath._replace(hurt=tuple(hurt)))
