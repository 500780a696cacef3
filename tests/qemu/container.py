"""A running container, as the kernel treats the probe inside it."""

import errno
import functools
import itertools
import re
import time
from collections.abc import Callable, Iterable

from tests.qemu.machine import Machine, wait_for
from tests.rig.standins.driver import GPUS, MODESET, Gpu
from tests.support import container

COMPANIONS = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")


class Container(container.Container):
    NUMBERS = frozenset({MODESET, *(gpu.number for gpu in GPUS)})
    wait_until = staticmethod(functools.partial(wait_for, timeout=60))

    def __init__(self, machine: Machine, name: str):
        """Waits for the container that runs `/probe NAME`."""
        self.machine = machine
        self.name = name
        self.pid = wait_for(lambda: machine.call("find_probe", name), f"container {name}")
        self.version = 1 if machine.cgroups == "v1" else 2
        self.cgroup = container.cgroup_in(self.proc("cgroup"), self.version)
        self.directory = f"/sys/fs/cgroup{'/devices' if self.version == 1 else ''}{self.cgroup}"
        self.id = re.findall("[0-9a-f]{64}", self.cgroup)[-1]
        self.unit = container.scope_of(self.cgroup)

    def proc(self, file: str) -> str:
        return self.machine.call("read", f"/proc/{self.pid}/{file}")

    def requested_gpu(self) -> Gpu:
        [gpu] = [gpu for gpu in GPUS if f"NVIDIA_VISIBLE_DEVICES={gpu.uuid}\0" in self.proc("environ")]
        return gpu

    def allowed(self, numbers: Iterable[str] | None = None) -> set[str]:
        numbers = self.NUMBERS if numbers is None else numbers
        verdicts = {number: self.machine.call("try_number", self.pid, number) for number in numbers}
        # ENXIO: the cgroup let the open through, and no driver has that number.
        assert set(verdicts.values()) <= {0, errno.ENXIO, errno.EPERM}, verdicts
        return {number for number, error in verdicts.items() if error != errno.EPERM}

    def filter(self) -> object:
        if self.version == 1:
            return self.machine.call("read", f"{self.directory}/devices.list")
        return self.machine.call("attached", self.directory)

    def attributes(self) -> list[str]:
        return self.machine.call("listxattr", self.directory)

    def wait_until_prevented(self, devices: set[str]) -> None:
        self.wait_for_prevention(devices)
        self.wait_until_has_only(devices)

    def unit_property(self, name: str) -> list[str]:
        return self.machine.run(f"systemctl show --value -p {name} {self.unit}").splitlines()

    def exit(self, status: int) -> None:
        self.machine.call("ask", self.pid, f"exit {status}")
        wait_for(lambda: self.machine.call("find_probe", self.name) != self.pid, f"{self.name} to exit")

    def outages(self, path: str, trigger: Callable[[], object], times: int) -> list[float]:
        """For each call of `trigger`, the milliseconds for which a looping open of `path` failed."""
        starts = []
        # The probe takes CPU 1. Sharing it would hide short outages.
        self.machine.call("pin_everything", [0])
        self.machine.call("start_watch", self.pid, path)
        try:
            for _ in range(times):
                starts.append(self.machine.call("now"))
                trigger()
                time.sleep(2)
            starts.append(self.machine.call("now"))
        finally:
            opens, outages = self.machine.call("end_watch", self.pid)
            self.machine.call("pin_everything", [0, 1])
        assert opens > 1000 * times, "the probe hardly ran"
        assert not outages or outages[0][0] > starts[0], "it was denied before the first trigger"
        return [
            sum(end - start for start, end in outages if first <= start < last) / 1e6
            for first, last in itertools.pairwise(starts)
        ]


class RootlessContainer(Container):
    """No node can be made in it, so it is asked about the paths that it has."""

    def __init__(self, machine: Machine, name: str):
        super().__init__(machine, name)
        self.cgroup = self.cgroup.removesuffix("/container")

    def is_entry(self, entry: dict) -> bool:
        return entry["id"] == self.cgroup

    def errors(self) -> dict[str, int]:
        """For each NVIDIA node that it has, 0 or the errno of an open."""
        paths = (*COMPANIONS, *(gpu.path for gpu in GPUS))
        errors = {path: int(self.machine.call("ask", self.pid, f"open {path}")) for path in paths}
        return {path: error for path, error in errors.items() if error != errno.ENOENT}

    def marks(self) -> list[object]:
        """The programs, and our attributes, on each of its cgroups."""
        return [
            mark
            for directory in (self.directory, f"/sys/fs/cgroup{self.cgroup}")
            for mark in (
                *self.machine.call("attached", directory),
                *(name for name in self.machine.call("listxattr", directory) if "gpu-cgroup" in name),
            )
        ]
