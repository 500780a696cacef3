"""Fits the pure decision to the config and to the state of the sources. It does no I/O."""

from dataclasses import replace

from reconciler.core.container import Allocation, Container, Manager
from reconciler.core.devices import grants_for
from reconciler.core.filters import DesiredFilter
from reconciler.core.findings import Code
from reconciler.entitlement import managed
from reconciler.entitlement.decision import decide, for_rootless
from reconciler.entitlement.model import Configured, Entitlement, Evidence
from reconciler.reconcile.state import Inputs
from reconciler.sources.describe import with_docker
from reconciler.sources.host import NodeFacts


def entitlement_of(inputs: Inputs, earlier: Evidence) -> tuple[Entitlement, Evidence]:
    """Also returns the evidence, brought up to date with the inputs and with what is to be recorded."""
    node, evidence = inputs.node, _with_inputs(earlier, inputs)
    container, entitlement, awaits = evidence.container, Entitlement(), ""
    if container.problem:
        entitlement = Entitlement(doubt=container.problem)
    elif container.manager:
        found = managed.decide(container.manager, evidence, may_add=_may_add(inputs))
        entitlement, awaits = _if_sources_answered(found, inputs, evidence)
    elif not container.sandbox:
        found, observation = decide(evidence)
        evidence = evidence._replace(recorded=observation)
        found = for_rootless(found) if inputs.cgroup.user else found
        entitlement, awaits = _if_sources_answered(found, inputs, evidence)
    if container.doubt and entitlement.devices:
        entitlement = replace(entitlement, partial_doubts=(*entitlement.partial_doubts, container.doubt))
    if not node.inventory.loaded and "driver" not in node.down and not _had_gpus(evidence, entitlement):
        entitlement, awaits = Entitlement(), ""  # the node has no GPU, so nothing is in doubt
    excluded = _why_excluded(container, entitlement, node)
    desired = _desired(inputs, container, entitlement, is_excluded=bool(excluded))
    withheld = "it was never given a GPU"
    if container.manager:
        desired, withheld = _under_a_manager(desired, inputs), "its device rules allow it no GPU"
    is_left_alone = excluded or container.sandbox or container.manager or inputs.cgroup.user
    return replace(
        entitlement,
        awaits=awaits,
        ignored=excluded or (withheld if entitlement.withheld else ""),
        is_judged=not (is_left_alone or awaits or entitlement.doubt),
        desired=desired,
    ), evidence


def _may_add(inputs: Inputs) -> bool:
    return inputs.description.manager == Manager.LXC and inputs.node.config.repair_lxc


def _under_a_manager(desired: DesiredFilter, inputs: Inputs) -> DesiredFilter:
    """The manager chooses the workload's GPUs, so we never grant one or report one as excess."""
    inventory = inputs.node.inventory
    controls = tuple(sorted(inventory.devices(managed.CONTROL_NODES)))
    addable = [device for device in desired.needed if device in controls and _may_add(inputs)]
    return replace(
        desired,
        grants=grants_for(addable, whole_major=False),
        gpus=inventory.gpu_devices + controls,
        reports_excess=False,
        whole_major=False,
    )


def _desired(
    inputs: Inputs, container: Container, entitlement: Entitlement, *, is_excluded: bool
) -> DesiredFilter:
    inventory, rule = inputs.node.inventory, inputs.cgroup.rule
    needed = () if is_excluded else tuple(entitlement.devices)
    gpus = inventory.gpu_devices
    if not needed and not rule:
        gpus = tuple(gpu for gpu in gpus if not container.spec.allows(gpu.request))
    if inputs.cgroup.user:
        gpus = ()  # a rootless container has no device filter and cannot mknod, so it has no excess
    # A grant of the whole major would cover a released GPU too.
    whole_major = inputs.node.config.grant == "major" and not entitlement.released
    justified = (*entitlement.devices, *entitlement.absent, *entitlement.unproven)
    return DesiredFilter(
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


def _had_gpus(evidence: Evidence, entitlement: Entitlement) -> bool:
    """Whether the container had GPUs, on a node where procfs lists no driver. It never lists Tegra's."""
    observation = evidence.recorded
    is_missing = bool(entitlement.doubt and entitlement.doubt.code == Code.GPU_MISSING.code)
    return is_missing or bool(
        entitlement.devices or (observation and (observation.given or observation.unproven))
    )


def _allocations(inputs: Inputs, container: Container) -> tuple[Allocation, ...] | None:
    """Its entries in the checkpoint. None while that is unreadable, or may be older than the container."""
    if not container.pod or not inputs.is_checkpoint_current:
        return None
    return inputs.listed or (None if "checkpoint" in inputs.node.down else ())


def _with_inputs(evidence: Evidence, inputs: Inputs) -> Evidence:
    inventory, answers, rule = inputs.node.inventory, inputs.answers, inputs.cgroup.rule
    container = with_docker(inputs.description, answers.docker)
    if answers.nvml and answers.nvml_load == inputs.node.driver_load:
        inventory = replace(inventory, nvml=answers.nvml)
    return evidence._replace(
        container=container,
        inventory=inventory,
        allocations=_allocations(inputs, container),
        configured=Configured(rule.match, rule.gpus) if rule else None,
        trust_mounts=inputs.trust_mounts,
        is_mig_current=inputs.is_mig_current,
    )


def _if_sources_answered(found: Entitlement, inputs: Inputs, evidence: Evidence) -> tuple[Entitlement, str]:
    """Keeps the decision only if every data source that could change it has answered.

    Also returns the name of the source to wait for, or "".
    """
    node, inventory, container = inputs.node, inputs.node.inventory, evidence.container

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
    allocations = evidence.recorded.allocations if evidence.recorded else evidence.allocations
    if container.pod and allocations is None and "checkpoint" in node.down:
        return unknown("checkpoint", "the container's GPU allocation"), ""
    lacks_gpu_list = "driver" in node.down and not (inventory.gpus or inventory.unreadable)
    if lacks_gpu_list and (
        found.source or container.spec.nodes or inputs.cgroup.rule or inputs.cgroup.manager
    ):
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
