"""Finds the processes that an outage hurt in a container. Their arguments and environment are never read."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

from reconciler.base.cached import cached
from reconciler.base.errors import GoneError
from reconciler.cgroup import v2
from reconciler.cgroup.directory import Directory, Hierarchy
from reconciler.core.devices import CHAR, Request
from reconciler.core.processes import AffectedProcess, Refusal
from reconciler.incidents.incident import TICK, ContainerRef
from reconciler.sources import process

# A tenant can create any number of descriptors and threads, so their search gets this much CPU time.
SEARCH_SECONDS = 0.5


def unpaused_pids(within: tuple[Hierarchy, ...], subject: ContainerRef) -> set[int]:
    """The container's processes on cgroup v2 that could handle a signal now. Raises OSError."""
    found: set[int] = set()
    with suppress(GoneError), closing(Directory.find(within, subject.cgroup, subject.inode)) as directory:
        for path in (".", *directory.descendants()):
            with suppress(FileNotFoundError):
                if b"frozen 1" not in directory.read(f"{path}/cgroup.events"):
                    found.update(directory.pids_in(path))
    return found


def unseen(refusal: Refusal) -> AffectedProcess:
    """All that is known of a process that has ended before we looked."""
    pid, at, inner = refusal.pid, refusal.at, refusal.container_pid
    return AffectedProcess(pid, at, refusal.command, container_pid=inner, refused_at=at, is_running=False)


class Search:
    """One look at one container. Every method may block, and raises OSError."""

    def __init__(self, proc: str, within: tuple[Hierarchy, ...], subject: ContainerRef) -> None:
        self._proc, self._within, self._subject = proc, within, subject
        self._first = subject.init_pid or "self"  # a configured cgroup is in our own PID namespace

    @cached
    def _pids(self) -> set[int]:
        with suppress(GoneError), self._directory() as directory:
            return set(directory.pids()) - {0}
        return set()

    def _directory(self) -> closing[Directory]:
        return closing(Directory.find(self._within, self._subject.cgroup, self._subject.inode))

    @cached
    def _children(self) -> dict[int, str]:
        """The path of each child cgroup, by its id."""
        found = {}
        with suppress(GoneError), self._directory() as directory:
            for path in directory.descendants():
                with suppress(FileNotFoundError):
                    found[os.stat(path, dir_fd=directory.fd).st_ino] = path
        return found

    def by_the_loss(self, refusals: Sequence[Refusal], subgroup: str) -> list[Refusal]:
        """Leaves out those that a child cgroup's own programs would have caused anyway."""
        asked = {
            (each.child, each.device) for each in refusals if each.child and each.child in self._children
        }
        meant = set()
        for child, device in asked:
            with suppress(GoneError), self._directory() as directory:
                if v2.denies_by_itself(directory, self._children[child], subgroup, Request(CHAR, *device)):
                    meant.add((child, device))
        return [each for each in refusals if (each.child, each.device) not in meant]

    @cached
    def _depth(self) -> int:
        return len(process.namespace_pids(self._proc, self._first))

    def _container_pid(self, pid: int) -> int:
        pids = process.namespace_pids(self._proc, pid)
        return pids[self._depth - 1] if 0 < self._depth <= len(pids) else 0

    @cached
    def _by_container_pid(self) -> dict[int, int]:
        namespace = process.pid_namespace(self._proc, self._first)
        inside = (pid for pid in self._pids if process.pid_namespace(self._proc, pid) == namespace)
        return {self._container_pid(pid): pid for pid in inside}

    def refused(self, refusal: Refusal) -> AffectedProcess:
        """A process that has the PID now, and already ran at the time, is the one that was refused."""
        pid = refusal.pid or (refusal.container_pid and self._by_container_pid.get(refusal.container_pid))
        found = process.read(self._proc, pid) if pid and pid in self._pids else None
        if not found or found.is_zombie or found.started_at > refusal.at:
            return unseen(refusal)
        if found.started_by > refusal.at and found.name != refusal.command:
            return unseen(refusal)  # it may have begun later in the same tick
        inner = refusal.container_pid or self._container_pid(found.pid)
        return AffectedProcess(found.pid, found.started_at, found.name, False, inner, refusal.at)

    def active_since(self, since: float) -> Iterator[AffectedProcess]:
        """The processes that started after that time, or began a CUDA thread."""
        proc, deadline = self._proc, time.thread_time() + SEARCH_SECONDS
        running = (each for pid in self._pids if (each := process.read(proc, pid)) and not each.is_zombie)
        for each in sorted(running, key=process.start_order, reverse=True):
            has_time = time.thread_time() < deadline
            threads = (t.started_at for t in process.cuda_threads(proc, each.pid)) if has_time else ()
            thread_at = min((at for at in threads if at > since - TICK), default=0.0)
            if thread_at or (each.started_at > since - TICK and not process.is_interactive_shell(proc, each)):
                has_gpu_open = any(process.open_nodes(proc, [each.pid])) if has_time else None
                inner = self._container_pid(each.pid)
                yield AffectedProcess(
                    each.pid, each.started_at, each.name, has_gpu_open, inner, 0.0, thread_at
                )
