"""Keeps the processes that an outage affected in their container's state, until they exit."""

from collections.abc import Iterable, Sequence, Set

from reconciler.core.incident import AffectedProcess, Incident
from reconciler.reconcile.tracked import Tracked

MAX_AFFECTED = 2000  # for one container


def add_affected(tracked: Tracked, processes: Iterable[AffectedProcess]) -> None:
    """If two incidents list the same process, the one that is certain of it wins."""
    affected: dict[object, AffectedProcess] = {}
    for process in (*tracked.state.aftermath.affected, *processes):
        if process.is_certain or process.key not in affected:
            affected[process.key] = process
    _keep_affected(tracked, sorted(affected.values(), key=lambda each: not each.is_certain)[:MAX_AFFECTED])


def drop_affected(tracked: Tracked, ended: Set[AffectedProcess]) -> None:
    _keep_affected(tracked, [process for process in tracked.state.aftermath.affected if process not in ended])


def keep_incidents(tracked: Tracked, incidents: Sequence[Incident]) -> None:
    tracked.state = tracked.state._replace(
        aftermath=tracked.state.aftermath._replace(incidents=tuple(incidents))
    )


def _keep_affected(tracked: Tracked, affected: Sequence[AffectedProcess]) -> None:
    tracked.state = tracked.state._replace(
        aftermath=tracked.state.aftermath._replace(affected=tuple(affected))
    )
