"""Finds a CUDA_VISIBLE_DEVICES that hides a container's GPUs from CUDA, while nvidia-smi still lists them.

CUDA numbers the GPUs that it can open from 0, and ends the list at the first entry that is not one of them
(the CUDA Programming Guide, "CUDA Environment Variables"). It reads an index as strtoul does, and sees
nothing if a GPU is named twice (`_parse_visible_devices` in PyTorch follows it in both).
"""

import re
from collections.abc import Set

from reconciler.core import ids, nodes
from reconciler.core.findings import Code, Finding
from reconciler.core.inventory import Inventory
from reconciler.core.nodes import DeviceNode

_INDEX = re.compile(r"[+-]?[0-9]+")
_MAX_SHOWN = 100


def hidden_gpus(owner: str, value: str, own: Set[DeviceNode], inventory: Inventory) -> Finding | None:
    """`own` has every GPU and MIG capability that the container may be able to open."""
    # A MIG device has two capabilities.
    count = max(len(nodes.gpus_among(own)), sum(map(nodes.is_instance, own)) // 2)
    seen: set[int | str] = set()
    for entry in value.lower().split(","):
        entry = entry.strip()
        index = int(match[0]) if (match := _INDEX.match(entry)) else None
        device = entry if index is None else index
        if device in seen:
            return _finding(owner, value, f"{_shown(entry)} is there twice, so CUDA sees no GPU")
        if not entry or (index or 0) < 0:  # the usual ways to end the list on purpose
            return None if seen else _finding(owner, value, "CUDA sees no GPU")._replace(severity="info")
        if not (_may_name_one(entry, own, inventory) if index is None else index < count):
            effect = f"CUDA sees {len(seen) or 'none'} of the container's {count} GPU(s)"
            cause = f"{_shown(entry)} does not name one of them"
            return _finding(owner, value, f"{effect}, because {cause}") if len(seen) < count else None
        seen.add(device)
    return None


def _may_name_one(entry: str, own: Set[DeviceNode], inventory: Inventory) -> bool:
    """The start of a UUID is enough, if it fits only one of the container's devices."""
    gpus = {gpu.minor: inventory.uuid_of(gpu) for gpu in inventory.gpus if gpu.node in own}
    if entry.startswith("gpu-"):
        is_unsure = len(gpus) < len(nodes.gpus_among(own)) or not all(gpus.values())
        return is_unsure or sum(uuid.startswith(entry) for uuid in gpus.values()) == 1
    if not (entry.startswith("mig-") and any(map(nodes.is_instance, own))):
        return False
    known = [mig.uuid for mig in inventory.nvml.mig if mig.uuid.startswith(entry)] if inventory.nvml else []
    try:
        return any(ids.resolve([uuid], inventory, set()) <= own for uuid in known or [entry])
    except ids.UnresolvedError as error:
        return error.wants_nvml and not inventory.nvml


def _finding(owner: str, value: str, effect: str) -> Finding:
    return Code.CUDA_VISIBLE_DEVICES(f"{owner} has CUDA_VISIBLE_DEVICES={_shown(value)}: {effect}")


def _shown(text: str) -> str:
    return ascii(text[:_MAX_SHOWN]) + "..." * (len(text) > _MAX_SHOWN)
