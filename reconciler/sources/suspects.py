"""The processes that an outage may have affected. Their arguments and environment are never read."""

import os
from contextlib import closing, suppress
from functools import cache

from reconciler.base.errors import GoneError
from reconciler.cgroup import hierarchy as hierarchies
from reconciler.cgroup.directory import Directory
from reconciler.cgroup.hierarchy import Hierarchy
from reconciler.core.incident import (
    TICK,
    AffectedProcess,
    ContainerRun,
    Ending,
    Incident,
    Suspect,
    affected_processes,
)
from reconciler.sources import descriptors, process

# A tenant can create any number of processes and descriptors, so the search is limited.
_MOST_SEARCHED = 1024  # processes whose descriptors we look at


@cache
def boot_id() -> str:
    """Empty if it cannot be read. Then only PIDs and their start times tell two boots apart."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except OSError:
        return ""


def started_since(
    proc: str, within: tuple[Hierarchy, ...], subject: ContainerRun, since: float
) -> list[Suspect]:
    """The processes in the container's cgroup that started after `since`. Raises OSError."""
    running = filter(None, (process.read(proc, pid) for pid in _pids(within, subject) if pid))
    found = [each for each in running if each.started_at > since - TICK and not each.is_zombie]
    searched = (each.pid for each in found[:_MOST_SEARCHED])
    holders = {pid for pid in searched if any(descriptors.open_nodes(proc, [pid]))}
    return [Suspect(each.pid, each.started_at, each.name, each.pid in holders) for each in found]


def _pids(within: tuple[Hierarchy, ...], subject: ContainerRun) -> list[int]:
    for hierarchy in within:
        path = hierarchy.directory(subject.cgroup)
        with suppress(GoneError), closing(Directory.open(subject.cgroup, path)) as directory:
            if os.fstat(directory.fd).st_ino == subject.inode:
                return directory.pids()
    return []


def still_runs(proc: str, pid: int, started_at: float) -> bool:
    """A process that we cannot read counts as running."""
    try:
        found = process.read(proc, pid)
    except OSError:
        return True
    return bool(found and found.started_at == started_at and not found.is_zombie)


def running(proc: str, incident: Incident) -> list[AffectedProcess]:
    """The processes that the incident affected, and that still run."""
    affected = affected_processes(incident) if incident.subject.boot == boot_id() else []
    return [each for each in affected if still_runs(proc, each.pid, each.started_at)]


def as_it_stands(proc: str, within: tuple[Hierarchy, ...], incident: Incident) -> Incident:
    """A container may have exited while no daemon was there to end its incident."""
    if incident.is_open and has_exited(proc, within, incident.subject):
        return incident.ended(Ending.EXITED, incident.seen_at)
    return incident


def has_exited(proc: str, within: tuple[Hierarchy, ...], subject: ContainerRun) -> bool:
    """If `within` is empty, only the container's first process is checked, and not its cgroup."""
    if subject.boot != boot_id() or (
        within and hierarchies.identity(within, subject.cgroup) != subject.inode
    ):
        return True
    return bool(subject.init_pid) and not still_runs(proc, subject.init_pid, subject.init_started_at)
