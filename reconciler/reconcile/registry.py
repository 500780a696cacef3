"""Keeps the set of tracked containers up to date with the cgroup tree."""

import asyncio
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import closing, suppress
from functools import partial
from math import inf
from typing import NamedTuple

from reconciler.base.errors import GoneError, reason
from reconciler.base.threads import BlockingCalls
from reconciler.cgroup import hierarchy as hierarchies
from reconciler.cgroup.directory import Directory
from reconciler.cgroup.filter import DeviceFilter
from reconciler.cgroup.hierarchy import Hierarchy
from reconciler.core.findings import Code, Finding
from reconciler.core.model import Container
from reconciler.core.record import Run
from reconciler.reconcile.state import ContainerState
from reconciler.reconcile.tracked import Tracked
from reconciler.sources import process, tree
from reconciler.sources.describe import Describer, Description, name_of
from reconciler.sources.host import Host
from reconciler.sources.process import Process
from reconciler.sources.tree import Site
from reconciler.sources.unmatched_bundles import UnmatchedBundle, UnmatchedBundles

# An empty configured cgroup is still being set up until it is this many seconds old.
SETUP_TIME = 2.0
# A container that has not started after this many seconds is no longer polled. The sweep still finds it.
START_WAIT = 120.0


class DescribeResult(NamedTuple):
    """What reading a cgroup's processes, bundle and mounts found."""

    description: Description | None  # None for a container that is not running
    may_start: bool = True  # False if not worth polling: a tenant can create any number of such cgroups
    is_gone: bool = False


class Registry:
    def __init__(self, host: Host, track: Callable[[Site, float], Tracked] = Tracked) -> None:
        self.host = host
        self.on_enter: Callable[[Hierarchy, str], None] = lambda hierarchy, cgroup: None
        self.on_drop: Callable[[Tracked], None] = lambda tracked: None
        self._track = track
        self._describer = Describer(host.config.paths)
        self._description_reads = BlockingCalls[Tracked, DescribeResult]()
        self._by_cgroup: dict[str, Tracked] = {}
        self._listings: dict[Hierarchy, tree.Listings] = {}
        self._unmatched = UnmatchedBundles(self._describer.bundles, host.config.paths.proc, host.hierarchies)
        self._unmatched_lock = asyncio.Lock()
        self._unmatched_by_cgroup: tree.BundlesByCgroup = {}
        self._unchecked: set[Tracked] = set()  # nested cgroups that may turn out to be containers
        self._lookalikes: set[Tracked] = set()  # nested cgroups that turned out not to be containers
        self._may_share = False  # a new site may already hold other containers
        self._first_scan_end = inf

    @property
    def bundle_patterns(self) -> list[str]:
        return self._describer.bundles.patterns

    def __iter__(self) -> Iterator[Tracked]:
        """Safe to use across awaits: it skips containers that were dropped meanwhile."""
        return (tracked for tracked in list(self._by_cgroup.values()) if tracked in self)

    def __contains__(self, tracked: Tracked) -> bool:
        return self._by_cgroup.get(tracked.site.cgroup) is tracked

    def states(self) -> tuple[ContainerState, ...]:
        return tuple([tracked.state for tracked in list(self._by_cgroup.values())])

    def at(self, cgroup: str) -> Tracked | None:
        return self._by_cgroup.get(cgroup)

    def with_id(self, container_id: str) -> list[Tracked]:
        return [tracked for tracked in self._by_cgroup.values() if tracked.site.id == container_id]

    def walk(self) -> Iterator[Tracked | None]:
        """Walks the whole tree, and yields each container.

        It yields None for every other cgroup, so that the caller can let other work run at each step.
        """
        seen, rules = set(), self.host.config.cgroups
        for hierarchy in self.host.hierarchies:
            listings = self._listings.setdefault(hierarchy, {})
            for site in tree.visit(
                hierarchy, "/", rules, self.on_enter, listings=listings, bundles=self._unmatched_by_cgroup
            ):
                if site and site.cgroup not in seen:
                    seen.add(site.cgroup)
                    yield self._see(site)
                else:
                    yield None
        for cgroup in self._by_cgroup.keys() - seen:
            if (tracked := self._by_cgroup.get(cgroup)) and self._site_now(tracked.site) != tracked.site:
                self.drop(tracked)
            yield self._by_cgroup.get(cgroup)  # a bundle led us to it
        self._find_tenants()
        self._first_scan_end = min(self._first_scan_end, time.monotonic())

    def rescan(self, hierarchy: Hierarchy, cgroup: str) -> list[Tracked]:
        """Handles the creation or removal of a cgroup. Returns the containers at and below it."""
        found = self._rescan(hierarchy, cgroup)
        self._find_tenants()
        return found

    def _rescan(self, hierarchy: Hierarchy, cgroup: str) -> list[Tracked]:
        if (tracked := self._by_cgroup.get(cgroup)) and self._site_now(tracked.site) != tracked.site:
            self.drop(tracked)
        try:
            is_users = any(os.stat(hierarchy.directory(above)).st_uid for above in _ancestors(cgroup))
        except OSError:
            return []
        if is_users and cgroup not in self._unmatched_by_cgroup:
            if tracked and not (tracked.site.user or tracked.site.rule):
                self.drop(tracked)  # its bundle has ended, and no event will show the cgroup's removal
            return []
        nested = is_users or any(outer.site.tenant_names_children for outer in self._above(cgroup))
        rules = self.host.config.cgroups
        sites = tree.walk(
            hierarchy, cgroup, rules, self.on_enter, nested=nested, bundles=self._unmatched_by_cgroup
        )
        return [self._see(now) for site in sites if (now := self._site_now(site))]

    def _site_now(self, site: Site) -> Site | None:
        inode = hierarchies.identity(self.host.hierarchies, site.cgroup)
        return None if inode is None else self._site_with(site, inode)

    def _site_with(self, site: Site, inode: int) -> Site | None:
        rules = self.host.config.cgroups
        return tree.site_at(site.cgroup, inode, rules, nested=site.nested, bundles=self._unmatched_by_cgroup)

    def _see(self, site: Site) -> Tracked:
        tracked = self._by_cgroup.get(site.cgroup)
        if tracked and tracked.site != site:
            self.drop(tracked)
            tracked = None
        if not tracked:
            tracked = self._by_cgroup[site.cgroup] = self._track(site, time.monotonic())
            if site.nested:
                self._unchecked.add(tracked)
            self._may_share |= bool(site.rule or site.bundle)
        return tracked

    def _find_tenants(self) -> None:
        """A new entry in the config, or a bundle, can name a cgroup that already holds containers."""
        if self._may_share:
            self._may_share = False
            for tracked in self:
                self._note_as_tenant(tracked)
            self._update_shared_cgroups(self._unmatched.unended, _add_tenants)

    def _note_as_tenant(self, tracked: Tracked) -> None:
        if (description := tracked.state.description) and description.has_bundle:
            for outer in self._above(tracked.site.cgroup):
                _add_tenants(outer, {tracked.site.cgroup})

    def _above(self, cgroup: str) -> Iterator[Tracked]:
        return filter(None, map(self._by_cgroup.get, _ancestors(cgroup)))

    def has_unchecked_cgroups(self, tracked: Tracked) -> bool:
        """Whether a cgroup below it may be another container, which must not get its devices."""
        return any(each.site.cgroup.startswith(f"{tracked.site.cgroup}/") for each in list(self._unchecked))

    def has_same_rule(self, tracked: Tracked) -> bool:
        """False between a reload that edits its [[cgroups]] entry and the sweep that follows."""
        return self._site_with(tracked.site, tracked.site.inode) == tracked.site

    def has_children(self, tracked: Tracked) -> bool:
        """The child that its runtime runs the processes in does not count."""
        directory = self.host.hierarchies[0].directory(tracked.site.cgroup)
        description = tracked.state.description
        for leaf in (f"{directory}/{description.subgroup}" if description else directory, directory):
            with suppress(OSError):
                return os.stat(leaf).st_nlink > 2
        return False

    async def read_unmatched_bundles(self) -> list[Tracked]:
        """Reads the bundles whose id is in no cgroup's name, and returns the containers found that way.

        Such a container may run in another container's cgroup, which then counts as shared.
        """
        async with self._unmatched_lock:
            return self._store_unmatched(
                await self._unmatched.read(self._found_ids(), self.host.config.source_timeout)
            )

    def _found_ids(self) -> set[str]:
        """The ids whose bundles need not lead us anywhere. A tenant's lookalike must not hide a container."""

        def is_found(tracked: Tracked) -> bool:
            if not tracked.site.nested:
                return not tracked.site.bundle
            may_be_real = tracked in self._unchecked or tracked.state.description
            return bool(may_be_real) and tracked.site.cgroup not in self._unmatched_by_cgroup

        return {tracked.site.id for tracked in self._by_cgroup.values() if is_found(tracked)}

    def _store_unmatched(self, bundles: Mapping[str, UnmatchedBundle]) -> list[Tracked]:
        if bundles == self._unmatched.by_directory:
            return []
        earlier, earlier_by_cgroup = self._unmatched.unended, self._unmatched_by_cgroup
        self._unmatched.by_directory = bundles
        self._unmatched_by_cgroup = self._unmatched.by_cgroup()
        changed = {
            cgroup
            for cgroup, _ in earlier_by_cgroup.items() ^ self._unmatched_by_cgroup.items()
            if cgroup != "/"
        }
        self._update_shared_cgroups(earlier, _remove_tenants)
        found = [
            tracked
            for cgroup in sorted(changed)
            for hierarchy in self.host.hierarchies
            for tracked in self._rescan(hierarchy, cgroup)
        ]
        self._may_share = True
        self._find_tenants()
        return list(dict.fromkeys(found))

    def _update_shared_cgroups(
        self, bundles: Iterable[UnmatchedBundle], change: Callable[[Tracked, Set[str]], None]
    ) -> None:
        """Calls `change` for each container whose cgroup also holds the container of one of these bundles."""
        for each in bundles:
            for tracked in self._above(f"{each.cgroup}/") if each.cgroup else ():
                site = tracked.site
                if site.bundle != each.directory and (site.bundle or site.id != each.id):
                    change(tracked, {each.directory})

    def drop(self, tracked: Tracked) -> None:
        if tracked in self:
            del self._by_cgroup[tracked.site.cgroup]
            self._unchecked.discard(tracked)
            self._lookalikes.discard(tracked)
            for outer in self._above(tracked.site.cgroup):
                _remove_tenants(outer, {tracked.site.cgroup})
            self.on_drop(tracked)
        tracked.close()

    async def read_descriptions(
        self, containers: Iterable[Tracked]
    ) -> dict[Tracked, DescribeResult | Exception]:
        """Reads each container in a thread, because its bundle is on a disk that may hang."""
        calls = {tracked: partial(self.read_description, tracked) for tracked in containers}
        return await self._description_reads.run(calls, self.host.config.source_timeout)

    def read_description(self, tracked: Tracked) -> DescribeResult:
        site = tracked.site
        # A cgroup that existed before our first scan is assumed to be fully set up.
        settled = (
            tracked.found_at <= self._first_scan_end or time.monotonic() - tracked.found_at >= SETUP_TIME
        )
        try:
            with closing(self._open(site)) as directory:
                description = self._describer.describe(
                    site, directory, settled=settled, hierarchies=self.host.hierarchies
                )
        except GoneError:
            return DescribeResult(None, is_gone=True)
        if description and (late := tracked.state.result.late_nodes):
            description = self._describer.with_late_nodes(description, self.host.inventory.numbered(late))
        return DescribeResult(description, may_start=not (self._describer.is_lookalike(site) or site.user))

    def store_description(self, tracked: Tracked, described: DescribeResult | Exception) -> None:
        if isinstance(described, Exception):
            problem = Code.UNDESCRIBED(f"cannot inspect the container: {reason(described)}")
            described = DescribeResult(_unknown(tracked.site, problem))
        if described.is_gone or tracked not in self:
            self.drop(tracked)
            return
        self._unchecked.discard(tracked)
        (self._lookalikes.discard if described.may_start else self._lookalikes.add)(tracked)
        tracked.state = tracked.state._replace(description=described.description)
        self._note_as_tenant(tracked)

    def describe_as_unknown(self, tracked: Tracked, problem: Finding) -> None:
        """Gives the container a minimal description if it has none, so that it appears in the report."""
        if not tracked.state.description:
            self.store_description(tracked, DescribeResult(_unknown(tracked.site, problem)))

    def may_yet_start(self, tracked: Tracked) -> bool:
        """Whether it is worth polling."""
        return time.monotonic() - tracked.found_at <= START_WAIT and tracked not in self._lookalikes

    def _open(self, site: Site) -> Directory:
        for hierarchy in self.host.hierarchies:
            with suppress(GoneError):
                directory = Directory.open(site.cgroup, hierarchy.directory(site.cgroup))
                if os.fstat(directory.fd).st_ino == site.inode:
                    return directory
                directory.close()
        raise GoneError

    def open_filter(self, tracked: Tracked) -> DeviceFilter:
        """Raises GoneError or OSError."""
        description = tracked.state.description
        assert description
        site, init = tracked.site, description.init

        def cgroup_in(hierarchy: Hierarchy) -> str | None:
            with closing(self._open(site)) as directory:
                pids = [init.pid] if init else directory.pids()
            return process.cgroup_of(self.host.config.paths.proc, pids[0], hierarchy) if pids else None

        subgroup, devs = description.subgroup, self.host.config.paths.dev_directories
        tracked.memory.current_run = partial(self._current_run, site, init)
        if site.user:
            return DeviceFilter(
                self.host.hierarchies, site.cgroup, site.inode, "", cgroup_in, devs, read_only=True
            )
        return DeviceFilter(
            self.host.hierarchies,
            site.cgroup,
            site.inode,
            subgroup,
            cgroup_in,
            devs,
            tracked.memory,
            lxc_name=description.lxc_name,
        )

    def _current_run(self, site: Site, init: Process | None, stored: Run | None) -> Run | None:
        """Identifies this run of the container by its first process.

        The stored run stays valid while its process is in the cgroup, even if we would now pick another
        process as the first.
        """
        if not init or stored == (init.pid, init.started):
            return stored
        first = process.read(self.host.config.paths.proc, stored.pid) if stored else None
        if stored and first and first.started == stored.started:
            with closing(self._open(site)) as directory:
                if stored.pid in directory.pids():
                    return stored
        return Run(init.pid, init.started)


def _ancestors(cgroup: str) -> Iterator[str]:
    """All but the root."""
    while cgroup := cgroup.rpartition("/")[0]:
        yield cgroup


def _unknown(site: Site, problem: Finding) -> Description:
    return Description(Container(site.key, site.cgroup, "unknown", name_of(site)), problem=problem)


def _add_tenants(tracked: Tracked, tenants: Set[str]) -> None:
    tracked.state = tracked.state._replace(tenants=tracked.state.tenants | tenants)


def _remove_tenants(tracked: Tracked, tenants: Set[str]) -> None:
    tracked.state = tracked.state._replace(tenants=tracked.state.tenants - tenants)
