"""A running container, as the kernel treats the probe inside it."""

import errno
import itertools
import re
import time
from collections.abc import Callable, Iterable

from tests.qemu.gpus import GPUS, MODESET, Gpu
from tests.qemu.machine import Machine, wait_for

KMSG = "1:11"  # a device that no runtime allows by default
NULL = "1:3"  # and one that all do
STRANGERS = {gpu.number for gpu in GPUS} | {MODESET, KMSG}


class Container:
    def __init__(self, machine: Machine, name: str):
        """Waits for the container that runs `/probe NAME`."""
        self.machine = machine
        self.name = name
        self.pid = wait_for(lambda: machine.call("find_probe", name), f"container {name}")
        paths = dict(line.split(":", 2)[1:] for line in self.proc("cgroup").splitlines())
        self.cgroup = paths["devices" if machine.cgroups == "v1" else ""]
        self.id = re.findall("[0-9a-f]{64}", self.cgroup)[-1]
        self.scope = next((part for part in self.cgroup.split("/") if part.endswith(".scope")), None)

    def proc(self, file: str) -> str:
        return self.machine.call("read", f"/proc/{self.pid}/{file}")

    def requested_gpu(self) -> Gpu:
        [gpu] = [gpu for gpu in GPUS if f"NVIDIA_VISIBLE_DEVICES={gpu.uuid}\0" in self.proc("environ")]
        return gpu

    def allowed(self, numbers: Iterable[str]) -> set[str]:
        verdicts = {number: self.machine.call("try_number", self.pid, number) for number in numbers}
        # ENXIO: the cgroup let the open through, and no driver has that number.
        assert set(verdicts.values()) <= {0, errno.ENXIO, errno.EPERM}, verdicts
        return {number for number, error in verdicts.items() if error != errno.EPERM}

    def assert_has_only(self, devices: set[str]) -> None:
        assert self.allowed(devices | STRANGERS | {NULL}) == devices | {NULL}

    def wait_until_has_only(self, devices: set[str]) -> None:
        """Asks again while something is missing, as a rewrite may be under way. Excess fails at once."""

        def complete() -> bool:
            allowed = self.allowed(devices | STRANGERS | {NULL})
            assert allowed <= devices | {NULL}
            return allowed == devices | {NULL}

        wait_for(complete, f"{self.name} to have {sorted(devices)}", 60)

    def wait_until_prevented(self, devices: set[str]) -> None:
        wait_for(lambda: devices <= self.unit_devices(), f"{self.scope} to list {sorted(devices)}", 60)
        self.wait_until_has_only(devices)

    def unit_property(self, name: str) -> list[str]:
        return self.machine.run(f"systemctl show --value -p {name} {self.scope}").splitlines()

    def unit_devices(self) -> set[str]:
        """The numbers that the scope's DeviceAllow lists."""
        return set(re.findall(r"/dev/char/(\d+:\d+)", " ".join(self.unit_property("DeviceAllow"))))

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
