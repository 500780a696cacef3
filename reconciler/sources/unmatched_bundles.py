"""Reads the OCI bundles whose container id is not in the name of a cgroup that only root could have named.

`ctr run` accepts any id and any cgroup, and an engine accepts any parent. Only the bundle then says where the
container runs, and only the pid file says whether it still does.
"""

import os
from collections.abc import Callable, Mapping, Set
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

from reconciler.base.errors import GoneError, UnreadableError
from reconciler.base.threads import BlockingCalls
from reconciler.cgroup.directory import Directory, Hierarchy, inode_of
from reconciler.core.container import is_generated_id
from reconciler.sources import bundle
from reconciler.sources.bundle import Bundles


class UnmatchedBundle(NamedTuple):
    id: str
    directory: str
    cgroup: str | None  # from linux.cgroupsPath in its spec
    written_at: int = 0  # the mtime of its config.json in nanoseconds, or 0 if its id is never reused
    inode: int | None = None  # of that cgroup, unless it is gone or is named after another container
    has_ended: bool = False


class PendingReads(NamedTuple):
    """Both are keyed by bundle directory. A known bundle is kept if reading it again fails."""

    known: dict[str, UnmatchedBundle]
    reads: dict[str, Callable[[], UnmatchedBundle]]


class UnmatchedBundles:
    def __init__(self, bundles: Bundles, proc: str, hierarchies: tuple[Hierarchy, ...]) -> None:
        self._bundles = bundles
        self._proc = proc
        self._hierarchies = hierarchies
        self._calls = BlockingCalls[str, Any]()
        self.by_directory: Mapping[str, UnmatchedBundle] = {}

    async def read(self, found_ids: Set[str], seconds: float) -> dict[str, UnmatchedBundle]:
        """Reads the bundles in threads, and returns them by directory. Those with `found_ids` are skipped."""
        pending = await self._calls.run_one("listing", partial(self.pending_reads, found_ids), seconds)
        if isinstance(pending, Exception):
            return dict(self.by_directory)
        known: dict[str, UnmatchedBundle] = pending.known
        results = await self._calls.run(pending.reads, seconds)
        return known | {
            directory: read for directory, read in results.items() if isinstance(read, UnmatchedBundle)
        }

    def pending_reads(self, found_ids: Set[str]) -> PendingReads:
        self._bundles.refresh()
        pending = PendingReads({}, {})
        for directory, container_id in self._bundles.directories().items():
            if container_id in found_ids:
                continue
            if earlier := self.by_directory.get(directory):
                pending.known[directory] = earlier
            pending.reads[directory] = partial(self._read, container_id, directory, earlier)
        return pending

    @property
    def unended(self) -> list[UnmatchedBundle]:
        return [each for each in self.by_directory.values() if not each.has_ended]

    def by_cgroup(self) -> dict[str, UnmatchedBundle]:
        """The newest bundle for each cgroup. Slices are left out, because they hold other workloads too."""
        return {
            each.cgroup: each
            for each in sorted(self.unended, key=lambda each: (each.written_at, each.id))
            if each.cgroup and each.inode and not bundle.is_slice(each.cgroup)
        }

    def _read(self, container_id: str, directory: str, earlier: UnmatchedBundle | None) -> UnmatchedBundle:
        """Raises OSError or UnreadableError, also for a bundle that is still being written."""
        written_at = 0 if is_generated_id(container_id) else os.stat(f"{directory}/config.json").st_mtime_ns
        if earlier and earlier.written_at == written_at:
            cgroup = earlier.cgroup
        elif found := bundle.read(directory):
            cgroup = bundle.cgroup_named(found.spec.cgroups_path)
        else:
            raise UnreadableError(f"{directory} has no config.json")
        named_after = (cgroup or "").removesuffix(".scope")[-64:]
        is_anothers = named_after != container_id and is_generated_id(named_after)
        is_anothers = is_anothers and self._bundles.has(named_after)
        inode = inode_of(self._hierarchies, cgroup) if cgroup and not is_anothers else None
        has_ended = bool(cgroup and self._has_ended(directory, cgroup))
        return UnmatchedBundle(container_id, directory, cgroup, written_at, inode, has_ended)

    def _has_ended(self, directory: str, cgroup: str) -> bool:
        members, pid_file = partial(self._pids, cgroup), bundle.pid_file(directory)
        # A process outside our PID namespace is listed as 0.
        return bool(pid_file and not pid_file.process(self._proc, members) and 0 not in members())

    def _pids(self, cgroup: str) -> list[int]:
        with suppress(GoneError), closing(Directory.find(self._hierarchies, cgroup)) as directory:
            return directory.pids()
        return []
