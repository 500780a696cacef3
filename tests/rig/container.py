"""A running container, as the kernel sees it."""

import os

from tests.support.container import cgroup_in, scope_of
from tests.support.guest import syscalls
from tests.support.probed import Probed

from .standins.driver import CONTROL, GPUS, MODESET, UVM, UVM_TOOLS

NODES = "/run/rig/nodes"
NVIDIA_DEVICES = frozenset({CONTROL, MODESET, UVM, UVM_TOOLS, *(gpu.number for gpu in GPUS)})


def devices_of(*gpus):
    """What the hook gives a compute container with these GPUs."""
    return {CONTROL, UVM, UVM_TOOLS, *(gpu.number for gpu in gpus)}


class Prober(Probed):
    """A process inside `directory`, a cgroup, that stays until `pid` exits."""

    NUMBERS = NVIDIA_DEVICES

    def __init__(self, rig, directory, pid, name=None):
        self._rig, self.directory, self.name = rig, directory, name or directory
        probe = rig.command("python3", "-IS", "/opt/rig/probe.py", NODES, directory, pid)
        self.start_probe(probe, rig.probe_nodes)

    def filter(self):
        """The ids of its programs on v2, or the lines of devices.list on v1."""
        if self._rig.version == 1:
            return self._rig.path(f"{self.directory}/devices.list").read_text().splitlines()
        return [str(number) for number in syscalls.attached(self._rig.path(self.directory))]

    def attributes(self):
        return os.listxattr(self._rig.path(self.directory))

    def close(self):
        if self.process.returncode is None:
            self.process.communicate()


class Container(Prober):
    """`pid` is its first process inside the rig, and `cgroup` its path inside the hierarchy."""

    def __init__(self, rig, id, name, pid, removal):
        self.id, self.pid, self._removal, self._children = id, int(pid), removal, []
        seen_from_host = cgroup_in(rig.path(f"/proc/{self.pid}/cgroup").read_text(), rig.version)
        self.cgroup = seen_from_host.partition(rig.name)[2]
        self.unit = scope_of(self.cgroup)
        hierarchy = "/sys/fs/cgroup/devices" if rig.version == 1 else "/sys/fs/cgroup"
        super().__init__(rig, hierarchy + self.cgroup, self.pid, name)
        rig.containers.append(self)

    def child_cgroup(self, name):
        """Makes a cgroup below the container's, as a nested runtime would, and returns a prober in it."""
        self._rig.run("mkdir", "-p", f"{self.directory}/{name}")
        self._children.append(Prober(self._rig, f"{self.directory}/{name}", self.pid))
        return self._children[-1]

    def unit_property(self, name):
        """The values of a property of its scope. DeviceAllow has one for each entry."""
        return self._rig.run("systemctl", "show", "--value", "-p", name, self.unit).stdout.splitlines()

    def set_property(self, *assignments):
        self._rig.run("systemctl", "set-property", "--runtime", self.unit, *assignments)
        self._rig.settle()

    def close(self):
        super().close()
        for child in self._children:
            child.close()

    def remove(self):
        self.close()
        self._rig.containers.remove(self)
        self._rig.run(*self._removal)
