"""Who is entitled to what. Pure: values in, an Entitlement out.

The first source that speaks for a container decides which GPUs it has:

1. the kubelet's checkpoint;
2. the runtime's record, which is the OCI spec's device rules and Docker's device requests;
3. the hook, where the spec has it, the container asked for the GPU, and the hook mounted its node;
4. a [[cgroups]] entry in the config.

A variable, a node in the container's /dev or a user's bind mount proves nothing alone.
"""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property

from reconciler.devices import CHAR, DYNAMIC_DRIVERS, Device, Driver, Request
from reconciler.findings import Code, Finding
from reconciler.model import Allocation, Container, Entitlement, Node, SpecNode
from reconciler.nvidia import ids, nodes
from reconciler.nvidia.ids import Numbers, UnresolvedError
from reconciler.nvidia.inventory import Inventory

_COMPANIONS = (nodes.CONTROL, nodes.MODESET, nodes.UVM, nodes.UVM_TOOLS)
_DYNAMIC_RANGES = (range(234, 255), range(384, 512))  # where the kernel picks majors from
_MIG_ROLES = {"NVIDIA_MIG_CONFIG_DEVICES": nodes.MIG_CONFIG, "NVIDIA_MIG_MONITOR_DEVICES": nodes.MIG_MONITOR}


@dataclass(frozen=True, slots=True)
class Configured:
    """A [[cgroups]] entry that matches."""

    match: str
    listed: tuple[str, ...] | None
    held: frozenset[Node] = frozenset()


def entitle(
    container: Container,
    inventory: Inventory,
    allocations: Sequence[Allocation] = (),
    configured: Configured | None = None,
) -> Entitlement:
    case = _Case(container, inventory)
    try:
        found = case.by_checkpoint(allocations) or case.by_runtime() or case.by_hook()
        found = found or case.by_config(configured) or case.leftovers()
    except UnresolvedError as error:
        found = Entitlement(
            case.speaking, str(error), doubt=Code.UNRESOLVED_ID(str(error)), wants_nvml=error.wants_nvml
        )
    return replace(found, notes=(*container.notes, *case.notes(found)))


def asked_of_hook(container: Container) -> tuple[str, ...]:
    """The ids that the hook would have honoured."""
    spec, toolkit = container.spec, container.injection.toolkit
    if toolkit.accepts_mounts and spec.listed_by_mount:
        return spec.listed_by_mount
    if not (toolkit.accepts_unprivileged_env or spec.sys_admin):
        return ()
    is_old_image = "CUDA_VERSION" in spec.env and "NVIDIA_REQUIRE_CUDA" not in spec.env
    listed = ids.split(spec.env.get("NVIDIA_VISIBLE_DEVICES", ids.ALL if is_old_image else ""))
    return () if ids.VOID in listed else listed


class _Case:
    def __init__(self, container: Container, inventory: Inventory) -> None:
        self.container = container
        self.spec = container.spec
        self.inventory = inventory
        self.speaking = ""
        self.asked = asked_of_hook(container) if self.spec.hook else ()
        self.no_cgroups = bool(self.spec.hook) and container.injection.toolkit.no_cgroups
        self.mounted = container.injection.nodes if self.spec.hook else frozenset()

    @cached_property
    def in_spec(self) -> set[Node]:
        """The driver's nodes that the spec opens for rw."""
        found = {node for listed in self.spec.nodes if (node := self._identify(listed))}
        for node in (*(gpu.node for gpu in self.inventory.gpus), *_COMPANIONS):
            device = self.inventory.device(node)
            # A number that the spec lists under another name may have been another driver's at the time.
            renamed = (
                node.driver in DYNAMIC_DRIVERS and device and device[1:3] in (n[1:] for n in self.spec.nodes)
            )
            if device and not renamed and self.spec.allows(device.request, by_number=True):
                found.add(node)
        return found

    def _identify(self, listed: SpecNode) -> Node | None:
        """The user picks the path in the container, so the numbers must bear the name out."""
        if not self.inventory.loaded or not self.spec.allows(Request(CHAR, listed.major, listed.minor)):
            return None
        majors = self.inventory.majors
        named = nodes.node_at(listed.path)
        if named and named.minor == listed.minor and named.driver in DYNAMIC_DRIVERS:
            holders = {r.name for r in self.inventory.registered if r[:2] == (CHAR, listed.major)}
            could_have_moved = any(listed.major in span for span in _DYNAMIC_RANGES) and (
                named.driver == Driver.UVM or holders <= set(DYNAMIC_DRIVERS.values())
            )
            if listed.major == majors.get(named.driver) or could_have_moved:
                return named
        driver = next((driver for driver, major in majors.items() if major == listed.major), None)
        node = Node(driver, listed.minor) if driver else None
        if node and nodes.is_gpu(node):
            return node if self.inventory.by_minor(node.minor) else None
        return node if node and (node.driver == Driver.DRM or node in nodes.NAMED.values()) else None

    @cached_property
    def tegra(self) -> list[Device]:
        return [
            Device(Driver.TEGRA, listed.major, listed.minor, listed.path)
            for listed in self.spec.nodes
            if nodes.is_tegra(listed.path) and self.spec.allows(Request(CHAR, listed.major, listed.minor))
        ]

    @cached_property
    def given(self) -> set[Node]:
        return _gpus(self.mounted) or _gpus(self.in_spec)

    def by_checkpoint(self, allocations: Sequence[Allocation]) -> Entitlement | None:
        if not allocations:
            return None
        self.speaking = "checkpoint"
        answered = any(each.listed is not None or each.paths for each in allocations)
        allocated: set[Node] = set()
        for each in allocations:
            allocated |= self._allocated(each, answered=answered)
        if not self.tegra and any(ids.TEGRA in each.device_ids for each in allocations):
            raise UnresolvedError("it has the Tegra GPU, but its OCI spec lists no Tegra node")
        # Some plugins hand out nvidiactl alone, which says nothing about GPUs.
        if not _gpus(allocated) and not self.tegra and not any(each.listed for each in allocations):
            return None
        detail = ", ".join(sorted({each.resource for each in allocations}))
        return self._complete(f"allocation of {detail}", allocated, "allocated by the kubelet")

    def _allocated(self, allocation: Allocation, *, answered: bool) -> set[Node]:
        if allocation.broken:
            raise UnresolvedError(
                f"the AllocResp of {allocation.resource} is unreadable: {allocation.broken}"
            )
        passed = {node for path in allocation.paths if (node := nodes.node_at(path))}
        passed_gpus = _gpus(passed)
        ids.resolve([f"nvidia{node.minor}" for node in passed_gpus], self.inventory, set())
        if allocation.listed is not None:
            # Device specs are exact, so they stand in for the ids that would need NVML.
            listed = [
                i for i in allocation.listed if not (passed_gpus and (ids.is_number(i) or i[:4] == "mig-"))
            ]
            faithful = self._asks_only(listed)
            numbers = Numbers.INDEX_OR_MINOR if faithful else Numbers.INDEX
            return passed | ids.resolve(listed, self.inventory, self.given, numbers)
        if passed_gpus:
            return passed
        exact = [i for i in allocation.device_ids if not ids.shared_gpu(i)]
        shared = [uuid for i in allocation.device_ids if (uuid := ids.shared_gpu(i))]
        found = ids.resolve(
            exact, self.inventory, self.given if self._asks_only(exact) else set(), Numbers.UNDOCUMENTED
        )
        if shared and not answered:
            named = ids.resolve(shared, self.inventory, set())
            if named != self.given:
                raise UnresolvedError(f"{allocation.resource} has shared ids, and nothing confirms their GPU")
            found |= named
        return passed | found

    def _asks_only(self, allocated: Iterable[str]) -> bool:
        """A pod can override the plugin's variable, and then its mounts say nothing about the allocation."""
        return (
            not self.asked
            or set(self.asked) == set(allocated)
            or not all(map(ids.is_well_formed, self.asked))
        )

    def by_runtime(self) -> Entitlement | None:
        self.speaking = "runtime"
        recorded = {node for node in self.in_spec if _is_exclusive(node)}
        details = ["devices in the OCI spec"] if _gpus(recorded) or self.tegra else []
        # The hook carries out a device request, so with no-cgroups the request gave no access.
        if self.container.requests and not self.no_cgroups:
            for request in self.container.requests:
                count = min(request.gpu_count, len(self.inventory.gpus) + 1)
                listed = request.ids or ([ids.ALL] if count < 0 else list(map(str, range(count))))
                recorded |= ids.resolve(listed, self.inventory, self.given)
            details.append("Docker's device request")
        return self._complete(" and ".join(details), recorded, "in the runtime's record") if details else None

    def by_hook(self) -> Entitlement | None:
        self.speaking = "hook"
        if not self.asked or self.no_cgroups:
            return None
        if not self.mounted:
            if self.container.injection.strangers:
                raise UnresolvedError(
                    "its GPU nodes are mounted from a file system that is not the host's /dev"
                )
            return None
        injected = ids.resolve(self.asked, self.inventory, _gpus(self.mounted)) & self.mounted
        if not injected and ids.NONE not in self.asked:
            return None
        return self._complete(
            f"asked for {','.join(self.asked)[:200]}", injected, "asked for, and mounted by the hook"
        )

    def by_config(self, configured: Configured | None) -> Entitlement | None:
        if not configured:
            return None
        self.speaking = "config"
        if configured.listed is None:
            gpus, why = set(configured.held), "seen in the cgroup"
        else:
            gpus, why = ids.resolve(configured.listed, self.inventory, set()), "listed in the config"
        return self._complete(f"{configured.match}, GPUs {why}", gpus, why) if gpus else None

    def leftovers(self) -> Entitlement:
        """A container with no GPU may still have been given the driver's other nodes."""
        self.speaking = "runtime"
        if any(node.driver != Driver.DRM for node in self.in_spec):
            return self._complete("devices in the OCI spec", set(), "")
        if self.no_cgroups and (self.asked or self.container.requests):
            return Entitlement("hook", "no-cgroups is set, so it granted nothing", withheld=True)
        return Entitlement()

    def _complete(self, detail: str, decided: Set[Node], why: str) -> Entitlement:
        """Adds what goes with the GPUs. Another GPU or MIG instance never does."""
        by_hook = set() if self.no_cgroups else {node for node in self.mounted if self._may_be_injected(node)}
        if self.container.injection.all_caps and self.spec.sys_admin and not self.no_cgroups:
            by_hook |= {node for variable, node in _MIG_ROLES.items() if self.spec.env.get(variable)}
        reasons = dict.fromkeys(by_hook, "mounted by the hook")
        reasons |= {node: "in the OCI spec" for node in self.in_spec if not _is_exclusive(node)}
        if _gpus(decided):
            if not (reasons or self.mounted or self.in_spec or any(not _is_exclusive(n) for n in decided)):
                reasons |= dict.fromkeys((nodes.UVM, nodes.UVM_TOOLS), "assumed, as nothing records it")
            if not self._holds_back(nodes.CONTROL):
                reasons.setdefault(nodes.CONTROL, "goes with any GPU")
        reasons |= dict.fromkeys(decided, why)
        devices = {device: text for node, text in reasons.items() if (device := self.inventory.device(node))}
        devices |= dict.fromkeys(self.tegra, "in the OCI spec")
        return Entitlement(self.speaking, detail, dict(sorted(devices.items())))

    def _may_be_injected(self, node: Node) -> bool:
        if node.driver == Driver.IMEX:
            asked = self.spec.env.get("NVIDIA_IMEX_CHANNELS")
            return self.container.injection.toolkit.accepts_mounts or str(node.minor) in ids.split(
                asked or ""
            )
        return node in _COMPANIONS

    def _holds_back(self, node: Node) -> bool:
        """The spec gives the node on purpose with less than rw."""
        device = self.inventory.device(node)
        return (
            node not in self.in_spec
            and bool(device)
            and any(n[1:] == device[1:3] for n in self.spec.nodes if device)
        )

    def notes(self, found: Entitlement) -> Iterable[Finding]:
        if self.no_cgroups and (self.asked or found.source == "checkpoint") and not _gpus(self.in_spec):
            yield Code.NO_CGROUPS(
                "the toolkit has no-cgroups set, so its hook mounted the GPUs but granted nothing"
            )
        elif self.asked and self.inventory.loaded and not (self.mounted or self.in_spec or found.doubt):
            yield Code.HOOK_NEVER_RAN("it asked NVIDIA's hook for GPUs, but no device node is mounted")
        carried = dict(self.container.injection.majors)
        carried |= {node: listed.major for listed in self.spec.nodes if (node := self._identify(listed))}
        stale = [
            f"{device.path} ({major}, now {device.major})"
            for node, major in sorted(carried.items())
            if (device := self.inventory.device(node)) and device.major != major
        ]
        if stale:
            yield Code.STALE_CONTAINER_NODE(f"its nodes carry a stale major: {', '.join(stale[:4])}")


def _gpus(found: Iterable[Node]) -> set[Node]:
    return set(filter(nodes.is_gpu, found))


def _is_exclusive(node: Node) -> bool:
    """A GPU or a MIG instance: what one tenant has and another must not."""
    return nodes.is_gpu(node) or (node.driver == Driver.CAPS and node not in _MIG_ROLES.values())
