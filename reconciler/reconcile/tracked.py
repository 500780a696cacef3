"""One cgroup that we follow while it exists: the key of the work queue, and the holder of its state."""

from reconciler.cgroup.filter import DeviceFilter
from reconciler.cgroup.hierarchy import Hierarchy
from reconciler.cgroup.ledger import Memory
from reconciler.reconcile.state import ContainerState
from reconciler.sources.tree import Site


class Tracked:
    __slots__ = ("filter", "found_at", "memory", "places", "site", "state")

    def __init__(self, site: Site, found_at: float) -> None:
        self.site = site
        self.found_at = found_at
        self.state = ContainerState(site)
        # The engine opens these. Only one thread uses them at a time.
        self.filter: DeviceFilter | None = None
        self.places: tuple[tuple[Hierarchy, str], ...] = ()  # its own cgroups, if they need to be watched
        self.memory = Memory()

    def close(self) -> None:
        self.places = ()
        if self.filter:
            self.filter.close()
            self.filter = None
