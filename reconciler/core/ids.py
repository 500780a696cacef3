"""Turns the ids that plugins and users give GPUs into device nodes. An ambiguous id is an error."""

import re
from collections.abc import Iterable, Set
from enum import Enum, auto

from reconciler.core.devices import Driver
from reconciler.core.inventory import Gpu, Inventory
from reconciler.core.nodes import DeviceNode

_REPLICA = re.compile(r"(::[0-9]+|/vgpu[0-9]+)$")
_SHARE = re.compile(r"(gpu-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})-(?:_-|memory-|core-)?[0-9]+")
_INDEX = re.compile(r"([0-9]{1,4})(?::([0-9]{1,2}))?")
_MINOR = re.compile(r"nvidia([0-9]{1,3})(?:/gi([0-9]{1,2}))?")
_OLD_MIG = re.compile(r"mig-(gpu-[0-9a-f-]+)/([0-9]{1,2})/([0-9]{1,2})")
_PCI = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")

ALL, NONE, VOID, TEGRA = "all", "none", "void", "tegra"


class UnresolvedError(Exception):
    def __init__(self, message: str, *, wants_nvml: bool = False) -> None:
        super().__init__(message)
        self.wants_nvml = wants_nvml


class Numbers(Enum):
    """What a bare number is known to mean."""

    INDEX = auto()  # NVML's index, to be confirmed by what the container was given, or by NVML
    INDEX_OR_MINOR = auto()  # as INDEX, unless the container was given exactly those minors
    UNDOCUMENTED = auto()  # an index or a minor; only the GPUs that the container was given can tell


def normal(text: str) -> str:
    """An id without its case, spacing or replica number."""
    return _REPLICA.sub("", text.strip().lower())


def split(value: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(normal, value.split(",")))))


def is_number(device_id: str) -> bool:
    return bool(_INDEX.fullmatch(device_id))


def is_bare_number(device_id: str) -> bool:
    """An index or a minor, with no MIG instance after it."""
    return is_number(device_id) and ":" not in device_id


def is_mig(device_id: str) -> bool:
    return device_id.startswith("mig-") or "/gi" in device_id or (is_number(device_id) and ":" in device_id)


def is_uuid(device_id: str) -> bool:
    return device_id.startswith(("gpu-", "mig-"))


def is_nvidia(device_id: str) -> bool:
    """Whether the id has a form that no other vendor's plugin uses."""
    return device_id == TEGRA or is_uuid(device_id) or bool(_MINOR.fullmatch(device_id))


def is_well_formed(device_id: str) -> bool:
    return device_id == ALL or is_nvidia(device_id) or is_number(device_id) or bool(_PCI.fullmatch(device_id))


def shared_gpu(device_id: str) -> str | None:
    """The UUID in a HAMi, Volcano or gpushare id, which may not be the GPU that the pod got."""
    match = _SHARE.fullmatch(device_id)
    return match[1] if match else None


def is_share(text: str) -> bool:
    """Whether a plugin's id stands for a part of a GPU that other pods may use too."""
    return bool(_REPLICA.search(text.strip().lower()) or shared_gpu(normal(text)))


def names_gpu(device_id: str, gpu: Gpu) -> bool:
    """Whether it is that GPU's UUID, PCI address or device node. An index is too easily mistaken."""
    known = (gpu.uuid, gpu.address, f"nvidia{gpu.minor}", f"/dev/nvidia{gpu.minor}")
    return bool(device_id) and (_pci_address(device_id) or device_id) in known


def _pci_address(device_id: str) -> str | None:
    """In the kernel's form. nvidia-smi prints a longer domain, and lspci none."""
    match = _PCI.fullmatch(device_id)
    return match and f"{int(match[1] or '0', 16):04x}:{match[2]}"


def resolve(
    ids: Iterable[str], inventory: Inventory, given: Set[DeviceNode], numbers: Numbers = Numbers.INDEX
) -> set[DeviceNode]:
    """`given` holds the GPUs that the hook mounted or the spec allows. They tell an index from a minor."""
    nodes: set[DeviceNode] = set()
    bare = []
    for device_id in ids:
        if device_id == ALL:
            present = {gpu.node for gpu in inventory.gpus if not gpu.excluded}
            nodes |= present & given or present
        elif is_bare_number(device_id):
            bare.append(int(device_id))
        elif device_id not in (NONE, VOID, TEGRA):
            nodes |= _resolve_one(device_id, inventory)
    return nodes | _resolve_numbers(bare, inventory, given, numbers) if bare else nodes


def _resolve_numbers(
    bare: list[int], inventory: Inventory, given: Set[DeviceNode], numbers: Numbers
) -> set[DeviceNode]:
    def nodes_if_all_exist(gpus: list[Gpu | None]) -> set[DeviceNode]:
        return {gpu.node for gpu in gpus if gpu} if all(gpus) else set()

    indices = nodes_if_all_exist([inventory.by_index(number) for number in bare])
    minors = nodes_if_all_exist([inventory.by_minor(number) for number in bare])
    if indices and indices == given:
        return indices
    if minors and minors == given and numbers != Numbers.INDEX:
        return minors
    if indices and (indices <= given or not given):
        confirmed = numbers != Numbers.UNDOCUMENTED and (given or inventory.nvml)
        if confirmed or indices == minors:
            return indices
    listed = ",".join(map(str, bare))
    if not indices and not minors:
        problem = "is not a GPU of this node"
    elif given:
        problem = "does not match the GPUs that the container was given"
    else:
        problem = "could be an index or a minor, and the container's devices do not say which"
    raise UnresolvedError(f"GPU number {listed} {problem}", wants_nvml=not inventory.nvml)


def _resolve_one(device_id: str, inventory: Inventory) -> set[DeviceNode]:
    if match := _OLD_MIG.fullmatch(device_id):
        return _mig(_by_uuid(match[1], inventory), int(match[2]), int(match[3]), inventory)
    if device_id.startswith("gpu-"):
        return {_by_uuid(device_id, inventory).node}
    if match := _MINOR.fullmatch(device_id):
        if gpu := inventory.by_minor(int(match[1])):
            # GKE makes one compute instance in each GPU instance.
            return _mig(gpu, int(match[2]), 0, inventory) if match[2] else {gpu.node}
    elif address := _pci_address(device_id):
        if found := {gpu.node for gpu in inventory.gpus if gpu.address == address}:
            return found
    elif device_id.startswith("mig-") or is_number(device_id):
        return _mig_by_nvml(device_id, inventory)
    raise UnresolvedError(f"{device_id[:80]} is not a GPU of this node")


def _by_uuid(uuid: str, inventory: Inventory) -> Gpu:
    # The hook accepts the start of a UUID.
    found = [gpu for gpu in inventory.gpus if inventory.uuid_of(gpu).startswith(uuid)]
    is_a_uuid_missing = not all(map(inventory.uuid_of, inventory.gpus))
    if len(found) == 1 and (not is_a_uuid_missing or inventory.uuid_of(found[0]) == uuid):
        return found[0]
    problem = "could be more than one GPU" if found else "is not a GPU of this node"
    raise UnresolvedError(f"{uuid[:80]} {problem}", wants_nvml=is_a_uuid_missing)


def _mig_by_nvml(device_id: str, inventory: Inventory) -> set[DeviceNode]:
    if not inventory.nvml:
        raise UnresolvedError(f"the MIG device {device_id[:80]} needs NVML", wants_nvml=True)
    index_of = {minor: index for index, minor, _ in inventory.nvml.indices}
    for mig in inventory.nvml.mig:
        gpu = inventory.by_minor(mig.gpu_minor)
        if gpu and device_id in (mig.uuid, f"{index_of.get(gpu.minor)}:{mig.slot}"):
            return _mig(gpu, mig.gpu_instance, mig.compute_instance, inventory)
    raise UnresolvedError(f"{device_id[:80]} is no MIG device of this node", wants_nvml=True)


def _mig(gpu: Gpu, gpu_instance: int, compute_instance: int, inventory: Inventory) -> set[DeviceNode]:
    instance = f"gpu{gpu.minor}/gi{gpu_instance}"
    try:
        caps = [
            inventory.mig_minors[f"{name}/access"] for name in (instance, f"{instance}/ci{compute_instance}")
        ]
    except KeyError as error:
        raise UnresolvedError(f"the driver's mig-minors table has no {error.args[0]}") from error
    return {gpu.node} | {DeviceNode(Driver.CAPS, minor) for minor in caps}
