"""The names of NVIDIA's device nodes."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from reconciler.core.devices import (
    ANY,
    CHAR,
    FIXED_MAJORS,
    OTHER_MINOR,
    Driver,
    Request,
)

_NUMBERED = {
    Driver.GPU: "nvidia",
    Driver.CAPS: "nvidia-caps/nvidia-cap",
    Driver.IMEX: "nvidia-caps-imex-channels/channel",
    Driver.NVSWITCH: "nvidia-nvswitch",
    Driver.FS: "nvidia-fs",
    Driver.DRM: "dri/card",
}
_RENDER = "dri/renderD"
_STEMS = {stem: driver for driver, stem in _NUMBERED.items()} | {_RENDER: Driver.DRM}

_NUMBER = re.compile(r"(\D+)([0-9]{1,7})")
_TEGRA = re.compile(r"/dev/(nvhost-[\w.-]+|nvmap|nvgpu/[\w./-]+|nvsciipc|host1x-fence|tegra[\w.-]+)")


class DeviceNode(NamedTuple):
    """A device identified by driver and minor, which stay the same when a dynamic major changes."""

    driver: Driver
    minor: int


CONTROL = DeviceNode(Driver.GPU, 255)
MODESET = DeviceNode(Driver.GPU, 254)
UVM = DeviceNode(Driver.UVM, 0)
UVM_TOOLS = DeviceNode(Driver.UVM, 1)
MIG_CONFIG = DeviceNode(Driver.CAPS, 1)
MIG_MONITOR = DeviceNode(Driver.CAPS, 2)
ALL_CAPS = DeviceNode(Driver.CAPS, ANY)  # the directory /dev/nvidia-caps

OPEN_CONTROL = Request(CHAR, FIXED_MAJORS[Driver.GPU], CONTROL.minor)
OPEN_ANY_GPU = OPEN_CONTROL._replace(minor=OTHER_MINOR)  # only a wildcard allows this

COMPANIONS = (CONTROL, MODESET, UVM, UVM_TOOLS)

NAMED = {
    "nvidiactl": CONTROL,
    "nvidia-modeset": MODESET,
    "nvidia-uvm": UVM,
    "nvidia-uvm-tools": UVM_TOOLS,
    "nvidia-nvswitchctl": DeviceNode(Driver.NVSWITCH, 255),
    "nvidia-nvlink": DeviceNode(Driver.NVLINK, 0),
    "gdrdrv": DeviceNode(Driver.GDRDRV, 0),
}
_NAMES = {node: name for name, node in NAMED.items()} | {ALL_CAPS: "nvidia-caps"}


def node_at(path: str) -> DeviceNode | None:
    """The node that a path names, under /dev or under a driver root's /dev."""
    _, found, name = path.rpartition("/dev/")
    if not found:
        return None
    if (match := _NUMBER.fullmatch(name)) and match[1] in _STEMS:
        return DeviceNode(_STEMS[match[1]], int(match[2]))
    return NAMED.get(name)


def path_of(node: DeviceNode) -> str:
    if node in _NAMES:
        return f"/dev/{_NAMES[node]}"
    stem = _RENDER if node.driver == Driver.DRM and node.minor >= 128 else _NUMBERED[node.driver]
    return f"/dev/{stem}{node.minor}"


def exists(node: DeviceNode) -> bool:
    """Whether its driver has a node with that minor."""
    return node.minor != ANY and (node in _NAMES or node.driver in _NUMBERED)


def is_gpu(node: DeviceNode) -> bool:
    return node.driver == Driver.GPU and node.minor < MODESET.minor


def gpu_minors(numbers: Iterable[str]) -> list[int]:
    """The GPUs among device numbers such as "195:0"."""
    pairs = (number.partition(":") for number in numbers)
    minors = (int(minor) for major, _, minor in pairs if major == str(FIXED_MAJORS[Driver.GPU]))
    return [minor for minor in minors if is_gpu(DeviceNode(Driver.GPU, minor))]


def is_instance(node: DeviceNode) -> bool:
    """A capability of a MIG GPU instance or compute instance."""
    return node.driver == Driver.CAPS and node.minor > MIG_MONITOR.minor


def is_exclusive(node: DeviceNode) -> bool:
    """Whether it is a GPU or a MIG instance, which tenants must not share."""
    return is_gpu(node) or is_instance(node)


def gpus_among(found: Iterable[DeviceNode]) -> set[DeviceNode]:
    return set(filter(is_gpu, found))


def is_tegra(path: str) -> bool:
    return bool(_TEGRA.fullmatch(path))
