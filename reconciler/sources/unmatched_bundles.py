"""The bundles of containers whose cgroup is not named after them.

`ctr run` takes any name for an id, and any cgroup. Only the bundle then says where the container runs.
"""

import os
from collections.abc import Callable, Mapping, Set
from functools import partial
from typing import Any, NamedTuple

from reconciler.base.errors import UnreadableError
from reconciler.base.threads import BlockingCalls
from reconciler.sources import bundle
from reconciler.sources.bundle import Bundles


class UnmatchedBundle(NamedTuple):
    id: str
    directory: str
    cgroup: str | None  # the one that its spec names
    written_at: int = 0  # the time of its config.json in nanoseconds, or 0 if its id is never reused


class PendingReads(NamedTuple):
    """Both are by directory. What is known stands if a read fails."""

    known: dict[str, UnmatchedBundle]
    reads: dict[str, Callable[[], UnmatchedBundle]]


class UnmatchedBundles:
    def __init__(self, bundles: Bundles) -> None:
        self._bundles = bundles
        self._calls = BlockingCalls[str, Any]()
        self.by_directory: Mapping[str, UnmatchedBundle] = {}

    async def read(self, found_ids: Set[str], seconds: float) -> dict[str, UnmatchedBundle]:
        """By directory. `found_ids` are those in the names of cgroups. The reading is done in threads."""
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
            if not (earlier and bundle.is_generated_id(container_id)):
                pending.reads[directory] = partial(_read, container_id, directory, earlier)
        return pending

    def by_cgroup(self) -> dict[str, UnmatchedBundle]:
        """The newest bundle that names each cgroup. A slice holds other workloads, so it is no container."""
        return {
            each.cgroup: each
            for each in sorted(self.by_directory.values(), key=lambda each: (each.written_at, each.id))
            if each.cgroup and not each.cgroup.endswith(".slice")
        }


def _read(container_id: str, directory: str, earlier: UnmatchedBundle | None) -> UnmatchedBundle:
    """Raises OSError or UnreadableError, also for a bundle that is still being written."""
    written_at = 0
    if not bundle.is_generated_id(container_id):
        written_at = os.stat(f"{directory}/config.json").st_mtime_ns
    if earlier and earlier.written_at == written_at:
        return earlier
    if not (found := bundle.read(directory)):
        raise UnreadableError(f"{directory} has no config.json")
    return UnmatchedBundle(container_id, directory, bundle.cgroup_named(found.spec.cgroups_path), written_at)
