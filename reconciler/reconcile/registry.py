"""Keeps the set of containers in step with the cgroup tree."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial

from reconciler.base.errors import GoneError, UnreadableError, reason
from reconciler.cgroup import hierarchy as hierarchies
from reconciler.cgroup.directory import Directory
from reconciler.cgroup.filter import DeviceFilter
from reconciler.cgroup.hierarchy import Hierarchy
from reconciler.core.findings import Code
from reconciler.core.model import Container
from reconciler.core.record import Run
from reconciler.reconcile.tracked import Tracked
from reconciler.sources import bundle, process, tree
from reconciler.sources.describe import Describer, Description
from reconciler.sources.host import Host
from reconciler.sources.process import Process
from reconciler.sources.tree import Site

# An empty configured cgroup is still being set up until it is this many seconds old.
SETUP_TIME = 2.0
# After this many seconds a container that has not started is left to the sweep.
START_WAIT = 120.0


class Registry:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._describer = Describer(host.config.paths)
        self._by_cgroup: dict[str, Tracked] = {}
        self._strays: dict[str, str | None] = {}  # bundles with no cgroup of their own, and where they point
        self._has_scanned = False
        self.on_enter: Callable[[Hierarchy, str], None] = lambda hierarchy, cgroup: None
        self.on_drop: Callable[[Tracked], None] = lambda tracked: None

    def __iter__(self) -> Iterator[Tracked]:
        """Safe across awaits: it skips what was dropped meanwhile."""
        return (tracked for tracked in list(self._by_cgroup.values()) if tracked in self)

    def __contains__(self, tracked: Tracked) -> bool:
        return self._by_cgroup.get(tracked.site.cgroup) is tracked

    def with_id(self, container_id: str) -> list[Tracked]:
        return [tracked for tracked in self._by_cgroup.values() if tracked.site.id == container_id]

    def scan(self) -> Iterator[Tracked]:
        """Walks the whole tree, a container at a time, so that the caller can give way to repairs."""
        seen = set()
        self._describer.bundles.refresh()
        for hierarchy in self._host.hierarchies:
            for site in tree.walk(hierarchy, "/", self._host.config.cgroups, self.on_enter):
                if site.cgroup not in seen:
                    seen.add(site.cgroup)
                    yield self._see(site)
        for tracked in self:
            if tracked.site.cgroup not in seen and self._site_now(tracked.site) != tracked.site:
                self.drop(tracked)
        self._has_scanned = True
        self._find_strays()

    def rescan(self, hierarchy: Hierarchy, cgroup: str) -> list[Tracked]:
        """After a cgroup was made or removed. Returns the containers at and below it."""
        if (tracked := self._by_cgroup.get(cgroup)) and self._site_now(tracked.site) != tracked.site:
            self.drop(tracked)
        try:
            if os.stat(hierarchy.directory(os.path.dirname(cgroup))).st_uid != 0:
                return []
        except OSError:
            return []
        nested = any(self._above(cgroup))
        sites = tree.walk(hierarchy, cgroup, self._host.config.cgroups, self.on_enter, nested=nested)
        return [self._see(now) for site in sites if (now := self._site_now(site))]

    def _site_now(self, site: Site) -> Site | None:
        inode = hierarchies.identity(self._host.hierarchies, site.cgroup)
        if inode is None:
            return None
        return tree.site_at(site.cgroup, inode, self._host.config.cgroups, nested=site.nested)

    def _see(self, site: Site) -> Tracked:
        tracked = self._by_cgroup.get(site.cgroup)
        if tracked and tracked.site != site:
            self.drop(tracked)
            tracked = None
        if not tracked:
            found_at = time.monotonic() - (0 if self._has_scanned else SETUP_TIME)
            tracked = self._by_cgroup[site.cgroup] = Tracked(site, found_at)
            if site.rule and self._has_scanned:
                # A new or edited entry in the config can match a cgroup that already holds containers.
                below = (t for cgroup, t in self._by_cgroup.items() if cgroup.startswith(f"{site.cgroup}/"))
                tracked.tenants |= {
                    t.site.cgroup for t in below if t.description and t.description.has_bundle
                }
        return tracked

    def _above(self, cgroup: str) -> Iterator[Tracked]:
        while cgroup := cgroup.rpartition("/")[0]:
            if tracked := self._by_cgroup.get(cgroup):
                yield tracked

    def _find_strays(self) -> None:
        """A container can be told to run in another's cgroup, which then has two tenants."""
        known = {tracked.site.id for tracked in self._by_cgroup.values()}
        before, self._strays = self._strays, {}
        for container_id, directory in self._describer.bundles.listing().items():
            if container_id in known:
                continue
            if container_id in before:
                self._strays[container_id] = before[container_id]
                continue
            with suppress(UnreadableError):
                if found := bundle.read(directory):
                    self._strays[container_id] = bundle.cgroup_named(found.spec.cgroups_path)
        for strays, change in ((before, set.discard), (self._strays, set.add)):
            for container_id, cgroup in strays.items():
                for tracked in self._above(f"{cgroup}/") if cgroup else ():
                    change(tracked.tenants, container_id)

    def drop(self, tracked: Tracked) -> None:
        if tracked in self:
            del self._by_cgroup[tracked.site.cgroup]
            for outer in self._above(tracked.site.cgroup):
                outer.tenants.discard(tracked.site.cgroup)
            self.on_drop(tracked)
        tracked.close()

    def describe(self, tracked: Tracked) -> None:
        """Sets `description` if the container runs. Raises GoneError."""
        site = tracked.site
        try:
            with closing(self._open(site)) as directory:
                settled = time.monotonic() - tracked.found_at >= SETUP_TIME
                tracked.description = self._describer.describe(site, directory, settled=settled)
        except GoneError:
            raise
        except Exception as error:  # whatever one container does to us, the others still need repairs
            problem = Code.UNDESCRIBED(f"cannot describe it: {reason(error)}")
            tracked.description = Description(
                Container(site.key, site.cgroup, "unknown", site.key[:12]), problem=problem
            )
        if tracked.description and tracked.description.has_bundle:
            for outer in self._above(site.cgroup):
                outer.tenants.add(site.cgroup)

    def may_yet_start(self, tracked: Tracked) -> bool:
        """Whether it is worth polling. A tenant can make any number of cgroups that never will."""
        site = tracked.site
        if time.monotonic() - tracked.found_at > START_WAIT:
            return False
        return not site.nested or bool(site.rule) or self._describer.bundles.has(site.id)

    def _open(self, site: Site) -> Directory:
        for hierarchy in self._host.hierarchies:
            with suppress(GoneError):
                directory = Directory.open(site.cgroup, hierarchy.directory(site.cgroup))
                if os.fstat(directory.fd).st_ino == site.inode:
                    return directory
                directory.close()
        raise GoneError

    def open_filter(self, tracked: Tracked) -> DeviceFilter:
        """Raises GoneError or OSError."""
        assert tracked.description
        site, init = tracked.site, tracked.description.init

        def elsewhere(hierarchy: Hierarchy) -> str | None:
            with closing(self._open(site)) as directory:
                pids = [init.pid] if init else directory.pids()
            return process.cgroup_of(self._host.config.paths.proc, pids[0], hierarchy) if pids else None

        subgroup, devs = tracked.description.subgroup, self._host.config.paths.dev_directories
        tracked.memory.current_run = partial(self._current_run, site, init)
        return DeviceFilter(
            self._host.hierarchies, site.cgroup, site.inode, subgroup, elsewhere, devs, tracked.memory
        )

    def _current_run(self, site: Site, init: Process | None, stored: Run | None) -> Run | None:
        """A run lasts as long as the process that names it, even if we would now pick another."""
        if not init or stored == (init.pid, init.started):
            return stored
        first = process.read(self._host.config.paths.proc, stored.pid) if stored else None
        if stored and first and first.started == stored.started:
            with closing(self._open(site)) as directory:
                if stored.pid in directory.pids():
                    return stored
        return Run(init.pid, init.started)
