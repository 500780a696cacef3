"""The guest's stand-in NVIDIA driver: real modules, real majors, nodes made by mknod."""

import re

from tests.qemu.machine import Machine
from tests.rig.standins.driver import CONTROL, GPUS, Gpu

# The script rewrites /proc/devices and makes nodes too. Here only its files under /proc/driver are kept.
WRITE_PROC_FILES = """
mkdir -p /opt/rig/proc/driver /run/rig
cat /proc/devices > /run/rig/devices
unshare --mount sh -ec '
    mount --bind /opt/rig/proc/driver /proc/driver
    mount --bind /run/rig/devices /proc/devices
    /opt/rig/driver.py load'
rm /dev/nvidia*
"""


class Driver:
    def __init__(self, machine: Machine):
        self.machine = machine
        machine.run(WRITE_PROC_FILES)

    def major(self, name: str) -> int | None:
        found = re.search(rf"(?m)^ *(\d+) {name}$", self.machine.read("/proc/devices"))
        return found and int(found[1])

    def uvm(self) -> set[str]:
        major = self.major("nvidia-uvm")
        return {f"{major}:0", f"{major}:1"}

    def devices_of(self, gpu: Gpu) -> set[str]:
        """What the hook grants to a container that asks for this GPU."""
        return {gpu.number, CONTROL, *self.uvm()}

    def load(self) -> None:
        self.machine.run("insmod /opt/rig/nvidia.ko; insmod /opt/rig/nvidia_uvm.ko")
        self.make_nodes()

    def make_nodes(self) -> None:
        first, second = sorted(self.uvm())
        nodes = {gpu.path: gpu.number for gpu in GPUS} | {
            "/dev/nvidiactl": CONTROL,
            "/dev/nvidia-uvm": first,
            "/dev/nvidia-uvm-tools": second,
        }
        commands = [f"mknod -m 666 {path} c {number.replace(':', ' ')}" for path, number in nodes.items()]
        self.machine.run("; ".join(["rm -f /dev/nvidia*", *commands]))

    def move_uvm(self) -> None:
        """Reloads nvidia-uvm after another driver has taken its major. The nodes are left stale."""
        self.machine.run("rmmod nvidia_uvm; insmod /opt/rig/bystander.ko; insmod /opt/rig/nvidia_uvm.ko")

    def unload(self) -> None:
        self.machine.run(
            "rm -f /dev/nvidia*\n"
            "for name in nvidia_uvm bystander nvidia; do [ ! -e /sys/module/$name ] || rmmod $name; done"
        )
