"""Keeps the set of tracked containers up to date with the cgroup tree.

- A cgroup is tracked under its path and inode. One that is made anew, or that another config entry or bundle
  comes to name, is another container.
- A nested cgroup may be a container or a tenant's lookalike. Until we know, nothing above it is written.
- A cgroup that holds another container has sharers, and is never written.
"""

import asyncio
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from math import inf

from reconciler.cgroup.directory import Hierarchy, inode_of
from reconciler.core.container import Container
from reconciler.reconcile.state import ContainerState, TrackedContainer
from reconciler.sources import tree
from reconciler.sources.bundle import Bundles
from reconciler.sources.host import Host
from reconciler.sources.tree import ContainerCgroup
from reconciler.sources.unmatched_bundles import UnmatchedBundle, UnmatchedBundles

# A container that has not started after this many seconds is no longer polled. The sweep still finds it.
START_WAIT = 120.0


class Registry:
    def __init__(
        self,
        host: Host,
        bundles: Bundles,
        on_enter: Callable[[Hierarchy, str], None],
        on_drop: Callable[[TrackedContainer], None],
    ) -> None:
        """`on_enter` is called before a cgroup is listed, so that a watch placed there misses no child."""
        self._host = host
        self._on_enter = on_enter
        self._on_drop = on_drop
        self._by_cgroup: dict[str, TrackedContainer] = {}
        self._listings: dict[Hierarchy, tree.Listings] = {}
        self._unmatched = UnmatchedBundles(bundles, host.config.paths.proc, host.hierarchies)
        self._unmatched_lock = asyncio.Lock()
        self._unmatched_by_cgroup: tree.BundlesByCgroup = {}
        self._unchecked: set[TrackedContainer] = set()  # nested cgroups that may turn out to be containers
        self._lookalikes: set[TrackedContainer] = set()  # nested cgroups that turned out not to be containers
        self._may_share = False  # a new cgroup may already hold other containers
        self.first_scan_end = inf

    def __iter__(self) -> Iterator[TrackedContainer]:
        """Safe to use across awaits: it skips containers that were dropped meanwhile."""
        return (tracked for tracked in list(self._by_cgroup.values()) if tracked in self)

    def __contains__(self, tracked: TrackedContainer) -> bool:
        return self._by_cgroup.get(tracked.cgroup.path) is tracked

    def states(self) -> tuple[ContainerState, ...]:
        return tuple([tracked.state for tracked in list(self._by_cgroup.values())])

    def at(self, path: str) -> TrackedContainer | None:
        return self._by_cgroup.get(path)

    def with_id(self, container_id: str) -> list[TrackedContainer]:
        return [tracked for tracked in self._by_cgroup.values() if tracked.cgroup.id == container_id]

    def walk(self) -> Iterator[TrackedContainer | None]:
        """Walks the whole tree, and yields each container.

        It yields None for every other cgroup, so that the caller can let other work run at each step.
        """
        seen, rules = set(), self._host.config.cgroups
        for hierarchy in self._host.hierarchies:
            listings = self._listings.setdefault(hierarchy, {})
            for cgroup in tree.walk(
                hierarchy,
                "/",
                rules,
                self._on_enter,
                listings=listings,
                nested=False,
                bundles=self._unmatched_by_cgroup,
            ):
                if cgroup and cgroup.path not in seen:
                    seen.add(cgroup.path)
                    yield self._see(cgroup)
                else:
                    yield None
        for path in self._by_cgroup.keys() - seen:
            if (tracked := self._by_cgroup.get(path)) and self._as_it_is_now(
                tracked.cgroup
            ) != tracked.cgroup:
                self.drop(tracked)
            yield self._by_cgroup.get(path)  # a bundle led us to it
        self._find_sharers()
        self.first_scan_end = min(self.first_scan_end, time.monotonic())

    def rescan(self, hierarchy: Hierarchy, path: str) -> list[TrackedContainer]:
        """Handles the creation or removal of a cgroup. Returns the containers at and below it."""
        found = self._rescan(hierarchy, path)
        self._find_sharers()
        return found

    def _rescan(self, hierarchy: Hierarchy, path: str) -> list[TrackedContainer]:
        if (tracked := self._by_cgroup.get(path)) and self._as_it_is_now(tracked.cgroup) != tracked.cgroup:
            self.drop(tracked)
        try:
            is_users = any(os.stat(hierarchy.directory(above)).st_uid for above in _ancestors(path))
        except OSError:
            return []
        if is_users and path not in self._unmatched_by_cgroup:
            if tracked and not (tracked.cgroup.user or tracked.cgroup.rule):
                self.drop(tracked)  # its bundle has ended, and no event will show the cgroup's removal
            return []
        nested = is_users or any(outer.cgroup.tenant_names_children for outer in self._above(path))
        rules = self._host.config.cgroups
        found = tree.walk(
            hierarchy,
            path,
            rules,
            self._on_enter,
            listings={},
            nested=nested,
            bundles=self._unmatched_by_cgroup,
        )
        return [self._see(now) for cgroup in found if cgroup and (now := self._as_it_is_now(cgroup))]

    def _as_it_is_now(self, cgroup: ContainerCgroup) -> ContainerCgroup | None:
        inode = inode_of(self._host.hierarchies, cgroup.path)
        return None if inode is None else self._with_inode(cgroup, inode)

    def _with_inode(self, cgroup: ContainerCgroup, inode: int) -> ContainerCgroup | None:
        rules = self._host.config.cgroups
        return tree.cgroup_at(
            cgroup.path, inode, rules, nested=cgroup.nested, bundles=self._unmatched_by_cgroup
        )

    def _see(self, cgroup: ContainerCgroup) -> TrackedContainer:
        tracked = self._by_cgroup.get(cgroup.path)
        if tracked and tracked.cgroup != cgroup:
            self.drop(tracked)
            tracked = None
        if not tracked:
            tracked = self._by_cgroup[cgroup.path] = TrackedContainer(cgroup, time.monotonic())
            if cgroup.nested:
                self._unchecked.add(tracked)
            self._may_share |= bool(cgroup.rule or cgroup.bundle)
        return tracked

    def _find_sharers(self) -> None:
        """A new entry in the config, or a bundle, can name a cgroup that already holds containers."""
        if self._may_share:
            self._may_share = False
            for tracked in self:
                self._note_as_sharer(tracked)
            self._update_shared_cgroups(self._unmatched.unended, _add_sharers)

    def _note_as_sharer(self, tracked: TrackedContainer) -> None:
        if (description := tracked.state.description) and description.has_bundle:
            for outer in self._above(tracked.cgroup.path):
                _add_sharers(outer, {tracked.cgroup.path})

    def _above(self, path: str) -> Iterator[TrackedContainer]:
        return filter(None, map(self._by_cgroup.get, _ancestors(path)))

    def has_unchecked_cgroups(self, tracked: TrackedContainer) -> bool:
        """Whether a cgroup below it may be another container, which must not get its devices."""
        return any(each.cgroup.path.startswith(f"{tracked.cgroup.path}/") for each in list(self._unchecked))

    def has_same_rule(self, tracked: TrackedContainer) -> bool:
        """False between a reload that edits its [[cgroups]] entry and the sweep that follows."""
        return self._with_inode(tracked.cgroup, tracked.cgroup.inode) == tracked.cgroup

    async def read_unmatched_bundles(self) -> list[TrackedContainer]:
        """Reads the bundles whose id is in no cgroup's name, and returns the containers found that way.

        Such a container may run in another container's cgroup, which then counts as shared.
        """
        async with self._unmatched_lock:
            return self._store_unmatched(
                await self._unmatched.read(self._found_ids(), self._host.config.source_timeout)
            )

    def _found_ids(self) -> set[str]:
        """The ids whose bundles need not lead us anywhere. A tenant's lookalike must not hide a container."""

        def is_found(tracked: TrackedContainer) -> bool:
            if not tracked.cgroup.nested:
                return not tracked.cgroup.bundle
            may_be_real = tracked in self._unchecked or tracked.state.description
            return bool(may_be_real) and tracked.cgroup.path not in self._unmatched_by_cgroup

        return {tracked.cgroup.id for tracked in self._by_cgroup.values() if is_found(tracked)}

    def _store_unmatched(self, bundles: Mapping[str, UnmatchedBundle]) -> list[TrackedContainer]:
        if bundles == self._unmatched.by_directory:
            return []
        earlier, earlier_by_cgroup = self._unmatched.unended, self._unmatched_by_cgroup
        self._unmatched.by_directory = bundles
        self._unmatched_by_cgroup = self._unmatched.by_cgroup()
        changed = {
            path for path, _ in earlier_by_cgroup.items() ^ self._unmatched_by_cgroup.items() if path != "/"
        }
        self._update_shared_cgroups(earlier, _remove_sharers)
        found = [
            tracked
            for path in sorted(changed)
            for hierarchy in self._host.hierarchies
            for tracked in self._rescan(hierarchy, path)
        ]
        self._may_share = True
        self._find_sharers()
        return list(dict.fromkeys(found))

    def _update_shared_cgroups(
        self, bundles: Iterable[UnmatchedBundle], change: Callable[[TrackedContainer, Set[str]], None]
    ) -> None:
        """Calls `change` for each container whose cgroup also holds the container of one of these bundles."""
        for each in bundles:
            for tracked in self._above(f"{each.cgroup}/") if each.cgroup else ():
                cgroup = tracked.cgroup
                if cgroup.bundle != each.directory and (cgroup.bundle or cgroup.id != each.id):
                    change(tracked, {each.directory})

    def drop(self, tracked: TrackedContainer) -> None:
        if tracked in self:
            del self._by_cgroup[tracked.cgroup.path]
            self._unchecked.discard(tracked)
            self._lookalikes.discard(tracked)
            for outer in self._above(tracked.cgroup.path):
                _remove_sharers(outer, {tracked.cgroup.path})
            self._on_drop(tracked)
        tracked.close()

    def note_description(
        self, tracked: TrackedContainer, description: Container | None, *, may_start: bool
    ) -> None:
        self._unchecked.discard(tracked)
        (self._lookalikes.discard if may_start else self._lookalikes.add)(tracked)
        tracked.state = tracked.state._replace(description=description)
        self._note_as_sharer(tracked)

    def may_yet_start(self, tracked: TrackedContainer) -> bool:
        """Whether it is worth polling."""
        return time.monotonic() - tracked.found_at <= START_WAIT and tracked not in self._lookalikes


def _ancestors(path: str) -> Iterator[str]:
    """All but the root."""
    while path := path.rpartition("/")[0]:
        yield path


def _add_sharers(tracked: TrackedContainer, sharers: Set[str]) -> None:
    tracked.state = tracked.state._replace(sharers=tracked.state.sharers | sharers)


def _remove_sharers(tracked: TrackedContainer, sharers: Set[str]) -> None:
    tracked.state = tracked.state._replace(sharers=tracked.state.sharers - sharers)
