#!/usr/bin/python3 -IS
"""A stand-in for the kernel driver: its procfs files and its nodes. No open ever succeeds.

    driver.py load [UVM_MAJOR [mig] [peripherals]]    also moves the major of a loaded driver
    driver.py unload

The rig has mounted plain files over /proc/devices and /proc/misc, and a plain directory over /proc/driver.
"""

import collections
import glob
import os
import shutil
import stat
import subprocess
import sys

VERSION = "550.54.15"
UVM_MAJOR, IMEX_MAJOR, CAPS_MAJOR, DRM_MAJOR, VERBS_MAJOR = 508, 509, 511, 226, 231
PROC = "/proc/driver/nvidia"
MIG_MINORS = "/proc/driver/nvidia-caps/mig-minors"
PCI = "/sys/bus/pci/devices"
# The mock NVML reads its answers from this file.
NVML_TABLE = "/run/rig/nvml"


def capability_names(minor):
    """A GPU has room for 15 GPU instances, and each of those for 8 compute instances."""
    for gi in range(15):
        yield f"gpu{minor}/gi{gi}/access"
        yield from (f"gpu{minor}/gi{gi}/ci{ci}/access" for ci in range(8))


def capability_minor(minor, gi, ci=-1):
    return 3 + (minor * 15 + gi) * 9 + ci + 1


class Gpu(collections.namedtuple("Gpu", "index minor bus uuid")):
    @property
    def path(self):
        return f"/dev/nvidia{self.minor}"

    @property
    def number(self):
        return f"195:{self.minor}"

    @property
    def drm(self):
        """Maps the names of its DRM nodes to their numbers."""
        minors = {f"card{self.index}": self.index, f"renderD{128 + self.index}": 128 + self.index}
        return {name: f"{DRM_MAJOR}:{minor}" for name, minor in minors.items()}


class Instance(collections.namedtuple("Instance", "gpu slot gi ci uuid")):
    """A MIG device."""

    @property
    def index(self):
        return f"{self.gpu.index}:{self.slot}"

    @property
    def files(self):
        """Maps its two files under `capabilities` to their minors."""
        folder = f"gpu{self.gpu.minor}/mig/gi{self.gi}"
        return {
            f"{folder}/access": capability_minor(self.gpu.minor, self.gi),
            f"{folder}/ci{self.ci}/access": capability_minor(self.gpu.minor, self.gi, self.ci),
        }

    @property
    def capabilities(self):
        return {f"{CAPS_MAJOR}:{minor}" for minor in self.files.values()}


# No index equals its minor, so mixing the two up always names the wrong GPU.
GPUS = (
    Gpu(0, 2, "0000:1a:00.0", "GPU-5b0e7a10-93c2-4d6f-8e11-a0c4f27d6b00"),
    Gpu(1, 0, "0000:3d:00.0", "GPU-e84d21c7-0f5a-4b38-9c72-1d6e3a9f4c11"),
    Gpu(2, 3, "0000:89:00.0", "GPU-17a9c6f3-6e04-42bd-b5d8-7f20c81e5a22"),
    Gpu(3, 1, "0000:b2:00.0", "GPU-9cf35b48-d271-4e90-a3b6-48e5d0b79f33"),
)
INSTANCES = (
    Instance(GPUS[3], 0, 1, 0, "MIG-3f6c1d82-7a45-5b09-9e13-c28d40a7f101"),
    Instance(GPUS[3], 1, 2, 0, "MIG-b04e97a3-21d8-5c76-8f52-6a1be3c95d02"),
)
CONTROL, MODESET, UVM, UVM_TOOLS = "195:255", "195:254", f"{UVM_MAJOR}:0", f"{UVM_MAJOR}:1"
MIG_CONFIG, MIG_MONITOR = f"{CAPS_MAJOR}:1", f"{CAPS_MAJOR}:2"
IMEX_CHANNELS = (f"{IMEX_MAJOR}:0", f"{IMEX_MAJOR}:1")
VERBS, RDMA_CM = f"{VERBS_MAJOR}:192", "10:58"
OTHER_DRIVERS = {"drm": DRM_MAJOR, "infiniband_verbs": VERBS_MAJOR}


def write(path, text):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w") as file:
        file.write(text)


def register(majors):
    with open("/proc/devices") as file:
        characters, blocks = file.read().split("\n\n")
    lines = [
        line for line in characters.splitlines() if "nvidia" not in line and line.split()[1] not in majors
    ]
    lines += [f"{major:3} {name}" for name, major in majors.items()]
    write("/proc/devices", "\n".join(lines) + "\n\n" + blocks)


def remove_nodes():
    for path in glob.glob("/dev/nvidia*"):
        (shutil.rmtree if os.path.isdir(path) else os.unlink)(path)


def make_nodes(nodes):
    os.umask(0)
    for path, number in nodes.items():
        os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
        if not os.path.exists(path):
            os.mknod(path, stat.S_IFCHR | 0o666, os.makedev(*map(int, number.split(":"))))


def describe_gpus(instances):
    build = "Tue Mar  5 22:23:56 UTC 2024"
    write(f"{PROC}/version", f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {VERSION}  {build}\n")
    write(f"{PROC}/params", "ModifyDeviceFiles: 0\nDeviceFileUID: 0\nDeviceFileGID: 0\nDeviceFileMode: 438\n")
    for gpu in GPUS:
        write(
            f"{PROC}/gpus/{gpu.bus}/information",
            f"Model: \t\t Stand-in GPU\nIRQ:   \t\t {40 + gpu.index}\nGPU UUID: \t {gpu.uuid}\n"
            f"Bus Type: \t PCIe\nBus Location: \t {gpu.bus}\nDevice Minor: \t {gpu.minor}\n"
            "GPU Excluded:\t No\n",
        )
    # The table is the same on every node, with or without MIG.
    names = ["config", "monitor", *(name for minor in range(32) for name in capability_names(minor))]
    write(MIG_MINORS, "".join(f"{name} {minor}\n" for minor, name in enumerate(names, 1)))
    rows = [f"{gpu.uuid} {gpu.bus} {gpu.minor} -1 {gpu.index} 0 0\n" for gpu in GPUS]
    rows += [f"{i.uuid} {i.gpu.bus} {i.gpu.minor} {i.gpu.index} {i.slot} {i.gi} {i.ci}\n" for i in instances]
    write(NVML_TABLE, "".join(rows))


def add_mig():
    """Every GPU is capable of MIG, and one has it switched on."""
    for gpu in GPUS:
        os.makedirs(f"{PROC}/capabilities/gpu{gpu.minor}/mig", exist_ok=True)
    files = {"mig/config": 1, "mig/monitor": 2}
    for instance in INSTANCES:
        files |= instance.files
    for name, minor in files.items():
        text = f"DeviceFileMinor: {minor}\nDeviceFileMode: 292\nDeviceFileModify: 0\n"
        write(f"{PROC}/capabilities/{name}", text)
    make_nodes({f"/dev/nvidia-caps/nvidia-cap{minor}": f"{CAPS_MAJOR}:{minor}" for minor in files.values()})


def add_peripherals():
    """IMEX channels, each GPU's DRM nodes, and an InfiniBand adapter."""
    nodes = {f"/dev/nvidia-caps-imex-channels/channel{n}": number for n, number in enumerate(IMEX_CHANNELS)}
    nodes |= {"/dev/infiniband/uverbs0": VERBS, "/dev/infiniband/rdma_cm": RDMA_CM}
    if not os.path.ismount(PCI):
        subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", PCI], check=True)
    for gpu in GPUS:
        for name, number in gpu.drm.items():
            os.makedirs(f"{PCI}/{gpu.bus}/drm/{name}", exist_ok=True)
            nodes[f"/dev/dri/{name}"] = number
    write("/proc/misc", f"{RDMA_CM.partition(':')[2]:>3} rdma_cm\n")
    make_nodes(nodes)


def load(uvm_major=UVM_MAJOR, *features):
    majors = dict.fromkeys(("nvidia", "nvidia-modeset", "nvidiactl"), 195)
    majors |= {"nvidia-uvm": int(uvm_major), "nvidia-caps": CAPS_MAJOR}
    if "peripherals" in features:
        majors |= {"nvidia-caps-imex-channels": IMEX_MAJOR, **OTHER_DRIVERS}
    describe_gpus(INSTANCES if "mig" in features else ())
    register(majors)
    remove_nodes()
    shared = {
        "/dev/nvidiactl": CONTROL,
        "/dev/nvidia-modeset": MODESET,
        "/dev/nvidia-uvm": f"{uvm_major}:0",
        "/dev/nvidia-uvm-tools": f"{uvm_major}:1",
    }
    make_nodes({gpu.path: gpu.number for gpu in GPUS} | shared)
    if "mig" in features:
        add_mig()
    if "peripherals" in features:
        add_peripherals()


def unload():
    remove_nodes()
    register({})
    write(NVML_TABLE, "")
    for folder in (PROC, os.path.dirname(MIG_MINORS)):
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    if not os.path.isfile("/run/rig/devices"):
        sys.exit("this would replace real device nodes: run it only inside a rig")
    {"load": load, "unload": unload}[sys.argv[1]](*sys.argv[2:])
