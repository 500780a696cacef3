"""Keeps the inventory current, from procfs. That opens no GPU, so it never keeps the module from unloading.

A GPU whose file hangs or fails leaves the others readable.
"""

import glob
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from reconciler.base import clock
from reconciler.base.errors import UnreadableError, reason
from reconciler.base.files import MIB, read_text
from reconciler.base.health import Health
from reconciler.base.threads import BlockingCalls
from reconciler.config import Paths
from reconciler.core.devices import BLOCK, CHAR
from reconciler.core.findings import Finding
from reconciler.core.inventory import Gpu, Inventory, Registration, UnreadableGpu
from reconciler.sources import devicenodes

_UUID = re.compile(r"gpu-[0-9a-f-]+")
_REGISTRATION = re.compile(r"\s*([0-9]{1,4})\s+(\S+).*")
_DRIVER_NAMES = ("nvidia", "nvidia-frontend", "nvidiactl")


class DriverSource:
    def __init__(self, paths: Paths, health: Health) -> None:
        self.health = health
        self.inventory = Inventory()
        self.stale_nodes: list[Finding] = []
        self.instances_listed_at = 0.0  # in seconds since boot
        self._paths = paths
        self._calls = BlockingCalls[str, Any]()

    async def refresh(self, seconds: float) -> None:
        """Reads the inventory again. If that fails, the last good one is kept."""
        proc = self._paths.proc
        addresses = await self._calls.run_one("gpus", partial(read_addresses, proc), seconds)
        if isinstance(addresses, Exception):
            self._give_up(_cause(addresses))
            return
        calls: dict[str, Callable[[], object]] = {a: partial(read_gpu, proc, a) for a in addresses}
        try:
            registered = read_registered(proc)
        except UnreadableError as error:
            self.health.down(str(error))
            return
        previous = self.inventory
        is_same_load = previous.registered == registered
        if not (is_same_load and previous.mig_minors):
            calls["mig-minors"] = partial(read_mig_minors, proc)
        calls["mig-instances"] = partial(read_mig_instances, proc)
        began = clock.since_boot()
        read = await self._calls.run(calls, seconds)
        if addresses and all(isinstance(read[address], TimeoutError) for address in addresses):
            self._give_up(_cause(TimeoutError()))
            return

        # If reading a GPU only timed out, keep what we already knew about it.
        known = {gpu.address: gpu for gpu in previous.gpus} if is_same_load else {}
        gpus: list[Gpu | UnreadableGpu] = []
        problems = []
        for address in addresses:
            gpu = read[address]
            if isinstance(gpu, Exception):
                gpu = UnreadableGpu(address.lower(), _cause(gpu))
            if isinstance(gpu, UnreadableGpu):
                problems.append(str(gpu))
            gpus.append(known.get(gpu.address, gpu) if isinstance(read[address], TimeoutError) else gpu)
        mig_minors = read.get("mig-minors", previous.mig_minors)
        if isinstance(mig_minors, Exception):
            problems.append(f"the mig-minors table cannot be read: {_cause(mig_minors)}")
            mig_minors = {}
        inventory = inventory_of(registered, gpus, mig_minors, previous)
        if isinstance(instances := read["mig-instances"], frozenset):
            inventory, self.instances_listed_at = replace(inventory, mig_instances=instances), began
        if inventory != self.inventory:
            self.inventory = inventory
        self.refresh_majors()  # a major may have changed while we waited for a GPU
        self.health.report("; ".join(problems))

    async def check_nodes(self, seconds: float) -> None:
        """Looks for stale host nodes. It uses a thread, because the driver root's file system may hang."""
        stale = devicenodes.stale_on_host(self._paths, self.inventory)
        found = await self._calls.run_one("nodes", lambda: list(stale), seconds)
        self.stale_nodes = [] if isinstance(found, Exception) else found

    def _give_up(self, why: str) -> None:
        self.refresh_majors()
        self.health.down(why)

    def refresh_majors(self) -> None:
        """Reads only /proc/devices, which never waits for the driver."""
        if moved := moved_majors(self._paths.proc, self.inventory):
            self.inventory = replace(self.inventory, registered=moved)


def _cause(error: Exception) -> str:
    return "reading the driver's procfs files timed out" if isinstance(error, TimeoutError) else reason(error)


def read_registered(proc: str) -> tuple[Registration, ...]:
    """Quick enough for the repair path, and never waits for the driver."""
    try:
        return parse_devices(read_text(f"{proc}/devices", MIB))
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


def read_mig_minors(proc: str) -> dict[str, int]:
    """The static table of capability minors. Empty if it is unreadable."""
    try:
        return parse_mig_minors(read_text(f"{proc}/driver/nvidia-caps/mig-minors", MIB))
    except (OSError, UnreadableError):
        return {}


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
def parse_devices(text: str) -> tuple[Registration, ...]:
    """Cached, because each repair reads the file again."""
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
