"""The processes that an outage may have affected. Their arguments and environment are never read."""

from collections.abc import Iterable, Sequence, Set
from contextlib import closing, suppress
from functools import cache

from reconciler.base.errors import GoneError
from reconciler.cgroup.directory import Directory, Hierarchy, inode_of
from reconciler.core.container import AffectedProcess
from reconciler.incidents.incident import (
    TICK,
    ContainerRef,
    Ending,
    Incident,
    affected_processes,
)
from reconciler.reconcile.state import TrackedContainer
from reconciler.sources import process

# A tenant can create any number of processes and descriptors, so the search is limited.
_MOST_SEARCHED = 1024  # processes whose descriptors we look at

MAX_AFFECTED = 2000  # for one container


@cache
def boot_id() -> str:
    """Empty if it cannot be read. Then only PIDs and their start times tell two boots apart."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except OSError:
        return ""


def started_since(
    proc: str, within: tuple[Hierarchy, ...], subject: ContainerRef, since: float
) -> list[AffectedProcess]:
    """The processes in the container's cgroup that started after `since`. Raises OSError."""
    running = filter(None, (process.read(proc, pid) for pid in _pids(within, subject) if pid))
    found = [each for each in running if each.started_at > since - TICK and not each.is_zombie]
    searched = (each.pid for each in found[:_MOST_SEARCHED])
    holders = {pid for pid in searched if any(process.open_nodes(proc, [pid]))}
    return [AffectedProcess(each.pid, each.started_at, each.name, each.pid in holders) for each in found]


def _pids(within: tuple[Hierarchy, ...], subject: ContainerRef) -> list[int]:
    with suppress(GoneError), closing(Directory.find(within, subject.cgroup, subject.inode)) as directory:
        return directory.pids()
    return []


def running(proc: str, incident: Incident) -> list[AffectedProcess]:
    """The processes that the incident affected, and that still run."""
    affected = affected_processes(incident) if incident.subject.boot == boot_id() else []
    return [each for each in affected if not process.has_exited(proc, each.pid, each.started_at)]


def as_it_stands(proc: str, within: tuple[Hierarchy, ...], incident: Incident) -> Incident:
    """A container may have exited while no daemon was there to end its incident."""
    if incident.is_open and has_exited(proc, within, incident.subject):
        return incident.ended(Ending.EXITED, incident.seen_at)
    return incident


def has_exited(proc: str, within: tuple[Hierarchy, ...], subject: ContainerRef) -> bool:
    """If `within` is empty, only the container's first process is checked, and not its cgroup."""
    if subject.boot != boot_id() or (within and inode_of(within, subject.cgroup) != subject.inode):
        return True
    return bool(subject.init_pid) and process.has_exited(proc, subject.init_pid, subject.init_started_at)


def add_affected(tracked: TrackedContainer, processes: Iterable[AffectedProcess]) -> None:
    """If two incidents list the same process, the one that is certain of it wins."""
    affected: dict[object, AffectedProcess] = {}
    for each in (*tracked.state.affected, *processes):
        if each.is_certain or each.key not in affected:
            affected[each.key] = each
    _keep_affected(tracked, sorted(affected.values(), key=lambda each: not each.is_certain)[:MAX_AFFECTED])


def drop_affected(tracked: TrackedContainer, ended: Set[AffectedProcess]) -> None:
    _keep_affected(tracked, [process for process in tracked.state.affected if process not in ended])


def _keep_affected(tracked: TrackedContainer, affected: Sequence[AffectedProcess]) -> None:
    tracked.state = tracked.state._replace(affected=tuple(affected))
