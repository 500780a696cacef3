"""A running container, as the kernel sees it."""

import contextlib
import select
import subprocess
from dataclasses import dataclass

from .standins.driver import CONTROL, GPUS, MODESET, UVM, UVM_TOOLS
from .waiting import PATIENCE

NVIDIA_DEVICES = frozenset({CONTROL, MODESET, UVM, UVM_TOOLS, *(gpu.number for gpu in GPUS)})


def devices_of(*gpus):
    """What the hook gives a compute container with these GPUs."""
    return {CONTROL, UVM, UVM_TOOLS, *(gpu.number for gpu in gpus)}


@dataclass
class Tally:
    rounds: int = 0
    allowed: int = 0
    denied: int = 0


class Prober:
    """A process inside `directory`, a cgroup, that stays until `pid` exits."""

    def __init__(self, rig, directory, pid):
        self._rig = rig
        self._process = subprocess.Popen(
            rig.command("/opt/rig/probe.py", directory, pid),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._ask("check")

    def allowed(self, numbers=NVIDIA_DEVICES):
        """Those of the "MAJOR:MINOR" character devices that the kernel lets it open read-write."""
        return set(self._ask("check", numbers))

    @contextlib.contextmanager
    def watching(self, numbers):
        """Tries the devices in a tight loop. The tally is filled in when the block ends."""
        tally = Tally()
        self._ask("watch", numbers)
        try:
            yield tally
        finally:
            tally.rounds, tally.allowed, tally.denied = map(int, self._ask("stop"))

    def close(self):
        if self._process.returncode is None:
            self._process.communicate()

    def _ask(self, verb, numbers=()):
        self._rig.make_probe_nodes(numbers)
        print(verb, *numbers, file=self._process.stdin, flush=True)
        assert select.select([self._process.stdout], [], [], PATIENCE)[0], "the prober does not answer"
        answer = self._process.stdout.readline()
        assert answer, "the prober is gone, and probably its container"
        return answer.split()


class Container:
    """`pid` is its first process inside the rig, and `cgroup` its path inside the hierarchy."""

    def __init__(self, rig, id, name, pid, removal):
        self._rig, self._removal = rig, removal
        self.id, self.name, self.pid = id, name, int(pid)
        lines = rig.path(f"/proc/{self.pid}/cgroup").read_text().splitlines()
        seen_from_host = dict(line.split(":", 2)[1:] for line in lines)["devices" if rig.version == 1 else ""]
        self.cgroup = seen_from_host.partition(rig.name)[2]
        self.directory = ("/sys/fs/cgroup/devices" if rig.version == 1 else "/sys/fs/cgroup") + self.cgroup
        self.unit = next((part for part in self.cgroup.split("/") if part.endswith(".scope")), None)
        self._probers = [Prober(rig, self.directory, self.pid)]
        rig.containers.append(self)

    def allowed(self, numbers=NVIDIA_DEVICES):
        return self._probers[0].allowed(numbers)

    def watching(self, numbers):
        return self._probers[0].watching(numbers)

    def child_cgroup(self, name):
        """Makes a cgroup below the container's, as a nested runtime would, and returns a prober in it."""
        self._rig.run("mkdir", "-p", f"{self.directory}/{name}")
        self._probers.append(Prober(self._rig, f"{self.directory}/{name}", self.pid))
        return self._probers[-1]

    def filter(self):
        """The ids of its programs on v2, or the lines of devices.list on v1."""
        if self._rig.version == 1:
            return self._rig.read(f"{self.directory}/devices.list").splitlines()
        return self._rig.run("/opt/rig/programs.py", self.directory).stdout.split()

    def unit_property(self, name):
        """The values of a property of its scope. DeviceAllow has one for each entry."""
        return self._rig.run("systemctl", "show", "--value", "-p", name, self.unit).stdout.splitlines()

    def set_property(self, *assignments):
        self._rig.run("systemctl", "set-property", "--runtime", self.unit, *assignments)
        self._rig.settle()

    def close(self):
        for prober in self._probers:
            prober.close()

    def remove(self):
        self.close()
        self._rig.containers.remove(self)
        self._rig.run(*self._removal)
