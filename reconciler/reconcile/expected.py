"""Works out a container's goal from what the sources have said so far. It reads nothing itself."""

from dataclasses import replace
from fnmatch import fnmatchcase

from reconciler.cgroup.filter import Actual
from reconciler.core.decision import decide
from reconciler.core.devices import (
    ANY,
    CHAR,
    FIXED_MAJORS,
    OTHER_MAJOR,
    OTHER_MINOR,
    Driver,
    Request,
    grants_for,
)
from reconciler.core.evidence import Configured, Evidence
from reconciler.core.findings import Code
from reconciler.core.goal import Goal
from reconciler.core.inventory import Inventory
from reconciler.core.model import Container, Entitlement
from reconciler.core.record import Record
from reconciler.reconcile.tracked import Tracked
from reconciler.sources import pods
from reconciler.sources.describe import with_docker
from reconciler.sources.host import Host

# No GPU has this minor, and no driver this major, so only a wildcard allows them.
_NO_SUCH_GPU = Request(CHAR, FIXED_MAJORS[Driver.GPU], 253)
_NO_SUCH_DEVICE = Request(CHAR, OTHER_MAJOR, OTHER_MINOR)


def update(tracked: Tracked, host: Host) -> None:
    """Sets `container`, `observation`, `entitlement`, `awaits`, `ignored` and `goal`."""
    assert tracked.description
    container = tracked.description.container
    tracked.container = container = with_docker(container, tracked.docker) if tracked.docker else container
    tracked.awaits = ""
    entitlement = Entitlement() if container.sandbox else _entitlement(tracked, container, host)
    inventory = host.inventory
    if not inventory.loaded and not host.trouble.get("driver") and not _had_gpus(tracked, entitlement):
        entitlement, tracked.awaits = Entitlement(), ""  # there is no GPU to be unsure about
    tracked.entitlement = entitlement
    excluded = _why_excluded(container, entitlement, host)
    tracked.ignored = excluded or ("it was never given a GPU" if entitlement.withheld else "")

    needed = () if excluded else tuple(entitlement.devices)
    gpus = inventory.gpu_devices
    rule = tracked.site.rule
    if not needed and not rule:
        gpus = tuple(gpu for gpu in gpus if not container.spec.allows(gpu.request))
    whole_major = host.config.grant == "major"
    justified = (*entitlement.devices, *entitlement.absent, *entitlement.unproven)
    goal = Goal(
        needed=needed,
        grants=grants_for(needed, whole_major=whole_major),
        gpus=() if container.sandbox or entitlement.doubt or excluded else gpus,
        # A job that holds every GPU looks like a cgroup that nobody has restricted.
        reports_excess=bool(needed) or not rule or rule.gpus is not None,
        majors=inventory.majors if inventory.registered else None,
        systemd_lifted=tracked.goal.systemd_lifted,
        justified=justified if entitlement.is_complete and not entitlement.doubt else None,
        whole_major=whole_major,
    )
    tracked.risk_is_stale |= goal != tracked.goal
    tracked.goal = goal


def _had_gpus(tracked: Tracked, entitlement: Entitlement) -> bool:
    """On a node with no driver. Tegra's is not one that procfs lists."""
    seen = tracked.observation
    is_missing = bool(entitlement.doubt and entitlement.doubt.code == Code.GPU_MISSING.code)
    return is_missing or bool(entitlement.devices or (seen and (seen.given or seen.unproven)))


def files_matter(tracked: Tracked, host: Host) -> bool:
    """Whether a new checkpoint or isolation list can change its goal. The kubelet writes for every pod."""
    container = tracked.container
    if tracked.entitlement.doubt or not host.config.repair_isolated:
        return True
    if not container or not container.pod:
        return bool(container and container.runtime == "docker" and not tracked.docker)
    listed = (host.checkpoint.value or {}).get((container.pod.uid, container.pod.container))
    return listed not in (None, tracked.allocations)


def _entitlement(tracked: Tracked, container: Container, host: Host) -> Entitlement:
    assert tracked.description
    if tracked.description.problem:
        return Entitlement(doubt=tracked.description.problem)
    inventory = replace(host.inventory, nvml=tracked.nvml) if tracked.nvml else host.inventory
    _remember_allocations(tracked, container, host)
    configured = None
    if rule := tracked.site.rule:
        held = frozenset(gpu.node for gpu in inventory.gpus if gpu.address in tracked.held)
        absent = tracked.held - {gpu.address for gpu in inventory.gpus}
        configured = Configured(rule.match, rule.gpus, held, tuple(sorted(absent)))
    found, tracked.observation = decide(
        Evidence(
            container,
            inventory,
            tracked.allocations,
            configured,
            tracked.rules,
            tracked.observation,
            tracked.trust_mounts,
        )
    )
    allocations = tracked.observation.allocations if tracked.observation else tracked.allocations

    def doubtful(source: str, lacking: str) -> Entitlement:
        why = host.trouble.get(source) or "it has not answered"
        return Entitlement(doubt=Code.UNDESCRIBED(f"{lacking} is unknown, as source {source} is down: {why}"))

    uid = pods.uid_in(container.cgroup)
    if container.runtime == "docker" and not tracked.docker and host.has_docker:
        in_gpu_pod = uid and (
            host.trouble.get("checkpoint") or any(key[0] == uid for key in host.checkpoint.value or ())
        )
        if found.source or container.spec.hook or in_gpu_pod:
            tracked.awaits = "" if "docker" in tracked.asked else "docker"
            return doubtful("docker", "its name, labels and device request")
    if container.pod and allocations is None and host.trouble.get("checkpoint"):
        return doubtful("checkpoint", "its allocation")
    is_blind = host.trouble.get("driver") and not (inventory.gpus or inventory.unreadable)
    if is_blind and (found.source or container.spec.nodes or rule):
        return doubtful("driver", "what its devices are")
    if (
        found.source
        and not host.config.repair_isolated
        and host.isolation.error
        and host.isolation.value is None
    ):
        return doubtful("isolation", "whether its GPU is isolated")
    if found.wants_nvml and "nvml" not in tracked.asked:
        tracked.awaits = "nvml"
    return found


def _remember_allocations(tracked: Tracked, container: Container, host: Host) -> None:
    """A vanished entry revokes nothing: the kubelet rewrites a lost file without the running pods."""
    if not container.pod:
        return
    listed = (host.checkpoint.value or {}).get((container.pod.uid, container.pod.container))
    if listed and not (tracked.allocations and any(allocation.broken for allocation in listed)):
        tracked.allocations = listed
    elif tracked.allocations is None and not host.trouble.get("checkpoint"):
        tracked.allocations = ()


def _why_excluded(container: Container, entitlement: Entitlement, host: Host) -> str:
    if container.opted_out:
        return "it opted out"
    names = [container.name, container.id, container.cgroup, container.label]
    if container.pod:
        names.append(f"{container.pod.namespace}/{container.pod.name}")
    for pattern in host.config.exclude:
        if any(fnmatchcase(name, pattern) for name in names):
            return f"the config excludes {pattern}"
    if not host.config.repair_isolated:
        isolated = host.inventory.devices(gpu.node for gpu in host.isolated)
        if any(device in entitlement.devices for device in isolated):
            return "its GPU is isolated, and repair_isolated is off"
    return ""


def seen_to_hold(
    known: frozenset[str], actual: Actual, inventory: Inventory, record: Record | None = None
) -> tuple[frozenset[str], bool]:
    """The GPUs of a configured cgroup that lists none, and whether that is worth remembering."""
    now = frozenset(
        gpu.address
        for gpu in inventory.gpus
        if (device := inventory.device(gpu.node)) and actual.owner_allows(device.request)
    )
    if actual.owner_allows(_NO_SUCH_DEVICE):
        # It allows by default, so a GPU may only be one that its owner has not yet come to deny.
        absent = known - {gpu.address for gpu in inventory.gpus}
        return (now if len(now) < len(inventory.gpus) else known & now) | absent, False
    # Under grant = "major" the wildcard may be ours. The first release recorded only the one for uvm.
    ours = (*record.filter, *record.unit) if record else ()
    if actual.owner_allows(_NO_SUCH_GPU) and any(grant.minor == ANY for grant in ours):
        return known, True
    # A loss only takes away. A GPU that we have not seen before means that the owner chose anew.
    return (known if now <= known else now), True
