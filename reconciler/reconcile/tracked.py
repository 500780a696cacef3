"""Everything that we hold about one cgroup while it exists. All of it can be rebuilt after a restart."""

from collections.abc import Hashable, Iterator
from dataclasses import KW_ONLY, dataclass, field

from reconciler.cgroup.filter import DeviceFilter
from reconciler.cgroup.hierarchy import Hierarchy
from reconciler.cgroup.ledger import Memory
from reconciler.core.devices import Device
from reconciler.core.drift import names
from reconciler.core.evidence import RuleSet
from reconciler.core.findings import Code, Finding
from reconciler.core.goal import Goal
from reconciler.core.inventory import NvmlFacts
from reconciler.core.model import Allocation, Container, Entitlement, Risk, State, Status
from reconciler.core.record import Observation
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
    _: KW_ONLY
    places: tuple[tuple[Hierarchy, str], ...] = ()  # its own cgroups, once they are worth watching
    has_copies: bool = False
    seen_excess: frozenset[Device] = frozenset()
    listed_excess: tuple[Device, ...] = ()  # GPUs that its unit lists, and that it is not expected to have
    stale_entries: str = ""  # why entries of ours stay in its unit although their reason has ended

    # What it was given, and the record of that on its cgroup.
    rules: tuple[RuleSet, ...] | None = None  # what others had allowed; None until its filter was read
    trust_mounts: bool = False
    observation: Observation | None = None
    stored: Observation | None = None  # the record's, when we last read or wrote it
    memory: Memory = field(default_factory=Memory)

    @property
    def is_described(self) -> bool:
        return self.description is not None and not self.description.problem

    @property
    def is_guarded(self) -> bool:
        """It has devices to keep."""
        return bool(self.goal.needed)

    @property
    def is_unserved(self) -> bool:
        """It asked for GPUs, and shows no trace of any."""
        return any(note.code == Code.HOOK_NEVER_RAN.code for note in self.entitlement.notes)

    @property
    def is_watched(self) -> bool:
        """A change to its filter may call for a write: to repair it, or to clear away what we left there."""
        record = self.memory.record
        has_grants = bool(self.has_copies or record.filter or record.unit)
        may_need = self.is_guarded or bool(self.site.rule or self.entitlement.partial_doubts)
        return has_grants or (may_need and not self.ignored)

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

    @property
    def excess(self) -> list[Device]:
        """The GPUs beyond the expected ones that it can open, or that its unit lists."""
        return sorted({*(self.status.excess if self.status else ()), *self.listed_excess})

    def own_findings(self) -> list[Finding]:
        found = [*self.entitlement.notes, *(self.status.findings if self.status else ())]
        if self.fighting:
            found.append(
                Code.REPAIR_FIGHT("another writer undoes each repair at once, so we are backing off")
            )
        if self.is_guarded and self.risk.obstacle:
            found.append(Code.NOT_PREVENTED(self.risk.obstacle))
        if closed := [gpu for gpu in self.listed_excess if self.status and gpu not in self.status.excess]:
            message = f"its unit lists {names(closed)}, which is not among its expected devices"
            found.append(Code.EXCESS_ACCESS(message))
        if self.stale_entries:
            found.append(Code.STALE_GRANT(self.stale_entries))
        if self.memory.error:
            found.append(Code.RECORD_NOT_KEPT(self.memory.error))
        return found

    def findings(self) -> Iterator[Finding]:
        """As `own_findings`, each naming the container."""
        if self.container:
            for finding in self.own_findings():
                message = f"{self.container.label}: {finding.message}"
                yield finding._replace(message=message, container=self.container.id)

    def end_run(self) -> None:
        """The container may start again in the same cgroup, with other devices."""
        self.observation = self.stored = self.allocations = None
        self.memory, self.seen_excess = Memory(), frozenset()

    def close(self) -> None:
        self.places = ()
        if self.filter:
            self.filter.close()
            self.filter = None
