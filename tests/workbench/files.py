"""The files of a node: the driver's, the kubelet's and a runtime's."""

import json
import os
import shutil
import stat
from pathlib import Path

# The tests take these from here, with a node's other files.
from tests.support.checkpoint import checkpoint, cri_annotations, entry, response  # noqa: F401
from tests.support.engines import HOOK
from tests.support.guest.protobuf import field  # noqa: F401

# By minor. PCI order is 2, 0, 3, 1, so no index equals its minor.
UUIDS = [f"GPU-{minor}a1b2c3d-0000-4000-8000-00000000000{minor}" for minor in range(4)]
BUSES = ["0000:3d:00.0", "0000:b2:00.0", "0000:1a:00.0", "0000:89:00.0"]
MAJORS = {"nvidia-uvm": 508, "nvidia-caps": 511, "nvidia-caps-imex-channels": 234, "nvidia-nvswitch": 509}
MAJORS |= {"nvidia-fs": 240, "gdrdrv": 241}
CONTROL, UVM, UVM_TOOLS = "195:255", "508:0", "508:1"


def with_companions(*minors, uvm=508):
    return {*(f"195:{minor}" for minor in minors), CONTROL, f"{uvm}:0", f"{uvm}:1"}


def cap_minor(gpu, instance, compute=None):
    return 3 + 135 * gpu + 9 * instance + (0 if compute is None else compute + 1)


# The capabilities of two MIG instances on the GPU with minor 1.
INSTANCES = [cap_minor(1, *place) for place in ((7,), (7, 1), (2,), (2, 0))]


def write(path, content):
    """By rename, as the kubelet does."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(".draft")
    draft.write_bytes(content if isinstance(content, bytes) else content.encode())
    draft.replace(path)


def register(proc, majors):
    lines = "".join(f"{major:3} {name}\n" for name, major in majors.items())
    write(proc / "devices", f"Character devices:\n  1 mem\n136 pts\n{lines}\nBlock devices:\n  7 loop\n")


def load_driver(proc, majors=MAJORS, uuids=UUIDS):
    for minor, (uuid, bus) in enumerate(zip(uuids, BUSES, strict=True)):
        text = (
            f"Model: \t\t Stand-in\nGPU UUID: \t {uuid}\nBus Location: \t {bus}\nDevice Minor: \t {minor}\n"
        )
        write(proc / f"driver/nvidia/gpus/{bus}/information", text)
    write(proc / "driver/nvidia/version", "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue\n")
    table = ["config 1", "monitor 2"]
    for gpu in range(4):
        for instance in range(15):
            table.append(f"gpu{gpu}/gi{instance}/access {cap_minor(gpu, instance)}")
            table += [f"gpu{gpu}/gi{instance}/ci{c}/access {cap_minor(gpu, instance, c)}" for c in range(8)]
    write(proc / "driver/nvidia-caps/mig-minors", "\n".join(table) + "\n")
    register(proc, {"nvidia": 195, **majors})


def set_mig_instances(proc, gpu, *instances):
    """Each is a GPU instance and its compute instance. The driver lists those that exist."""
    top = proc / f"driver/nvidia/capabilities/gpu{gpu}/mig"
    top.mkdir(parents=True, exist_ok=True)
    for folder in top.iterdir():
        shutil.rmtree(folder)
    for instance, compute in instances:
        for place in (f"gi{instance}", f"gi{instance}/ci{compute}"):
            write(top / place / "access", "")


def remove_gpu(proc, minor):
    shutil.rmtree(proc / f"driver/nvidia/gpus/{BUSES[minor]}")


def unload_driver(proc):
    shutil.rmtree(proc / "driver")
    register(proc, {})


def make_node(path, number, kind="c"):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    mode = stat.S_IFCHR if kind == "c" else stat.S_IFBLK
    os.mknod(path, mode | 0o600, os.makedev(*map(int, number.split(":"))))


def spec(
    cgroup="",
    env=(),
    hook=False,
    hook_args=(),
    hook_stage="prestart",
    devices=None,
    rules=(),
    mounts=(),
    annotations=None,
    caps=(),
    access="rwm",
):
    """A config.json. `devices` maps a path in the container to "MAJOR:MINOR"."""
    numbers = {path: [*map(int, number.split(":"))] for path, number in (devices or {}).items()}
    nodes = [{"path": path, "type": "c", "major": a, "minor": b} for path, (a, b) in numbers.items()]
    allowed = [
        {"allow": True, "type": "c", "major": a, "minor": b, "access": access} for a, b in numbers.values()
    ]
    return json.dumps(
        {
            "process": {"env": ["PATH=/bin", *env], "capabilities": {"bounding": ["CAP_MKNOD", *caps]}},
            "mounts": [
                {"destination": target, "source": source, "type": "bind"} for source, target in mounts
            ],
            "hooks": {hook_stage: [{"path": HOOK if hook is True else hook, "args": hook_args}]}
            if hook
            else None,
            "annotations": annotations or {},
            "linux": {
                "cgroupsPath": cgroup,
                "devices": nodes,
                "resources": {"devices": [{"allow": False, "access": "rwm"}, *allowed, *rules]},
            },
        }
    )
