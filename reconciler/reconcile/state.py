"""What we know about a container, as frozen values. All of it can be rebuilt after a restart."""

from collections.abc import Hashable, Iterator
from math import inf
from typing import NamedTuple

from reconciler.cgroup.directory import Hierarchy
from reconciler.cgroup.filter import DeviceFilter
from reconciler.cgroup.recordstore import RecordCache
from reconciler.core.container import Allocation, Container, DockerFacts, is_generated_id
from reconciler.core.devices import Device, Number
from reconciler.core.filters import DesiredFilter
from reconciler.core.findings import Code, Finding
from reconciler.core.inventory import Inventory, NvmlFacts
from reconciler.core.processes import AffectedProcess, RefusalLog
from reconciler.core.record import Access, Record
from reconciler.core.status import EMPTIED, Risk, State, Status, restart_findings
from reconciler.entitlement.drift import unexpected
from reconciler.entitlement.model import Entitlement, Evidence
from reconciler.sources.describe import with_docker
from reconciler.sources.host import NodeFacts
from reconciler.sources.tree import ContainerCgroup

_REFILL = (
    "Fill the list again, or lift the filter with DevicePolicy=auto. Until then a repair lasts only while "
    "the daemon runs."
)


NO_EVIDENCE = Evidence(Container("", "", "", ""), Inventory(), None, rules=None, pod_allocations=None)


class Answers(NamedTuple):
    """The answers from Docker and NVML. Each is kept while its source is down."""

    docker: DockerFacts | None = None
    has_asked_docker: bool = False
    nvml: NvmlFacts | None = None
    nvml_load: object = None  # the load of the driver under which NVML was asked


class Inputs(NamedTuple):
    """Everything that a decision needs from outside the cgroup. It is made again only when these change."""

    cgroup: ContainerCgroup
    description: Container
    answers: Answers
    node: NodeFacts
    listed: tuple[Allocation, ...] | None  # its entries in the checkpoint
    is_checkpoint_current: bool  # the checkpoint was read after its cgroup appeared
    can_ask_docker: bool  # it is a Docker container that Docker has not described yet
    may_be_in_gpu_pod: bool  # for such a container, whose pod labels are still unknown
    systemd_lifted: bool
    trust_mounts: bool
    is_mig_current: bool  # the MIG instances were listed after it started


class Unfinished(NamedTuple):
    """A loss that cannot be judged yet, as when its writer may go on. Times are from time.monotonic."""

    rules: Hashable
    unchanged_since: float
    first_seen: float
    # The judgement so far, if only denials led to it. A rewrite is another writer's, and so makes it final.
    access: Access | None = None


class Check(NamedTuple):
    """What the last check of a container found, and what the next one starts from."""

    inputs: Inputs | None = None
    evidence: Evidence = NO_EVIDENCE  # gathered over this run of the container, and not all readable again
    stored: Record = Record()  # the record as last read or written
    entitlement: Entitlement = Entitlement()
    status: Status | None = None
    fingerprint: Hashable = None
    is_met: bool = False  # with that fingerprint there was nothing to do
    has_work: bool = False  # there was something to repair or to clean up
    losses: int = 0  # how often a rewrite has taken devices that it had
    has_copies: bool = False
    has_listed_grants: bool = False  # the record has grants of ours in a v1 list
    has_unit_grants: bool = False
    record_error: str = ""
    is_large: bool = True  # checked in a thread; also true until the filter was read
    needs_description: bool = False  # its bundle and its mounts must be read again
    revision: int = 0  # counts the changes that may require an update of its unit
    sweep: int = 0  # the number of the sweep during which it was made
    unfinished: Unfinished | None = None  # nothing is judged or repaired until this ends
    child_cgroups: tuple[str, ...] = ()  # on v1
    # The devices whose nodes we have looked for, each with whether it was allowed then.
    sought: frozenset[tuple[Number, bool]] = frozenset()
    good_at: float = 0.0  # when it was last seen with all of its devices, in seconds since boot

    @property
    def late_nodes(self) -> frozenset[Number]:
        """The devices that only the container's own nodes can tell us about."""
        access, moved = self.evidence.access, self.entitlement.moved
        return access.added.union(access.made, (device.pair for device in moved))

    @property
    def is_watched(self) -> bool:
        """Whether a change to its filter may need a write: a repair, or the removal of our old grants."""
        if self.has_copies or self.has_listed_grants or self.has_unit_grants or self.evidence.access.added:
            return True
        entitlement = self.entitlement
        has_devices = entitlement.desired.needed or entitlement.desired.released or entitlement.partial_doubts
        may_gain_gpus = bool(self.inputs and (self.inputs.cgroup.rule or self.inputs.cgroup.manager))
        return bool(has_devices or may_gain_gpus) and not entitlement.ignored


class UnitState(NamedTuple):
    """How systemd and the runtime affect the container."""

    risk: Risk = Risk()
    protected: tuple[Device, ...] = ()  # the devices that its unit allowed when last read
    listed_excess: tuple[Device, ...] = ()  # GPUs that its unit lists, and that it is not expected to have
    stale_entries: str = ""  # why our entries are still in its unit although they no longer apply
    is_lifted: bool = False  # its unit has no device policy
    revision: int = -1  # the `Check.revision` that this was computed for
    needs_reconciler: bool | None = None  # started the same way without us, it would be at risk
    losses: int = 0  # the `Check.losses` that this accounts for
    unsaved_in: int | None = None  # the sweep in which systemd last failed to save our change
    relies_on_ours: bool = False  # without our entries, its unit would not allow all of its devices
    settled_at: float = inf  # no rewrite after this is a change of ours; in seconds since boot

    @property
    def is_unsettled(self) -> bool:
        """Whether to read the unit again at every sweep."""
        return self.risk.at_risk is None or self.unsaved_in is not None


class ContainerState(NamedTuple):
    """Each field is written by only one module, which is named beside it. A test enforces that."""

    cgroup: ContainerCgroup
    description: Container | None = None  # reconcile.registry; None until it runs
    sharers: frozenset[str] = frozenset()  # reconcile.registry; other containers in or below its cgroup
    answers: Answers = Answers()  # reconcile.lookups
    is_old_runc: bool | None = None  # reconcile.lookups; it rewrites and reads back the rules on an update
    check: Check = Check()  # reconcile.engine
    unit: UnitState = UnitState()  # prevention.preventer
    fighting: bool = False  # daemon.scheduler
    affected: tuple[AffectedProcess, ...] = ()  # incidents.processes; those that still run
    restart_obstacle: str = ""  # daemon.recovery; why we cannot end them as the container asks

    @property
    def container(self) -> Container | None:
        if not self.description:
            return None
        inputs = self.check.inputs
        if inputs and inputs.description is self.description and inputs.answers is self.answers:
            return self.check.evidence.container
        return with_docker(self.description, self.answers.docker)

    @property
    def entitlement(self) -> Entitlement:
        return self.check.entitlement

    @property
    def desired(self) -> DesiredFilter:
        return self.check.entitlement.desired

    @property
    def awaits(self) -> str:
        return self.check.entitlement.awaits

    @property
    def ignored(self) -> str:
        is_ignored = self.check.status and self.check.status.state == State.IGNORED
        return self.check.entitlement.ignored or ("it never had access to its GPUs" if is_ignored else "")

    @property
    def status(self) -> Status | None:
        return self.check.status

    @property
    def lacks_dockers_answer(self) -> bool:
        """Its name, labels and device requests are then unknown."""
        return bool(self.description and self.description.runtime == "docker" and not self.answers.docker)

    @property
    def is_described(self) -> bool:
        return self.description is not None and not self.description.problem

    @property
    def is_partly_described(self) -> bool:
        """Whether to describe it again at each sweep.

        An unreadable toolkit config may become readable, a rootless container's permissions may change, and
        the node of a device that was allowed later, or has a new major, may yet be made or removed.
        """
        if self.cgroup.user:
            return self.is_guarded
        access = self.check.evidence.access
        if access.added or access.made or self.desired.stale or (self.description and self.description.doubt):
            return True
        return bool(self.description and self.description.injection.toolkit.error)

    @property
    def is_guarded(self) -> bool:
        """Whether the container has expected devices, which the reconciler keeps accessible."""
        return bool(self.desired.needed)

    @property
    def lacks_requested_gpus(self) -> bool:
        """Whether the container asked for GPUs, but shows no sign of having been given any."""
        return any(note.code == Code.HOOK_NEVER_RAN.code for note in self.entitlement.notes)

    @property
    def is_reported(self) -> bool:
        status, entitlement = self.status, self.entitlement
        if not status:
            return False
        return bool(entitlement.source or entitlement.doubt or status.excess or status.state == State.UNKNOWN)

    @property
    def excess(self) -> list[Device]:
        """The GPUs beyond the expected ones that it can open, or that its unit lists."""
        return sorted({*(self.status.excess if self.status else ()), *self.unit.listed_excess})

    @property
    def needs_reconciler(self) -> bool | None:
        if self.is_guarded:
            return bool(self.check.losses) or self.unit.needs_reconciler
        return False if self.status and self.status.state == State.OK else None

    @property
    def needs_restart(self) -> list[AffectedProcess]:
        return [process for process in self.affected if process.is_certain]

    @property
    def may_need_restart(self) -> list[AffectedProcess]:
        return [process for process in self.affected if not process.is_certain]

    @property
    def log_fields(self) -> dict[str, object]:
        container = self.container
        if not container:
            return {"cgroup": self.cgroup.path}
        pod = {"pod": f"{container.pod.namespace}/{container.pod.name}"} if container.pod else {}
        name = container.pod.container if container.pod else container.name  # as in the metrics
        return {
            "container": name,
            **pod,
            **({"id": container.id[:12]} if is_generated_id(self.cgroup.id) else {}),
        }

    def own_findings(self) -> list[Finding]:
        status, unit = self.status, self.unit
        found = [*self.entitlement.notes, *(status.findings if status else ())]
        if named := restart_findings(self.affected):
            found = [each for each in found if each.code != Code.RESTART_APPLICATION.code] + named
        if self.restart_obstacle:
            found.append(Code.NOT_RESTARTED(self.restart_obstacle))
        if self.fighting:
            found.append(
                Code.REPAIR_FIGHT("another program undoes each repair at once, so repairs are slowed down")
            )
        if unit.risk.obstacle and self.is_guarded:
            hint = _REFILL if unit.risk.obstacle == EMPTIED else Code.NOT_PREVENTED.hint
            found.append(Code.NOT_PREVENTED(unit.risk.obstacle, hint))
        if status and (closed := [gpu for gpu in unit.listed_excess if gpu not in status.excess]):
            found.append(Code.EXCESS_ACCESS(f"the container's systemd unit lists {unexpected(closed)}"))
        if unit.stale_entries:
            found.append(Code.STALE_GRANT(unit.stale_entries))
        if self.check.record_error:
            found.append(Code.RECORD_NOT_KEPT(self.check.record_error))
        return found

    def findings(self) -> Iterator[Finding]:
        """Like `own_findings`, but each message starts with the container's name."""
        if container := self.container:
            for finding in self.own_findings():
                yield finding._replace(
                    message=f"{container.label}: {finding.message}", container=container.id
                )


class TrackedContainer:
    """Holds a container's state while its cgroup exists. It is also the container's key in the work queue."""

    __slots__ = ("cgroup", "filter", "found_at", "places", "record_cache", "refusals", "state")

    def __init__(self, cgroup: ContainerCgroup, found_at: float) -> None:
        self.cgroup = cgroup
        self.found_at = found_at
        self.state = ContainerState(cgroup)
        # `Filters` opens these. Only one thread uses them at a time.
        self.filter: DeviceFilter | None = None
        self.places: tuple[tuple[Hierarchy, str], ...] = ()  # its own cgroups, if they need to be watched
        self.record_cache = RecordCache()
        self.refusals = RefusalLog()

    def close(self) -> None:
        self.places = ()
        if self.filter:
            self.filter.close()
            self.filter = None
