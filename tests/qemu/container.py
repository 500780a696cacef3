"""A running container, as the kernel treats the probe inside it."""

import errno
import functools
import itertools
import re
import time
from collections.abc import Callable, Iterable

from tests.qemu.machine import Machine, wait_for
from tests.rig.standins.driver import GPUS, MODESET, Gpu
from tests.support.container import NodeContainer
from tests.support.engines import COMPANIONS


class Container(NodeContainer):
    NUMBERS = frozenset({MODESET, *(gpu.number for gpu in GPUS)})

    def __init__(self, machine: Machine, name: str):
        """Waits for the container that runs `/probe NAME`."""
        super().__init__(
            machine, name, wait_for(lambda: machine.call("find_probe", name), f"container {name}")
        )
        self.id = re.findall("[0-9a-f]{64}", self.cgroup)[-1]
        self.wait_until = functools.partial(wait_for, timeout=60)

    def proc(self, file: str) -> str:
        return self.node.read(f"/proc/{self.pid}/{file}")

    def requested_gpu(self) -> Gpu:
        [gpu] = [gpu for gpu in GPUS if f"NVIDIA_VISIBLE_DEVICES={gpu.uuid}\0" in self.proc("environ")]
        return gpu

    def allowed(self, numbers: Iterable[str] | None = None) -> set[str]:
        numbers = self.NUMBERS if numbers is None else numbers
        verdicts = {number: self.node.call("try_number", self.pid, number) for number in numbers}
        # ENXIO: the cgroup let the open through, and no driver has that number.
        assert set(verdicts.values()) <= {0, errno.ENXIO, errno.EPERM}, verdicts
        return {number for number, error in verdicts.items() if error != errno.EPERM}

    def exit(self, status: int) -> None:
        self.node.call("ask", self.pid, f"exit {status}")
        wait_for(lambda: self.node.call("find_probe", self.name) != self.pid, f"{self.name} to exit")

    def outages(self, path: str, trigger: Callable[[], object], times: int) -> list[float]:
        """For each call of `trigger`, the milliseconds for which a looping open of `path` failed."""
        starts = []
        # The probe takes CPU 1. Sharing it would hide short outages.
        self.node.call("pin_everything", [0])
        self.node.call("start_watch", self.pid, path)
        try:
            for _ in range(times):
                starts.append(self.node.call("now"))
                trigger()
                time.sleep(2)
            starts.append(self.node.call("now"))
        finally:
            opens, outages = self.node.call("end_watch", self.pid)
            self.node.call("pin_everything", [0, 1])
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
        errors = {path: int(self.node.call("ask", self.pid, f"open {path}")) for path in paths}
        return {path: error for path, error in errors.items() if error != errno.ENOENT}

    def marks(self) -> list[object]:
        """The programs, and our attributes, on each of its cgroups."""
        return [
            mark
            for directory in (self.directory, f"/sys/fs/cgroup{self.cgroup}")
            for mark in (
                *self.node.attached(directory),
                *(name for name in self.node.listxattr(directory) if "gpu-cgroup" in name),
            )
        ]
