"""Works out which devices a hook gave a container.

A hook leaves two traces: it mounts a node from the host's /dev, and it adds a rule for that node's number to
the device filter (src/nvc_mount.c in libnvidia-container). Together they are proof. docs/security.md says
what we accept instead if one was already gone when we first read the container.
"""

from collections.abc import Mapping, Set
from typing import NamedTuple

from reconciler.core import nodes
from reconciler.core.devices import ANY, CHAR, READ, WRITE, Driver, Grant, Request
from reconciler.core.nodes import DeviceNode
from reconciler.entitlement import spec as specs
from reconciler.entitlement.model import Evidence
from reconciler.entitlement.spec import asked_of_hook

_MIG_ROLES = {"NVIDIA_MIG_CONFIG_DEVICES": nodes.MIG_CONFIG, "NVIDIA_MIG_MONITOR_DEVICES": nodes.MIG_MONITOR}
_WITH_ANY_GPU = (nodes.CONTROL, nodes.UVM, nodes.UVM_TOOLS)


class Given(NamedTuple):
    """The mappings hold the major that each node had when it was given."""

    nodes: Mapping[DeviceNode, int]
    unproven: Mapping[DeviceNode, int]
    withheld: Set[DeviceNode]  # a hook mounted them, but never allowed them

    @property
    def has_nodes(self) -> bool:
        """Whether there is any node at all: given, unproven or withheld."""
        return bool(self.nodes or self.unproven or self.withheld)


class HookTraces:
    def __init__(self, evidence: Evidence, in_spec: Mapping[DeviceNode, int]) -> None:
        self._evidence = evidence
        self._spec = spec = evidence.container.spec
        self._injection = injection = evidence.container.injection
        # The spec no longer says what access these had, so each counts only as a node that root put there.
        self.listed_without_rule = specs.nodes_that_lost_rules(evidence)
        self._mounted_majors = dict(injection.majors) | self.listed_without_rule
        self._numbers = {number for rules in evidence.rules or () for number in rules.numbers}

        recorded = evidence.recorded.given if evidence.recorded else ()
        self._known = {
            **in_spec,
            **{DeviceNode(device.driver, device.minor): device.major for device in recorded},
        }
        self._known |= self._added_later()
        self._by_hook = set(injection.nodes) if spec.has_hook else set()
        if injection.all_caps and spec.has_hook and spec.sys_admin:
            self._by_hook |= {node for variable, node in _MIG_ROLES.items() if spec.env.get(variable)}
        self.mounted = self._by_hook | injection.other_nodes | self.listed_without_rule.keys()
        self._with_rule = self._nodes_with_rule()

    def _major(self, node: DeviceNode) -> int:
        """The major of the node inside the container, or 0, which no driver has."""
        return self._mounted_majors.get(node, self._evidence.inventory.majors.get(node.driver, 0))

    def _added_later(self) -> dict[DeviceNode, int]:
        """The devices that we saw someone else allow, and that the container has a node for."""
        devices = self._evidence.inventory.numbered(self._evidence.access.added & self._injection.late_nodes)
        return {DeviceNode(device.driver, device.minor): device.major for device in devices}

    def _spec_allows(self, node: DeviceNode) -> bool:
        return self._spec.allows(Request(CHAR, self._major(node), node.minor))

    def _nodes_with_rule(self) -> set[DeviceNode]:
        """The nodes for which the filter has a rule that the spec does not explain."""
        devices = self._evidence.inventory.numbered(self._numbers)
        found = {DeviceNode(device.driver, device.minor) for device in devices} | self.mounted
        return {n for n in found if (self._major(n), n.minor) in self._numbers and not self._spec_allows(n)}

    @property
    def candidates(self) -> set[DeviceNode]:
        """The GPUs and MIG instances that it may have been given. They resolve ids that are bare numbers."""
        found = {*self._known, *self.mounted}
        if not nodes.gpus_among(found):
            found |= self._with_rule
        return set(filter(nodes.is_exclusive, found))

    def given(self, named: Set[DeviceNode]) -> Given:
        """Sorts the nodes into given, unproven and withheld.

        `named` holds the GPUs and MIG instances that the allocation or a Docker device request names.
        """
        given = {node: self._major(node) for node in self._proven(named)}
        unproven = specs.named_uvm(self._evidence)
        for node, major in self._undecided(named).items():
            if self._is_refuted(node) or (node == nodes.ALL_CAPS and self._has_caps(given | self._known)):
                continue
            (given if self._mount_suffices(node) else unproven).setdefault(node, major)
        for node in [node for node, major in given.items() if self._has_only_uvms_name(node, major)]:
            unproven[node] = given.pop(node)
        given |= self._known
        if self._evidence.trust_mounts:
            for node, major in unproven.items():
                given = dict.fromkeys(self._vouched_for(node), major) | given
            unproven = {}
        unproven = {node: major for node, major in unproven.items() if node not in given}
        return Given(given, unproven, self._by_hook - given.keys() - unproven.keys())

    def _has_only_uvms_name(self, node: DeviceNode, major: int) -> bool:
        """Its major is not uvm's, and no grant of ours shows that it ever was."""
        is_uvms = major == self._evidence.inventory.majors.get(Driver.UVM)
        was_uvms = Grant(Driver.UVM, major, node.minor) in self._evidence.first_grants
        return node.driver == Driver.UVM and not (is_uvms or was_uvms)

    def _proven(self, named: Set[DeviceNode]) -> set[DeviceNode]:
        proven = {node for node in self.mounted if node in self._with_rule or self._spec_allows(node)}
        if self._injection.all_caps:
            proven |= {node for node in self._with_rule if node.driver == Driver.CAPS}
        # If the mount is gone, the rule is enough for a GPU that the kubelet or Docker names.
        proven |= self._with_rule & named
        if nodes.gpus_among(self._with_rule & named) - self.mounted:
            proven |= self._with_rule.intersection(nodes.COMPANIONS)
        return proven

    def _has_caps(self, given: Mapping[DeviceNode, int]) -> bool:
        """Whether we know which capabilities came with the whole of /dev/nvidia-caps."""
        return self._spec_allows(nodes.ALL_CAPS) or any(
            node.driver == Driver.CAPS for node in self._with_rule & given.keys()
        )

    def _undecided(self, named: Set[DeviceNode]) -> dict[DeviceNode, int]:
        """The nodes for which one trace may be enough. With a record, only those it lists as unproven."""
        if recorded := self._evidence.recorded:
            return {DeviceNode(device.driver, device.minor): device.major for device in recorded.unproven}
        found = set(self.mounted)
        if self._injection.all_caps and found & set(_MIG_ROLES.values()):
            found.add(nodes.ALL_CAPS)
        if self._spec.hook and not self.mounted:
            # NVIDIA's hook always gives nvidiactl, so its rule shows that the hook's mounts are gone.
            found |= self._injection.foreign_mounts | (
                self._with_rule if nodes.CONTROL in self._with_rule else set()
            )
            # Both traces are gone, but the hook would have granted the request. Only the operator can confirm
            # that it did.
            is_hidden = self._injection.has_new_root and asked_of_hook(self._evidence.container)
            if is_hidden and named and not found:
                found = {*named, *_WITH_ANY_GPU}
        return {node: self._major(node) for node in found}

    def _is_refuted(self, node: DeviceNode) -> bool:
        """Whether we can tell that the filter never allowed it."""
        if node in self._with_rule:
            return False
        toolkit = self._injection.toolkit
        if toolkit.no_cgroups and not toolkit.changed and node not in self.listed_without_rule:
            return True
        # On cgroup v2, the program that the hook would have patched is still attached and lacks the rule.
        by_hook = {(self._major(each), each.minor) for each in self._with_rule & self.mounted}
        return any(
            rules.is_program and (rules.is_first or rules.numbers & by_hook)
            for rules in self._evidence.rules or ()
            if (self._major(node), ANY) not in rules.numbers
        )

    def _mount_suffices(self, node: DeviceNode) -> bool:
        """Whether the hook's mount is enough, now that its rule is gone."""
        if node not in self._by_hook or self._injection.forgeable:
            return False
        if self._injection.toolkit.is_the_hooks:
            return not self._injection.toolkit.no_cgroups
        opened = {each for each in self._injection.opened if not self._spec_could_open(each)}
        return node in opened or (node in _WITH_ANY_GPU and bool(nodes.gpus_among(opened)))

    def _spec_could_open(self, node: DeviceNode) -> bool:
        """A device that the spec allows even for reading alone can be open without the hook's rule."""
        return any(
            self._spec.allows(Request(CHAR, self._major(node), node.minor, bit)) for bit in (READ, WRITE)
        )

    def _vouched_for(self, node: DeviceNode) -> set[DeviceNode]:
        """With the whole of /dev/nvidia-caps, the hook allows every capability of each GPU that it gives."""
        if node != nodes.ALL_CAPS:
            return {node}
        return self._evidence.inventory.capabilities_of(gpu.minor for gpu in nodes.gpus_among(self.mounted))
