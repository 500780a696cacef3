#!/usr/bin/python3 -IS
"""A stand-in for nvidia-container-runtime: edits the bundle, then becomes runc.

It adds the hook, and puts in the spec those devices that the hook does not handle.
"""

import glob
import json
import os
import sys

sys.path.insert(0, "/opt/rig")

from standins.request import VARIABLE, Request
from standins.system import gpus_in_pci_order, number_of, read

HOOK = "/usr/bin/nvidia-container-runtime-hook"
HOOK_NAMES = (os.path.basename(HOOK), "nvidia-container-toolkit")
SWITCHES = {
    "NVIDIA_GDS": ["/dev/nvidia-fs*"],
    "NVIDIA_MOFED": ["/dev/infiniband/uverbs*", "/dev/infiniband/rdma_cm"],
    "NVIDIA_NVSWITCH": ["/dev/nvidia-nvswitch*"],
    "NVIDIA_GDRCOPY": ["/dev/gdrdrv"],
}


def drm_nodes(names):
    for gpu in gpus_in_pci_order():
        # Here the real runtime takes a bare number for a minor, although its hook takes it for an index.
        if {"all", gpu["Device Minor"], gpu.get("GPU UUID"), gpu["Bus Location"]} & set(names):
            for path in sorted(glob.glob(f"/sys/bus/pci/devices/{gpu['Bus Location']}/drm/*")):
                yield f"/dev/dri/{os.path.basename(path)}"


def extra_nodes(request):
    """Only the variable counts here, and the hardened setting does not."""
    names = request.listed(VARIABLE)
    if names is None:
        return
    if {"all", "graphics", "display"} & set(request.env.get("NVIDIA_DRIVER_CAPABILITIES", "").split(",")):
        yield from drm_nodes(names)
    for variable, patterns in SWITCHES.items():
        if request.env.get(variable) == "enabled":
            yield from (node for pattern in patterns for node in sorted(glob.glob(pattern)))


def add_device(linux, node):
    major, minor = number_of(node)
    device = {"type": "c", "major": major, "minor": minor}
    others = [other for other in linux.get("devices", []) if other["path"] != node]
    linux["devices"] = [*others, {"path": node, **device}]
    rules = linux.setdefault("resources", {}).setdefault("devices", [])
    rules.append({"allow": True, **device, "access": "rwm"})


def edit(bundle):
    path = os.path.join(bundle, "config.json")
    spec = json.loads(read(path))
    prestart = spec.setdefault("hooks", {}).setdefault("prestart", [])
    if all(os.path.basename(hook["path"]) not in HOOK_NAMES for hook in prestart):
        prestart.append({"path": HOOK, "args": [os.path.basename(HOOK), "prestart"]})
    for node in extra_nodes(Request(spec, {})):
        add_device(spec["linux"], node)
    with open(path, "w") as file:
        json.dump(spec, file)


def main(arguments):
    if "create" in arguments:
        edit(arguments[arguments.index("--bundle") + 1] if "--bundle" in arguments else ".")
    os.execvp("runc", ["runc", *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
