"""Computes a container's goal from the data that has been read so far. It does no I/O."""

from dataclasses import replace

from reconciler.core import managed, rootless
from reconciler.core.actual import Actual
from reconciler.core.decision import decide
from reconciler.core.devices import (
    ANY,
    CHAR,
    FIXED_MAJORS,
    NO_SUCH_DEVICE,
    Driver,
    Request,
    grants_for,
)
from reconciler.core.evidence import Configured, Declared, Evidence, Managed
from reconciler.core.findings import Code
from reconciler.core.goal import Goal
from reconciler.core.inventory import Inventory
from reconciler.core.model import Allocation, Container, Entitlement, Manager, Node
from reconciler.core.record import Record
from reconciler.reconcile.state import Expectation, Inputs, Seen
from reconciler.sources.describe import with_docker
from reconciler.sources.host import NodeFacts

# No GPU has this minor, so only a wildcard allows it.
_NO_SUCH_GPU = Request(CHAR, FIXED_MAJORS[Driver.GPU], 253)


def expect(inputs: Inputs, seen: Seen) -> tuple[Expectation, Seen]:
    node, container = inputs.node, with_docker(inputs.description.container, inputs.answers.docker)
    entitlement, awaits = Entitlement(), ""
    if inputs.description.problem:
        entitlement = Entitlement(doubt=inputs.description.problem)
    elif manager := inputs.description.manager:
        evidence = Evidence(container, node.inventory)
        found = managed.decide(Managed(manager, seen.declared, _may_add(inputs)), evidence)
        entitlement, awaits = _if_sources_answered(found, inputs, container, seen)
    elif not container.sandbox:
        seen = seen._replace(allocations=_allocations(inputs, container))
        found, observation = decide(_evidence(inputs, container, seen))
        found = rootless.entitlement(found) if inputs.site.user else found
        seen = seen._replace(observation=observation)
        entitlement, awaits = _if_sources_answered(found, inputs, container, seen)
    if inputs.description.doubt and entitlement.devices:
        doubts = (*entitlement.partial_doubts, inputs.description.doubt)
        entitlement = replace(entitlement, partial_doubts=doubts)
    if not node.inventory.loaded and "driver" not in node.down and not _had_gpus(seen, entitlement):
        entitlement, awaits = Entitlement(), ""  # the node has no GPU, so nothing is in doubt
    excluded = _why_excluded(container, entitlement, node)
    goal = _goal(inputs, container, entitlement, is_excluded=bool(excluded))
    withheld = "it was never given a GPU"
    if inputs.description.manager:
        goal, withheld = _under_a_manager(goal, inputs), "its device rules allow it no GPU"
    ignored = excluded or (withheld if entitlement.withheld else "")
    is_judged = not (
        excluded
        or awaits
        or entitlement.doubt
        or container.sandbox
        or inputs.description.manager
        or inputs.site.user
    )
    return Expectation(container, entitlement, awaits, ignored, goal, is_judged), seen


def _may_add(inputs: Inputs) -> bool:
    return inputs.description.manager == Manager.LXC and inputs.node.config.repair_lxc


def _under_a_manager(goal: Goal, inputs: Inputs) -> Goal:
    """The manager chooses the workload's GPUs, so we never grant one or report one as excess."""
    inventory = inputs.node.inventory
    controls = tuple(sorted(inventory.devices(managed.CONTROL_NODES)))
    addable = [device for device in goal.needed if device in controls and _may_add(inputs)]
    return replace(
        goal,
        grants=grants_for(addable, whole_major=False),
        gpus=inventory.gpu_devices + controls,
        reports_excess=False,
        whole_major=False,
    )


def _goal(inputs: Inputs, container: Container, entitlement: Entitlement, *, is_excluded: bool) -> Goal:
    inventory, rule = inputs.node.inventory, inputs.site.rule
    needed = () if is_excluded else tuple(entitlement.devices)
    gpus = inventory.gpu_devices
    if not needed and not rule:
        gpus = tuple(gpu for gpu in gpus if not container.spec.allows(gpu.request))
    if inputs.site.user:
        gpus = ()  # a rootless container has no device filter and cannot mknod, so it has no excess
    # A grant of the whole major would cover a released GPU too.
    whole_major = inputs.node.config.grant == "major" and not entitlement.released
    justified = (*entitlement.devices, *entitlement.absent, *entitlement.unproven)
    return Goal(
        needed=needed,
        grants=grants_for(needed, whole_major=whole_major),
        gpus=() if container.sandbox or entitlement.doubt or is_excluded else gpus,
        # A job that was given every GPU looks the same as an unrestricted cgroup.
        reports_excess=bool(needed) or not rule or rule.gpus is not None,
        majors=inventory.majors if inventory.registered else None,
        systemd_lifted=inputs.systemd_lifted,
        justified=justified if entitlement.is_complete and not entitlement.doubt else None,
        whole_major=whole_major,
        released=entitlement.released,
        stale=() if is_excluded else entitlement.stale,
    )


def _had_gpus(seen: Seen, entitlement: Entitlement) -> bool:
    """Whether the container had GPUs, on a node where procfs lists no driver. It never lists Tegra's."""
    observation = seen.observation
    is_missing = bool(entitlement.doubt and entitlement.doubt.code == Code.GPU_MISSING.code)
    return is_missing or bool(
        entitlement.devices or (observation and (observation.given or observation.unproven))
    )


def _allocations(inputs: Inputs, container: Container) -> tuple[Allocation, ...] | None:
    """Its entries in the checkpoint. None while that is unreadable, or may be older than the container."""
    if not container.pod or not inputs.is_checkpoint_current:
        return None
    return inputs.listed or (None if "checkpoint" in inputs.node.down else ())


def _evidence(inputs: Inputs, container: Container, seen: Seen) -> Evidence:
    inventory, answers = inputs.node.inventory, inputs.answers
    if answers.nvml and answers.nvml_load == inputs.node.driver_load:
        inventory = replace(inventory, nvml=answers.nvml)
    configured = None
    if rule := inputs.site.rule:
        held = frozenset(gpu.node for gpu in inventory.gpus if gpu.address in seen.held)
        absent = seen.held - {gpu.address for gpu in inventory.gpus}
        configured = Configured(rule.match, rule.gpus, held, tuple(sorted(absent)))
    return Evidence(
        container,
        inventory,
        seen.allocations,
        configured,
        seen.rules,
        seen.observation,
        inputs.trust_mounts,
        seen.access,
        seen.pod_allocations or (),
        seen.first_grants,
        inputs.is_mig_current,
    )


def _if_sources_answered(
    found: Entitlement, inputs: Inputs, container: Container, seen: Seen
) -> tuple[Entitlement, str]:
    """Keeps the decision only if every data source that could change it has answered.

    Also returns the name of the source to wait for, or "".
    """
    node, inventory = inputs.node, inputs.node.inventory

    def unknown(source: str, lacking: str) -> Entitlement:
        why = node.down.get(source) or "it has not answered yet"
        message = f"{lacking} is unknown, because source {source} is down: {why}"
        return Entitlement(doubt=Code.UNDESCRIBED(message))

    if inputs.can_ask_docker and (found.source or container.spec.hook or inputs.may_be_in_gpu_pod):
        awaits = "" if inputs.answers.has_asked_docker else "docker"
        return unknown("docker", "the container's name"), awaits
    # File events may be late, and a checkpoint that is older than the pod must not be used for it.
    if container.pod and not inputs.is_checkpoint_current:
        return unknown("checkpoint", "the container's GPU allocation"), "checkpoint"
    allocations = seen.observation.allocations if seen.observation else seen.allocations
    if container.pod and allocations is None and "checkpoint" in node.down:
        return unknown("checkpoint", "the container's GPU allocation"), ""
    lacks_gpu_list = "driver" in node.down and not (inventory.gpus or inventory.unreadable)
    if lacks_gpu_list and (found.source or container.spec.nodes or inputs.site.rule or inputs.site.manager):
        return unknown("driver", "the container's device list"), ""
    lacks_isolation_list = "isolation" in node.down and not node.has_isolation_list
    if found.source and not node.config.repair_isolated and lacks_isolation_list:
        return unknown("isolation", "the isolation state of the container's GPU"), ""
    return found, "nvml" if found.wants_nvml and inputs.answers.nvml_load != node.driver_load else ""


def _why_excluded(container: Container, entitlement: Entitlement, node: NodeFacts) -> str:
    if container.opted_out:
        return "it opted out"
    names = [container.name, container.id, container.cgroup, container.label]
    if container.pod:
        names.append(f"{container.pod.namespace}/{container.pod.name}")
    if (pattern := node.excludes.first_match(names)) is not None:
        return f"the config excludes {pattern}"
    if not node.config.repair_isolated:
        isolated = node.inventory.devices(gpu.node for gpu in node.isolated)
        if any(device in entitlement.devices for device in isolated):
            return "its GPU is isolated, and repair_isolated is off"
    return ""


def declared_in(actual: Actual, inventory: Inventory, record: Record) -> Declared:
    """What the manager allows. A control node that we have added is ours, and ends with `repair_lxc`."""
    ours = {grant.number for grant in record.filter}
    controls = (d for d in inventory.devices(managed.CONTROL_NODES) if (d.major, d.minor) not in ours)
    devices = (*inventory.gpu_devices, *controls)
    allowed = frozenset(Node(each.driver, each.minor) for each in devices if actual.declares(each.request))
    return Declared(allowed, actual.declares(_NO_SUCH_GPU), actual.declares(NO_SUCH_DEVICE))


def seen_to_hold(
    known: frozenset[str],
    actual: Actual,
    inventory: Inventory,
    record: Record | None = None,
    *,
    follows_owner: bool = False,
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
    # Under grant = "major" the wildcard may be ours. The first release recorded only the one for uvm.
    ours = (*record.filter, *record.unit) if record else ()
    if actual.owner_allows(_NO_SUCH_GPU) and any(grant.minor == ANY for grant in ours):
        return known, True
    if follows_owner:
        return now, False
    # A loss only removes GPUs. If a new GPU appears, the owner has chosen a new set.
    return (known if now <= known else now), True
