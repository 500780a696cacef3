#!/usr/bin/python3 -IS
"""A stand-in for the kernel driver: its procfs files and its nodes. No open ever succeeds.

    driver.py load [UVM_MAJOR]    also moves the major of a loaded driver
    driver.py unload

The rig has mounted a plain file over /proc/devices and a plain directory over /proc/driver.
"""

import collections
import glob
import os
import shutil
import stat
import sys

UVM_MAJOR = 508
CAPS_MAJOR = 511


class Gpu(collections.namedtuple("Gpu", "index minor bus uuid")):
    @property
    def path(self):
        return f"/dev/nvidia{self.minor}"

    @property
    def number(self):
        return f"195:{self.minor}"


# No index equals its minor, so mixing the two up always names the wrong GPU.
GPUS = (
    Gpu(0, 2, "0000:1a:00.0", "GPU-5b0e7a10-93c2-4d6f-8e11-a0c4f27d6b00"),
    Gpu(1, 0, "0000:3d:00.0", "GPU-e84d21c7-0f5a-4b38-9c72-1d6e3a9f4c11"),
    Gpu(2, 3, "0000:89:00.0", "GPU-17a9c6f3-6e04-42bd-b5d8-7f20c81e5a22"),
    Gpu(3, 1, "0000:b2:00.0", "GPU-9cf35b48-d271-4e90-a3b6-48e5d0b79f33"),
)
CONTROL, MODESET, UVM, UVM_TOOLS = "195:255", "195:254", f"{UVM_MAJOR}:0", f"{UVM_MAJOR}:1"


def write(path, text):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w") as file:
        file.write(text)


def register(majors):
    with open("/proc/devices") as file:
        characters, blocks = file.read().split("\n\n")
    lines = [line for line in characters.splitlines() if "nvidia" not in line]
    lines += [f"{major:3} {name}" for name, major in majors.items()]
    write("/proc/devices", "\n".join(lines) + "\n\n" + blocks)


def remove_nodes():
    for path in glob.glob("/dev/nvidia*"):
        if not os.path.isdir(path):
            os.unlink(path)


def load(uvm_major=UVM_MAJOR):
    write(
        "/proc/driver/nvidia/version",
        "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5 22:23:56 UTC 2024\n",
    )
    for gpu in GPUS:
        write(
            f"/proc/driver/nvidia/gpus/{gpu.bus}/information",
            f"Model: \t\t Stand-in GPU\nIRQ:   \t\t {40 + gpu.index}\nGPU UUID: \t {gpu.uuid}\n"
            f"Bus Type: \t PCIe\nBus Location: \t {gpu.bus}\nDevice Minor: \t {gpu.minor}\n"
            "GPU Excluded:\t No\n",
        )
    fixed = dict.fromkeys(("nvidia", "nvidia-modeset", "nvidiactl"), 195)
    register({**fixed, "nvidia-uvm": uvm_major, "nvidia-caps": CAPS_MAJOR})
    nodes = {gpu.path: (195, gpu.minor) for gpu in GPUS} | {
        "/dev/nvidiactl": (195, 255),
        "/dev/nvidia-modeset": (195, 254),
        "/dev/nvidia-uvm": (uvm_major, 0),
        "/dev/nvidia-uvm-tools": (uvm_major, 1),
    }
    remove_nodes()
    os.umask(0)
    for path, number in nodes.items():
        os.mknod(path, stat.S_IFCHR | 0o666, os.makedev(*number))


def unload():
    remove_nodes()
    register({})
    shutil.rmtree("/proc/driver/nvidia", ignore_errors=True)


if __name__ == "__main__":
    if not os.path.isfile("/run/rig/devices"):
        sys.exit("this would replace real device nodes: run it only inside a rig")
    {"load": load, "unload": unload}[sys.argv[1]](*map(int, sys.argv[2:]))
