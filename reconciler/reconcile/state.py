"""What we know about a container, as frozen values. All of it can be rebuilt after a restart."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Set
from typing import NamedTuple

from reconciler.core import nodes, sharing
from reconciler.core.devices import FIXED_MAJORS, Device, Driver, Grant, Number
from reconciler.core.drift import unexpected
from reconciler.core.evidence import Declared, RuleSet
from reconciler.core.findings import Code, Finding
from reconciler.core.goal import Goal
from reconciler.core.incident import AffectedProcess, Incident, restart_findings
from reconciler.core.inventory import NvmlFacts
from reconciler.core.model import (
    Allocation,
    Container,
    DockerFacts,
    Entitlement,
    Node,
    Risk,
    State,
    Status,
    is_generated_id,
)
from reconciler.core.policy import EMPTIED
from reconciler.core.record import NO_ACCESS, Access, Observation
from reconciler.sources.describe import Description, with_docker
from reconciler.sources.host import NodeFacts
from reconciler.sources.tree import Site

_REFILL = (
    "Fill the list again, or lift the filter with DevicePolicy=auto. Until then a repair lasts only while "
    "the daemon runs."
)


class Answers(NamedTuple):
    """The answers from Docker and NVML. Each is kept while its source is down."""

    docker: DockerFacts | None = None
    has_asked_docker: bool = False
    nvml: NvmlFacts | None = None
    nvml_load: object = None  # the load of the driver under which NVML was asked


class Inputs(NamedTuple):
    """Everything that a decision needs from outside the cgroup. It is made again only when these change."""

    site: Site
    description: Description
    answers: Answers
    node: NodeFacts
    listed: tuple[Allocation, ...] | None  # its entries in the checkpoint
    is_checkpoint_current: bool  # the checkpoint was read after its cgroup appeared
    can_ask_docker: bool  # it is a Docker container that Docker has not described yet
    may_be_in_gpu_pod: bool  # for such a container, whose pod labels are still unknown
    systemd_lifted: bool
    trust_mounts: bool
    is_mig_current: bool = False  # the MIG instances were listed after it started


class Seen(NamedTuple):
    """What was observed during this run of the container, and may not be readable again."""

    rules: tuple[RuleSet, ...] | None = None  # rules that others added; None until the filter was read
    observation: Observation | None = None
    stored: Observation | None = None  # the observation in the record, as last read or written
    allocations: tuple[Allocation, ...] | None = None  # in the checkpoint; None while that is not known
    held: frozenset[str] = frozenset()  # PCI addresses, for a configured cgroup
    declared: Declared | None = None  # what its manager allows; None until its filter was read
    first_grants: frozenset[Grant] = frozenset()  # of uvm, by release 0.1.0, which recorded nothing else
    access: Access = NO_ACCESS
    stored_access: Access = NO_ACCESS  # as for `stored`
    pod_allocations: tuple[Allocation, ...] | None = None  # from its pod's cgroup; None until read


class Expectation(NamedTuple):
    container: Container | None = None
    entitlement: Entitlement = Entitlement()
    awaits: str = ""  # the slow source that must answer first, if any
    ignored: str = ""  # why the container is ignored, if it is
    goal: Goal = Goal()
    is_judged: bool = False  # we tell its wipes from decisions, and note the devices that others add


class Unfinished(NamedTuple):
    """A loss that cannot be judged yet, as when its writer may go on. Times are from time.monotonic."""

    rules: Hashable
    unchanged_since: float
    first_seen: float
    # The judgement so far, if only denials led to it. A rewrite is another writer's, and so makes it final.
    access: Access | None = None


class Result(NamedTuple):
    """What the last check found."""

    inputs: Inputs | None = None
    seen: Seen = Seen()
    expectation: Expectation = Expectation()
    status: Status | None = None
    fingerprint: Hashable = None
    is_met: bool = False  # with that fingerprint there was nothing to do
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
        access, moved = self.seen.access, self.expectation.entitlement.moved
        return access.added.union(access.made, (device.pair for device in moved))

    @property
    def is_watched(self) -> bool:
        """Whether a change to its filter may need a write: a repair, or the removal of our old grants."""
        if self.has_copies or self.has_listed_grants or self.has_unit_grants or self.seen.access.added:
            return True
        expected = self.expectation
        has_devices = expected.goal.needed or expected.goal.released or expected.entitlement.partial_doubts
        may_gain_gpus = bool(self.inputs and (self.inputs.site.rule or self.inputs.site.manager))
        return bool(has_devices or may_gain_gpus) and not expected.ignored


class UnitState(NamedTuple):
    """How systemd and the runtime affect the container."""

    risk: Risk = Risk()
    protected: tuple[Device, ...] = ()  # the devices that its unit allowed when last read
    listed_excess: tuple[Device, ...] = ()  # GPUs that its unit lists, and that it is not expected to have
    stale_entries: str = ""  # why our entries are still in its unit although they no longer apply
    is_lifted: bool = False  # its unit has no device policy
    is_old_runc: bool | None = None  # it rewrites the device rules on update, and may read them back
    revision: int = -1  # the `Result.revision` that this was computed for
    needs_reconciler: bool | None = None  # started the same way without us, it would be at risk
    losses: int = 0  # the `Result.losses` that this accounts for
    unsaved_in: int | None = None  # the sweep in which systemd last failed to save our change

    @property
    def is_unsettled(self) -> bool:
        """Whether to read the unit again at every sweep."""
        return self.risk.at_risk is None or self.unsaved_in is not None


class Aftermath(NamedTuple):
    """The container's recent incidents, and the running processes that they affected."""

    affected: tuple[AffectedProcess, ...] = ()
    incidents: tuple[Incident, ...] = ()  # the last few, and only when an operator has named it

    @property
    def needs_restart(self) -> list[AffectedProcess]:
        return [process for process in self.affected if process.is_certain]

    @property
    def may_need_restart(self) -> list[AffectedProcess]:
        return [process for process in self.affected if not process.is_certain]


class ContainerState(NamedTuple):
    """Each field is written by only one module, which is named beside it. A test enforces that."""

    site: Site
    description: Description | None = None  # reconcile.registry; None until it runs
    tenants: frozenset[str] = frozenset()  # reconcile.registry; other containers in or below its cgroup
    answers: Answers = Answers()  # reconcile.enquiries
    result: Result = Result()  # reconcile.engine
    unit: UnitState = UnitState()  # reconcile.prevent
    fighting: bool = False  # daemon.scheduler
    aftermath: Aftermath = Aftermath()  # reconcile.aftermath

    @property
    def container(self) -> Container | None:
        if not self.description:
            return None
        inputs = self.result.inputs
        if inputs and inputs.description is self.description and inputs.answers is self.answers:
            return self.result.expectation.container
        return with_docker(self.description.container, self.answers.docker)

    @property
    def entitlement(self) -> Entitlement:
        return self.result.expectation.entitlement

    @property
    def goal(self) -> Goal:
        return self.result.expectation.goal

    @property
    def awaits(self) -> str:
        return self.result.expectation.awaits

    @property
    def ignored(self) -> str:
        is_ignored = self.result.status and self.result.status.state == State.IGNORED
        return self.result.expectation.ignored or ("it never had access to its GPUs" if is_ignored else "")

    @property
    def status(self) -> Status | None:
        return self.result.status

    @property
    def is_described(self) -> bool:
        return self.description is not None and not self.description.problem

    @property
    def is_partly_described(self) -> bool:
        """Whether to describe it again at each sweep.

        An unreadable toolkit config may become readable, a rootless container's permissions may change, and
        the node of a device that was allowed later, or has a new major, may yet be made or removed.
        """
        if self.site.user:
            return self.is_guarded
        access = self.result.seen.access
        if access.added or access.made or self.goal.stale or (self.description and self.description.doubt):
            return True
        return bool(self.description and self.description.container.injection.toolkit.error)

    @property
    def is_guarded(self) -> bool:
        """Whether the container has expected devices, which the reconciler keeps accessible."""
        return bool(self.goal.needed)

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
            return bool(self.result.losses) or self.unit.needs_reconciler
        return False if self.status and self.status.state == State.OK else None

    @property
    def log_fields(self) -> dict[str, object]:
        container = self.container
        if not container:
            return {"cgroup": self.site.cgroup}
        pod = {"pod": f"{container.pod.namespace}/{container.pod.name}"} if container.pod else {}
        name = container.pod.container if container.pod else container.name  # as in the metrics
        return {
            "container": name,
            **pod,
            **({"id": container.id[:12]} if is_generated_id(self.site.id) else {}),
        }

    def own_findings(self) -> list[Finding]:
        status, unit = self.status, self.unit
        found = [*self.entitlement.notes, *(status.findings if status else ())]
        if named := restart_findings(self.aftermath.affected):
            found = [each for each in found if each.code != Code.RESTART_APPLICATION.code] + named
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
        if self.result.record_error:
            found.append(Code.RECORD_NOT_KEPT(self.result.record_error))
        return found

    def findings(self) -> Iterator[Finding]:
        """Like `own_findings`, but each message starts with the container's name."""
        if container := self.container:
            for finding in self.own_findings():
                yield finding._replace(
                    message=f"{container.label}: {finding.message}", container=container.id
                )


class Snapshot(NamedTuple):
    """The node at one moment. Every output is made from this."""

    node: NodeFacts
    sources: Mapping[str, bool]  # those in use, and whether each is up
    findings: tuple[Finding, ...]  # about the node
    containers: tuple[ContainerState, ...]
    everyone: tuple[ContainerState, ...] = ()  # those that were not asked about too
    exclusive_ids: Set[str] = frozenset()  # the GPUs that the kubelet has allocated whole

    def shared_gpus(self) -> list[Finding]:
        holders = (_as_holder(state) for state in self.everyone if self.exclusive_ids and state.is_guarded)
        found = list(sharing.findings(filter(None, holders), self.exclusive_ids))
        listed = {state.site.key for state in self.containers} if found else ()
        return [finding for finding in found if finding.container in listed]

    def container_findings(self) -> list[tuple[ContainerState, Finding]]:
        shared = {finding.container: finding for finding in self.shared_gpus()}
        found = [(state, finding) for state in self.containers for finding in state.own_findings()]
        return found + [(s, shared[s.site.key]) for s in self.containers if s.site.key in shared]

    def finding_counts(self) -> Counter[str]:
        """By code."""
        own = (finding for _, finding in self.container_findings())
        return Counter(finding.code for finding in (*self.findings, *own))


def _as_holder(state: ContainerState) -> sharing.Holder | None:
    container, observation = state.result.expectation.container, state.result.seen.observation
    if not (container and container.pod and observation):
        return None
    has_gpu = any(nodes.is_gpu(Node(device.driver, device.minor)) for device in state.entitlement.devices)
    access, major = state.result.seen.access, FIXED_MAJORS[Driver.GPU]
    closed = access.released.keys() - (access.allowed or set())
    given_up = {gpu.uuid for gpu in observation.gpus if (major, gpu.minor) in closed}
    return sharing.Holder(container, observation.allocations or (), given_up) if has_gpu else None
