"""Reads GPU allocations from the kubelet's device checkpoint.

We do not verify its Checksum, which is a hash of Go values and not of the file's bytes (VerifyChecksum in
the kubelet's devicemanager/checkpoint). Its AllocResp is protobuf whose fields are all strings, so a little
of the wire format is enough to read it.
"""

import base64
from collections.abc import Iterator

from pydantic import field_validator

from reconciler.base.errors import UnreadableError, reason
from reconciler.base.files import MIB, Document, Items, parse_json
from reconciler.core import ids, nodes
from reconciler.core.container import Allocation
from reconciler.sources.pods import normal_uid

LIMIT = 64 * MIB

VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
LIST_DIRECTORY = "/var/run/nvidia-container-devices"

_ENVS, _MOUNTS, _DEVICES, _ANNOTATIONS, _CDI_DEVICES = range(1, 6)

MAX_FIELDS = 100_000

_VARINT, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Allocations(dict[tuple[str, str], tuple[Allocation, ...]]):
    """By pod UID and container name."""

    def __init__(self) -> None:
        super().__init__()
        self.exclusive_ids: set[str] = set()  # those that the plugin hands out whole, and not as replicas


class _Entry(Document):
    PodUID: str
    ContainerName: str
    ResourceName: str
    DeviceIDs: Items[str]
    AllocResp: str | None = None

    @field_validator("DeviceIDs", mode="before")
    @classmethod
    def _flatten(cls, value: object) -> object:
        """From Kubernetes 1.20 the ids are grouped by NUMA node."""
        if isinstance(value, dict) and all(isinstance(group, list | None) for group in value.values()):
            return [device_id for group in value.values() for device_id in group or ()]
        return [] if value is None else value


class _Data(Document):
    PodDeviceEntries: Items[_Entry] | None


class _Checkpoint(Document):
    Data: _Data


def parse(text: str) -> Allocations:
    """The allocations that concern NVIDIA GPUs."""
    found = Allocations()
    for entry in parse_json(_Checkpoint, text).Data.PodDeviceEntries or ():
        if allocation := _allocation(entry):
            key = normal_uid(entry.PodUID), entry.ContainerName.strip()
            found[key] = (*found.get(key, ()), allocation)
            if not any(map(ids.is_share, entry.DeviceIDs)):
                found.exclusive_ids.update(allocation.device_ids)
    return found


def _allocation(entry: _Entry) -> Allocation | None:
    resource = entry.ResourceName.strip().lower()
    broken, listed, paths = "", None, list[str]()
    try:
        listed, paths = _response(base64.b64decode("".join((entry.AllocResp or "").split()), validate=True))
    except (ValueError, UnreadableError) as error:
        broken = reason(error)
    # Any plugin may use numbers as ids, so only the resource name says that they are GPUs.
    numbers_are_gpus = resource.startswith(("nvidia.com/gpu", "nvidia.com/mig", "aliyun.com/gpu"))
    if any("/vfio/" in path for path in paths):
        numbers_are_gpus = False  # the GPU is passed to a virtual machine, and the pod does not open it
    # A plugin that shares GPUs can list an id for each MiB of memory. We keep one for each GPU.
    device_ids = {
        f"{uuid}-0" if (uuid := ids.shared_gpu(device_id)) else device_id
        for device_id in map(ids.normal, entry.DeviceIDs)
        if ids.is_nvidia(device_id) or (numbers_are_gpus and ids.is_number(device_id))
    }
    paths = [path for path in paths if nodes.node_at(path)]
    if device_ids or listed is not None or any("/nvidia" in path for path in paths):
        return Allocation(resource, tuple(sorted(device_ids)), listed, tuple(paths), broken)
    return None


def _response(data: bytes) -> tuple[tuple[str, ...] | None, list[str]]:
    """The GPU ids in a ContainerAllocateResponse, by any list strategy, and its host device paths."""
    listed: list[str] = []
    paths = []
    for number, content in protobuf_fields(data):
        if not _ENVS <= number <= _CDI_DEVICES:
            continue
        part = protobuf_strings(content)
        first, second = part.get(1, ""), part.get(2, "")
        if number == _ENVS and first == VISIBLE_DEVICES and second != LIST_DIRECTORY:
            listed += ids.split(second)
        elif number == _MOUNTS:
            listed += listed_by_mount(first)
        elif number == _DEVICES and {"r", "w"} <= set(part.get(3, "")):
            paths.append(second)
        elif number == _ANNOTATIONS and first.startswith("cdi.k8s.io/"):
            listed += _cdi_ids(second)
        elif number == _CDI_DEVICES:
            listed += _cdi_ids(first)
    return tuple(sorted(set(listed) - {ids.VOID})) or None, paths


def listed_by_mount(destination: str) -> Iterator[str]:
    """The GPU id that a mount under the list directory stands for, if any."""
    name = destination.removeprefix(f"{LIST_DIRECTORY}/")
    if name.startswith("cdi/"):
        yield from _cdi_ids("=".join(name.removeprefix("cdi/").rsplit("/", 1)))
    elif name != destination and not name.startswith("imex/"):
        yield ids.normal(name)


def _cdi_ids(names: str) -> Iterator[str]:
    for name in names.split(","):
        kind, _, device_id = name.strip().partition("=")
        if kind.endswith("nvidia.com/gpu"):
            yield ids.normal(device_id)


def protobuf_fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    """The length-delimited protobuf_fields, as (number, content). Others are skipped."""
    position = 0
    for _ in range(MAX_FIELDS):
        if position == len(data):
            return
        tag, position = _varint(data, position)
        wire_type = tag & 7
        if wire_type == _VARINT:
            _, position = _varint(data, position)
            continue
        if wire_type == _BYTES:
            size, position = _varint(data, position)
        elif wire_type in _FIXED_SIZES:
            size = _FIXED_SIZES[wire_type]
        else:
            raise UnreadableError(f"protobuf wire type {wire_type} is not supported")
        if position + size > len(data):
            raise UnreadableError("a protobuf field is cut short")
        if wire_type == _BYTES:
            yield tag >> 3, data[position : position + size]
        position += size
    raise UnreadableError(f"a protobuf message has over {MAX_FIELDS} protobuf_fields")


def protobuf_strings(data: bytes) -> dict[int, str]:
    return {number: content.decode(errors="replace") for number, content in protobuf_fields(data)}


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise UnreadableError("a protobuf number is cut short or too long")
