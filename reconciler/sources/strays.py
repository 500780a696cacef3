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


class Stray(NamedTuple):
    id: str
    directory: str
    cgroup: str | None  # the one that its spec names
    written_at: int = 0  # the time of its config.json in nanoseconds, or 0 if its id is never reused


class Work(NamedTuple):
    """Both are by directory. What is known stands if a read fails."""

    known: dict[str, Stray]
    reads: dict[str, Callable[[], Stray]]


class StrayBundles:
    def __init__(self, bundles: Bundles) -> None:
        self._bundles = bundles
        self._calls = BlockingCalls[str, Any]()
        self.by_directory: Mapping[str, Stray] = {}

    async def read(self, found_ids: Set[str], seconds: float) -> dict[str, Stray]:
        """By directory. `found_ids` are those in the names of cgroups. The reading is done in threads."""
        work = await self._calls.run_one("listing", partial(self.list_work, found_ids), seconds)
        if isinstance(work, Exception):
            return dict(self.by_directory)
        strays: dict[str, Stray] = work.known
        results = await self._calls.run(work.reads, seconds)
        return strays | {directory: read for directory, read in results.items() if isinstance(read, Stray)}

    def list_work(self, found_ids: Set[str]) -> Work:
        self._bundles.refresh()
        work = Work({}, {})
        for directory, container_id in self._bundles.directories().items():
            if container_id in found_ids:
                continue
            if earlier := self.by_directory.get(directory):
                work.known[directory] = earlier
            if not (earlier and bundle.is_generated_id(container_id)):
                work.reads[directory] = partial(_read, container_id, directory, earlier)
        return work

    def by_cgroup(self) -> dict[str, Stray]:
        """The newest bundle that names each cgroup. A slice holds other workloads, so it is no container."""
        return {
            stray.cgroup: stray
            for stray in sorted(self.by_directory.values(), key=lambda each: (each.written_at, each.id))
            if stray.cgroup and not stray.cgroup.endswith(".slice")
        }


def _read(container_id: str, directory: str, earlier: Stray | None) -> Stray:
    """Raises OSError or UnreadableError, also for a bundle that is still being written."""
    written_at = 0
    if not bundle.is_generated_id(container_id):
        written_at = os.stat(f"{directory}/config.json").st_mtime_ns
    if earlier and earlier.written_at == written_at:
        return earlier
    if not (found := bundle.read(directory)):
        raise UnreadableError(f"{directory} has no config.json")
    return Stray(container_id, directory, bundle.cgroup_named(found.spec.cgroups_path), written_at)
