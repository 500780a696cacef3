"""Reads the inventory from procfs. That opens no GPU, so it never keeps the module from unloading."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from reconciler.base.cached import cached
from reconciler.base.errors import UnreadableError, reason
from reconciler.base.files import MIB, decode, read_bytes, read_text
from reconciler.core.devices import BLOCK, CHAR
from reconciler.core.inventory import Gpu, Inventory, Registration, UnreadableGpu

_UUID = re.compile(r"gpu-[0-9a-f-]+")
_REGISTRATION = re.compile(r"\s*([0-9]{1,4})\s+(\S+).*")
_DRIVER_NAMES = ("nvidia", "nvidia-frontend", "nvidiactl")


def read_registered(proc: str) -> tuple[Registration, ...]:
    """Quick enough for the repair path, and never waits for the driver."""
    try:
        return _parse_device_bytes(read_bytes(f"{proc}/devices", MIB))
    except OSError as error:
        raise UnreadableError(f"cannot read {proc}/devices: {reason(error)}") from error


def moved_majors(proc: str, inventory: Inventory) -> tuple[Registration, ...]:
    """The current /proc/devices entries if they differ from the inventory's. Empty if they cannot be read."""
    try:
        registered = read_registered(proc)
    except UnreadableError:
        return ()
    return () if registered == inventory.registered else registered


def read_addresses(proc: str) -> list[str]:
    folder = f"{proc}/driver/nvidia/gpus"
    try:
        return sorted(os.listdir(folder))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise UnreadableError(f"cannot read {folder}: {reason(error)}") from error


def read_gpu(proc: str, address: str) -> Gpu | UnreadableGpu:
    """May block for as long as the driver holds its lock."""
    try:
        return parse_information(address, read_text(f"{proc}/driver/nvidia/gpus/{address}/information", MIB))
    except (OSError, UnreadableError) as error:
        return UnreadableGpu(address.lower(), reason(error))


def read_mig_minors(proc: str) -> "MigMinors":
    return MigMinors(f"{proc}/driver/nvidia-caps/mig-minors")


def read_mig_instances(proc: str) -> frozenset[str]:
    """The driver has a directory for each instance that exists. See `Inventory.mig_instances`."""
    top = f"{proc}/driver/nvidia/capabilities"
    found = (glob.glob(f"gpu*/mig{below}", root_dir=top) for below in ("", "/gi*", "/gi*/ci*"))
    return frozenset(path.replace("/mig", "") for paths in found for path in paths)


def inventory_of(
    registered: tuple[Registration, ...],
    listed: Sequence[Gpu | UnreadableGpu],
    mig_minors: Mapping[str, int],
    previous: Inventory,
) -> Inventory:
    # The driver forgets a UUID when a GPU is idle or in trouble.
    is_same_load = previous.registered == registered
    known = {(gpu.address, gpu.minor): gpu.uuid for gpu in previous.gpus} if is_same_load else {}
    gpus = [gpu for gpu in listed if isinstance(gpu, Gpu)]
    return Inventory(
        loaded=bool(listed) or any(r.kind == CHAR and r.name in _DRIVER_NAMES for r in registered),
        gpus=tuple(gpu._replace(uuid=gpu.uuid or known.get((gpu.address, gpu.minor), "")) for gpu in gpus),
        registered=registered,
        mig_minors=mig_minors,
        unreadable=tuple(gpu for gpu in listed if isinstance(gpu, UnreadableGpu)),
    )


@lru_cache(maxsize=2)
def _parse_device_bytes(data: bytes) -> tuple[Registration, ...]:
    return parse_devices(decode(data))


def parse_devices(text: str) -> tuple[Registration, ...]:
    kind = 0
    found = []
    for line in text.splitlines():
        if line.startswith(("Character", "Block")):
            kind = CHAR if line.startswith("Character") else BLOCK
        elif kind and (match := _REGISTRATION.fullmatch(line)):
            found.append(Registration(kind, int(match[1]), match[2]))
    if not kind:
        raise UnreadableError("/proc/devices has no list of character devices")
    return tuple(found)


def parse_information(address: str, text: str) -> Gpu:
    fields = {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in text.splitlines())
    }
    minor = fields.get("Device Minor", "")
    if not re.fullmatch(r"[0-9]{1,3}", minor):
        raise UnreadableError(f"the driver gives no device minor for the GPU at {address}")
    uuid = fields.get("GPU UUID", "").lower()
    excluded = "Yes" in (fields.get("GPU Excluded"), fields.get("Blacklisted"))
    return Gpu(
        address.lower(), int(minor), uuid if _UUID.fullmatch(uuid) else "", fields.get("Model", ""), excluded
    )


def parse_mig_minors(text: str) -> dict[str, int]:
    return {name: int(minor) for name, minor in re.findall(r"^(\S+)\s+([0-9]{1,7})\s*$", text, re.MULTILINE)}


class MigMinors(Mapping[str, int]):
    """The static table of capability minors, as it was when this was made. Empty if it is unreadable.

    It has thousands of lines and most nodes never need it, so it is parsed on first use.
    """

    def __init__(self, path: str) -> None:
        try:
            self._text = read_text(path, MIB)
        except (OSError, UnreadableError):
            self._text = ""

    @cached
    def _table(self) -> dict[str, int]:
        return parse_mig_minors(self._text)

    def __getitem__(self, key: str) -> int:
        return self._table[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)

    def __bool__(self) -> bool:
        return bool(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MigMinors) and other._text == self._text

    def __hash__(self) -> int:
        return hash(self._text)
