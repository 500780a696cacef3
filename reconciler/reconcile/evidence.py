"""Adds a container's device rules and stored record to its evidence, and keeps that record up to date."""

import os

from reconciler.cgroup.filter import DeviceFilter
from reconciler.cgroup.recordstore import RecordStore
from reconciler.core.devices import ANY, CHAR, FIXED_MAJORS, NO_SUCH_DEVICE, Driver, Request
from reconciler.core.filters import ActualFilter, DesiredFilter
from reconciler.core.inventory import Inventory
from reconciler.core.nodes import DeviceNode
from reconciler.core.record import Record
from reconciler.entitlement.managed import CONTROL_NODES
from reconciler.entitlement.model import Declared, Entitlement, Evidence
from reconciler.reconcile import expected
from reconciler.reconcile.state import Check, Inputs
from reconciler.sources import bundle
from reconciler.sources.describe import with_docker

# No GPU has this minor, so only a wildcard allows it.
_NO_SUCH_GPU = Request(CHAR, FIXED_MAJORS[Driver.GPU], 253)


def gathered(check: Check, inputs: Inputs, store: RecordStore, device_filter: DeviceFilter | None) -> Check:
    """Adds what the cgroup says to the evidence, and decides again if anything is new.

    The rules that others added are read only once. On v1 the hook's go with the first loss, so that never
    waits for a slow source. Without a `device_filter` they are left out.
    """
    record, container, inventory = store.read(), inputs.description, inputs.node.inventory
    evidence = _with_pod_allocations(_with_record(check.evidence, record, check.stored), inputs, store)
    if device_filter and evidence.rules is None and not container.problem and inventory.registered:
        majors = {*inventory.majors.values(), *(major for _, major in container.injection.majors)}
        rules = device_filter.read(DesiredFilter()).rule_sets(majors, container.created)
        evidence = evidence._replace(rules=rules)
    return decided(check if record is check.stored else check._replace(stored=record), inputs, evidence)


def _with_record(evidence: Evidence, record: Record, earlier: Record) -> Evidence:
    """Merges in what an earlier daemon, or a command, has recorded since we read `earlier`."""
    if record.held and not evidence.held:
        evidence = evidence._replace(held=record.held)
    if record.imported and evidence.rules is None and not record.observation:
        grants = (grant for grant in (*record.filter, *record.unit) if grant.driver == Driver.UVM)
        evidence = evidence._replace(first_grants=frozenset(grants))
    if record.observation and record.observation is not earlier.observation:
        evidence = evidence._replace(recorded=record.observation)
    if record.access is not earlier.access:
        evidence = evidence._replace(access=record.access)
    return evidence


def _with_pod_allocations(evidence: Evidence, inputs: Inputs, store: RecordStore) -> Evidence:
    """Reads what an earlier run of the container was allocated, once we know its pod."""
    if evidence.pod_allocations is not None:
        return evidence
    if place := _place_in_pod(inputs):
        return evidence._replace(pod_allocations=store.pod_allocations(*place))
    return evidence if inputs.can_ask_docker else evidence._replace(pod_allocations=())


def _place_in_pod(inputs: Inputs) -> tuple[str, str] | None:
    """The path from the container's cgroup to its pod's, and the container's name there."""
    container = with_docker(inputs.description, inputs.answers.docker)
    if not (pod := container.pod):
        return None
    # A cgroupfs runtime under a kubelet that uses systemd has the pod's slice only in the cgroup's name.
    cgroup = bundle.cgroup_named(os.path.basename(container.cgroup)) or container.cgroup
    return os.path.relpath(os.path.dirname(cgroup), container.cgroup), pod.container


def decided(check: Check, inputs: Inputs, evidence: Evidence) -> Check:
    """Returns the check with its entitlement decided again, if the inputs or the evidence have changed."""
    if evidence is check.evidence and inputs == check.inputs:
        return check
    entitlement, evidence = expected.entitlement_of(inputs, evidence)
    is_same = (entitlement, evidence.container) == (check.entitlement, check.evidence.container)
    has_same_config = check.inputs is not None and inputs.node.config is check.inputs.node.config
    return check._replace(
        inputs=inputs,
        evidence=evidence,
        entitlement=entitlement,
        is_met=check.is_met and is_same,
        revision=check.revision + (entitlement.desired != check.entitlement.desired or not has_same_config),
    )


def saved(check: Check, store: RecordStore) -> Check:
    """Writes the evidence to the record on the cgroup, unless it is already there."""
    evidence, stored = check.evidence, check.stored
    if not (evidence.recorded or evidence.held):
        return check
    last_answer = store.latest().docker
    docker = (check.inputs and check.inputs.answers.docker) or last_answer
    is_stored = evidence.recorded is stored.observation and evidence.access is stored.access
    if is_stored and docker == last_answer and not store.cache.is_unsaved:
        return check
    if store.read().access is not stored.access:
        return check  # `reconciler release` has just written, so the next check starts from that
    store.update(observation=evidence.recorded, access=evidence.access, docker=docker)
    allocations = evidence.recorded and evidence.recorded.allocations
    is_new = allocations != evidence.pod_allocations
    if allocations and is_new and check.inputs and (place := _place_in_pod(check.inputs)):
        store.keep_for_pod(*place, allocations)
        evidence = evidence._replace(pod_allocations=allocations)
    return check._replace(evidence=evidence, stored=store.latest())


def follows_owners_rules(inputs: Inputs, entitlement: Entitlement) -> bool:
    """Whether the rules that the cgroup's owner wrote define its devices.

    They do under a manager such as Slurm, and for a [[cgroups]] entry that lists no GPUs.
    """
    if inputs.description.manager:
        return True
    rule = inputs.cgroup.rule
    if not rule or rule.gpus is not None or entitlement.ignored or not inputs.node.inventory.gpus:
        return False
    return entitlement.source == "config" or not (entitlement.source or entitlement.doubt)


def with_owners_rules(
    evidence: Evidence, inputs: Inputs, store: RecordStore, actual: ActualFilter
) -> Evidence:
    inventory, record = inputs.node.inventory, store.latest()
    if inputs.description.manager:
        declared = _declared_in(actual, inventory, record)
        return evidence if declared == evidence.declared else evidence._replace(declared=declared)
    follows_owner = bool(inputs.description.lxc_name)
    held, is_lasting = _held_in(actual, inventory, record, evidence.held, follows_owner=follows_owner)
    store.update(held=held if is_lasting else held & record.held)
    return evidence if held == evidence.held else evidence._replace(held=held)


def _declared_in(actual: ActualFilter, inventory: Inventory, record: Record) -> Declared:
    """What the manager allows. A control node that we have added is ours, and ends with `repair_lxc`."""
    ours = {grant.number for grant in record.filter}
    controls = (d for d in inventory.devices(CONTROL_NODES) if (d.major, d.minor) not in ours)
    devices = (*inventory.gpu_devices, *controls)
    allowed = frozenset(
        DeviceNode(each.driver, each.minor) for each in devices if actual.declares(each.request)
    )
    return Declared(allowed, actual.declares(_NO_SUCH_GPU), actual.declares(NO_SUCH_DEVICE))


def _held_in(
    actual: ActualFilter,
    inventory: Inventory,
    record: Record,
    known: frozenset[str],
    *,
    follows_owner: bool,
) -> tuple[frozenset[str], bool]:
    """Returns the GPUs of a cgroup whose [[cgroups]] entry lists none, and whether to record them.

    With `follows_owner`, we assume that a GPU that is no longer allowed was removed on purpose.
    """
    now = frozenset(
        gpu.address
        for gpu in inventory.gpus
        if (device := inventory.device(gpu.node)) and actual.owner_allows(device.request)
    )
    if actual.owner_allows(NO_SUCH_DEVICE):
        # The cgroup allows every device by default, so its owner may just not have denied a GPU yet.
        absent = known - {gpu.address for gpu in inventory.gpus}
        return (now if len(now) < len(inventory.gpus) else known & now) | absent, False
    # Under grant = "major" the wildcard may be ours. Release 0.1.0 recorded only the one for uvm.
    ours = (*record.filter, *record.unit)
    if actual.owner_allows(_NO_SUCH_GPU) and any(grant.minor == ANY for grant in ours):
        return known, True
    if follows_owner:
        return now, False
    # A loss only removes GPUs. If a new GPU appears, the owner has chosen a new set.
    return (known if now <= known else now), True
