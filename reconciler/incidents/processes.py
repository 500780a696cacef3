"""Follows an incident's container and processes until they end."""

from collections.abc import Iterable, Set
from functools import cache

from reconciler.cgroup.directory import Hierarchy, inode_of
from reconciler.core.processes import AffectedProcess, distinct
from reconciler.incidents.incident import ContainerRef, Ending, Incident
from reconciler.reconcile.state import TrackedContainer
from reconciler.sources import process

MAX_AFFECTED = 2000  # for one container


@cache
def boot_id() -> str:
    """Empty if it cannot be read. Then only PIDs and their start times tell two boots apart."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except OSError:
        return ""


def with_exits(proc: str, incident: Incident) -> Incident:
    """Marks the processes that have ended."""

    def is_running(each: AffectedProcess) -> bool:
        may_run = incident.subject.boot == boot_id() and not each.has_ended_unseen
        return may_run and not process.has_exited(proc, each.pid, each.started_at)

    return incident._replace(
        processes=tuple(p._replace(is_running=is_running(p)) for p in incident.processes)
    )


def as_it_stands(proc: str, within: tuple[Hierarchy, ...], incident: Incident) -> Incident:
    """A container may have exited while no daemon was there to end its incident."""
    if incident.is_open and has_exited(proc, within, incident.subject):
        incident = incident.ended(Ending.EXITED, incident.seen_at)
    return with_exits(proc, incident)


def has_exited(proc: str, within: tuple[Hierarchy, ...], subject: ContainerRef) -> bool:
    """If `within` is empty, only the container's first process is checked, and not its cgroup."""
    if subject.boot != boot_id() or (within and inode_of(within, subject.cgroup) != subject.inode):
        return True
    return bool(subject.init_pid) and process.has_exited(proc, subject.init_pid, subject.init_started_at)


def add_affected(tracked: TrackedContainer, processes: Iterable[AffectedProcess]) -> None:
    affected = distinct((*tracked.state.affected, *(each for each in processes if each.is_running)))
    _keep_affected(tracked, sorted(affected, key=lambda each: not each.is_certain)[:MAX_AFFECTED])


def drop_affected(tracked: TrackedContainer, ended: Set[object]) -> None:
    """`ended` has their keys."""
    _keep_affected(tracked, (each for each in tracked.state.affected if each.key not in ended))


def _keep_affected(tracked: TrackedContainer, affected: Iterable[AffectedProcess]) -> None:
    tracked.state = tracked.state._replace(affected=tuple(affected))
