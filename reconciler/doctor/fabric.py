"""Finds NVSwitches that the fabric manager has not set up. nvidia-smi then works, and CUDA does not."""

import glob
import os
from collections.abc import Iterator

from reconciler.base.text import first_of
from reconciler.config import Paths
from reconciler.core.findings import Code, Finding
from reconciler.core.inventory import NvmlFacts
from reconciler.core.platforms import Platform
from reconciler.sources import process

_IN_PROGRESS, _COMPLETED = 2, 3  # of nvmlGpuFabricState_t
_MANAGER = "nv-fabricmanage"  # the kernel cuts a name at 15 characters
_EFFECT = "so CUDA fails with error 802 (system not yet initialized)"
_MAX_NAMED = 8


def has_switches(paths: Paths) -> bool:
    """The driver has a major for NVSwitches on every node, so only its list of them tells."""
    return bool(glob.glob("driver/nvidia-nvswitch/devices/*", root_dir=paths.proc))


def fabric_faults(paths: Paths, platform: Platform, nvml: NvmlFacts | None) -> Iterator[Finding]:
    """From Hopper on, each GPU tells its own state, wherever the switches and their manager are."""
    states = dict(nvml.fabric if nvml else ())
    if waiting := [f"/dev/nvidia{minor}" for minor in sorted(states) if states[minor] == _IN_PROGRESS]:
        yield Code.FABRIC_MANAGER(
            f"the fabric manager has not registered {first_of(waiting, _MAX_NAMED)}, {_EFFECT}"
        )
    # A guest cannot see its host's processes.
    elif _COMPLETED not in states.values() and platform != Platform.GUEST and _lacks_manager(paths):
        yield Code.FABRIC_MANAGER(f"this node has NVSwitches, but no fabric manager is running, {_EFFECT}")


def _lacks_manager(paths: Paths) -> bool:
    if not has_switches(paths):
        return False
    try:
        running = (process.read(paths.proc, int(pid)) for pid in os.listdir(paths.proc) if pid.isdecimal())
        return not any(each and each.name == _MANAGER and not each.is_zombie for each in running)
    except OSError:
        return False  # it may be the process that we could not read
