"""Keeps the processes that an outage affected in their container's state, until they exit."""

from collections.abc import Iterable, Sequence, Set

from reconciler.core.incident import Hurt, Incident
from reconciler.reconcile.tracked import Tracked

MOST_HURT = 2000  # for one container


def add_hurt(tracked: Tracked, processes: Iterable[Hurt]) -> None:
    """If two incidents list the same process, the one that is certain of it wins."""
    hurt: dict[object, Hurt] = {}
    for process in (*tracked.state.aftermath.hurt, *processes):
        if process.is_certain or process.key not in hurt:
            hurt[process.key] = process
    _keep_hurt(tracked, sorted(hurt.values(), key=lambda each: not each.is_certain)[:MOST_HURT])


def drop_hurt(tracked: Tracked, ended: Set[Hurt]) -> None:
    _keep_hurt(tracked, [process for process in tracked.state.aftermath.hurt if process not in ended])


def keep_incidents(tracked: Tracked, incidents: Sequence[Incident]) -> None:
    tracked.state = tracked.state._replace(
        aftermath=tracked.state.aftermath._replace(incidents=tuple(incidents))
    )


def _keep_hurt(tracked: Tracked, hurt: Sequence[Hurt]) -> None:
    tracked.state = tracked.state._replace(aftermath=tracked.state.aftermath._replace(hurt=tuple(hurt)))
