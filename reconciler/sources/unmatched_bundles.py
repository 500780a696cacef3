"""Reads the OCI bundles whose container id is not in the name of any cgroup.

`ctr run` accepts any id and any cgroup. Only the bundle then says where the container runs.
"""

import os
from collections.abc import Callable, Mapping, Set
from functools import partial
from typing import Any, NamedTuple

from reconciler.base.errors import UnreadableError
from reconciler.base.threads import BlockingCalls
from reconciler.core.model import is_generated_id
from reconciler.sources import bundle
from reconciler.sources.bundle import Bundles


class UnmatchedBundle(NamedTuple):
    id: str
    directory: str
    cgroup: str | None  # from linux.cgroupsPath in its spec
    written_at: int = 0  # the mtime of its config.json in nanoseconds, or 0 if its id is never reused


class PendingReads(NamedTuple):
    """Both are keyed by bundle directory. A known bundle is kept if reading it again fails."""

    known: dict[str, UnmatchedBundle]
    reads: dict[str, Callable[[], UnmatchedBundle]]


class UnmatchedBundles:
    def __init__(self, bundles: Bundles) -> None:
        self._bundles = bundles
        self._calls = BlockingCalls[str, Any]()
        self.by_directory: Mapping[str, UnmatchedBundle] = {}

    async def read(self, found_ids: Set[str], seconds: float) -> dict[str, UnmatchedBundle]:
        """Reads the bundles in threads, and returns them by directory.

        `found_ids` are the ids that appear in cgroup names. Their bundles are skipped.
        """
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
            if not (earlier and is_generated_id(container_id)):
                pending.reads[directory] = partial(_read, container_id, directory, earlier)
        return pending

    def by_cgroup(self) -> dict[str, UnmatchedBundle]:
        """The newest bundle for each cgroup. Slices are left out, because they hold other workloads too."""
        return {
            each.cgroup: each
            for each in sorted(self.by_directory.values(), key=lambda each: (each.written_at, each.id))
            if each.cgroup and not each.cgroup.endswith(".slice")
        }


def _read(container_id: str, directory: str, earlier: UnmatchedBundle | None) -> UnmatchedBundle:
    """Raises OSError or UnreadableError, also for a bundle that is still being written."""
    written_at = 0
    if not is_generated_id(container_id):
        written_at = os.stat(f"{directory}/config.json").st_mtime_ns
    if earlier and earlier.written_at == written_at:
        return earlier
    if not (found := bundle.read(directory)):
        raise UnreadableError(f"{directory} has no config.json")
    return UnmatchedBundle(container_id, directory, bundle.cgroup_named(found.spec.cgroups_path), written_at)
