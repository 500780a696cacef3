"""Everything that we hold about one cgroup while it exists. All of it can be rebuilt after a restart."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from reconciler.cgroup.filter import DeviceFilter
from reconciler.cgroup.goal import Goal
from reconciler.devices import Device
from reconciler.findings import Code, Finding
from reconciler.model import Allocation, Container, Entitlement, Risk, State, Status
from reconciler.nvidia.inventory import NvmlFacts
from reconciler.sources.describe import Description
from reconciler.sources.docker import DockerFacts
from reconciler.sources.tree import Site


@dataclass(eq=False, slots=True)
class Tracked:
    site: Site
    found_at: float

    # What the sources said. Each outlives an outage of its source.
    description: Description | None = None  # None until it runs
    docker: DockerFacts | None = None
    allocations: tuple[Allocation, ...] | None = None  # None until a sound checkpoint was consulted
    nvml: NvmlFacts | None = None
    held: frozenset[str] = frozenset()  # PCI addresses, for a configured cgroup
    asked: set[str] = field(default_factory=set)  # the slow sources that have had their turn
    tenants: set[str] = field(default_factory=set)  # other containers in or below its cgroup

    # What follows from that.
    container: Container | None = None
    entitlement: Entitlement = field(default_factory=Entitlement)
    awaits: str = ""  # a slow source that has not had its turn
    ignored: str = ""  # why it is left alone
    goal: Goal = field(default_factory=Goal)

    # What the kernel and systemd said.
    filter: DeviceFilter | None = None
    status: Status | None = None
    fingerprint: Hashable = None
    met: Goal | None = None  # the goal that left nothing to do for that fingerprint
    losses: int = 0  # seen while we were watching
    is_old_runc: bool | None = None  # it rewrites the device rules on update, and may read them back
    fighting: bool = False
    risk: Risk = field(default_factory=Risk)
    risk_is_stale: bool = True
    protected: tuple[Device, ...] = ()  # what its unit kept when last seen

    @property
    def is_described(self) -> bool:
        return self.description is not None and not self.description.problem

    @property
    def is_guarded(self) -> bool:
        """It has devices to keep."""
        return bool(self.goal.needed)

    @property
    def is_reported(self) -> bool:
        status = self.status
        return bool(
            status
            and (
                self.entitlement.source
                or status.excess
                or status.state == State.UNKNOWN
                or self.entitlement.doubt
            )
        )

    def own_findings(self) -> list[Finding]:
        found = [*self.entitlement.notes, *(self.status.findings if self.status else ())]
        if self.fighting:
            found.append(
                Code.REPAIR_FIGHT("another writer undoes each repair at once, so we are backing off")
            )
        if self.is_guarded and self.risk.obstacle:
            found.append(Code.NOT_PREVENTED(self.risk.obstacle))
        return found

    def findings(self) -> Iterator[Finding]:
        """As `own_findings`, each naming the container."""
        if self.container:
            for finding in self.own_findings():
                message = f"{self.container.label}: {finding.message}"
                yield finding._replace(message=message, container=self.container.id)

    def close(self) -> None:
        if self.filter:
            self.filter.close()
            self.filter = None
