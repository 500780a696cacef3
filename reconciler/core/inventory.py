"""An immutable description of this node's GPUs and major numbers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from reconciler.base.cached import cached
from reconciler.core.devices import CHAR, DYNAMIC_DRIVERS, FIXED_MAJORS, Device, Driver, Number
from reconciler.core.nodes import DeviceNode, exists, path_of


class Gpu(NamedTuple):
    address: str  # on the PCI bus
    minor: int
    uuid: str = ""  # in lower case; empty while the driver does not know it
    model: str = ""
    excluded: bool = False

    @property
    def node(self) -> DeviceNode:
        return DeviceNode(Driver.GPU, self.minor)


class UnreadableGpu(NamedTuple):
    """A GPU that the driver lists but does not describe, so that its minor is unknown."""

    address: str
    cause: str

    def __str__(self) -> str:
        return f"the GPU at {self.address} cannot be read: {self.cause}"


class MigDevice(NamedTuple):
    uuid: str
    gpu_minor: int
    slot: int  # its index within the GPU
    gpu_instance: int
    compute_instance: int


class NvmlFacts(NamedTuple):
    """What NVML reports and procfs does not."""

    indices: tuple[tuple[int, int, str], ...]  # (index, minor, UUID)
    mig: tuple[MigDevice, ...]
    fabric: tuple[tuple[int, int], ...] = ()  # (minor, state); only `doctor` and `explain` ask for it


class Registration(NamedTuple):
    """One line of /proc/devices."""

    kind: int
    major: int
    name: str


@dataclass(frozen=True)
class Inventory:
    loaded: bool = False
    gpus: tuple[Gpu, ...] = ()  # in PCI order
    registered: tuple[Registration, ...] = ()
    mig_minors: Mapping[str, int] = field(default_factory=dict, repr=False)
    nvml: NvmlFacts | None = None
    unreadable: tuple[UnreadableGpu, ...] = ()
    # The MIG instances that exist, as "gpu0/gi1" and "gpu0/gi1/ci0", and each GPU that lists them, as "gpu0".
    mig_instances: frozenset[str] = frozenset()

    @cached
    def majors(self) -> dict[Driver, int]:
        by_name = {entry.name: entry.major for entry in self.registered if entry.kind == CHAR}
        return FIXED_MAJORS | {d: by_name[name] for d, name in DYNAMIC_DRIVERS.items() if name in by_name}

    @cached
    def gpu_devices(self) -> tuple[Device, ...]:
        return tuple(sorted(self.devices(gpu.node for gpu in self.gpus)))

    def device(self, node: DeviceNode) -> Device | None:
        """None while the node's driver is not loaded."""
        major = self.majors.get(node.driver)
        return None if major is None else Device(node.driver, major, node.minor, path_of(node))

    def devices(self, nodes: Iterable[DeviceNode]) -> list[Device]:
        return [device for node in nodes if (device := self.device(node))]

    @cached
    def absent_instances(self) -> frozenset[DeviceNode]:
        """The capabilities that no MIG instance has now. A GPU that is not initialized does not say."""
        return frozenset(
            DeviceNode(Driver.CAPS, minor)
            for name, minor in (self.mig_minors.items() if self.mig_instances else ())
            if name.partition("/")[0] in self.mig_instances
            if name.removesuffix("/access") not in self.mig_instances
        )

    def numbered(self, numbers: Iterable[Number]) -> list[Device]:
        """The devices that have these numbers now."""
        drivers = {major: driver for driver, major in self.majors.items()}
        found = (DeviceNode(drivers[major], minor) for major, minor in numbers if major in drivers)
        return self.devices(filter(exists, found))

    def capabilities_of(self, gpu_minors: Iterable[int]) -> set[DeviceNode]:
        """The capability of every MIG instance that these GPUs could have."""
        prefixes = tuple(f"gpu{minor}/" for minor in gpu_minors)
        return {
            DeviceNode(Driver.CAPS, n) for name, n in self.mig_minors.items() if name.startswith(prefixes)
        }

    def by_minor(self, minor: int) -> Gpu | None:
        return next((gpu for gpu in self.gpus if gpu.minor == minor), None)

    def by_index(self, index: int) -> Gpu | None:
        """NVML's index. Without NVML it is the place in PCI order, which NVML normally follows."""
        if self.nvml:
            return next((self.by_minor(minor) for i, minor, _ in self.nvml.indices if i == index), None)
        # An unreadable GPU still takes up an index, so that the other GPUs' indices do not shift.
        usable = {gpu.address: gpu for gpu in self.gpus if not gpu.excluded}
        order = sorted([*usable, *(gpu.address for gpu in self.unreadable)])
        return usable.get(order[index]) if index < len(order) else None

    def uuid_of(self, gpu: Gpu) -> str:
        known = self.nvml.indices if self.nvml else ()
        return gpu.uuid or next((uuid for _, minor, uuid in known if minor == gpu.minor), "")
