"""A running container, as the kernel sees it."""

from tests.support.container import NodeContainer
from tests.support.probed import Probed

from .standins.driver import CONTROL, GPUS, MODESET, UVM, UVM_TOOLS

NODES = "/run/rig/nodes"
NVIDIA_DEVICES = frozenset({CONTROL, MODESET, UVM, UVM_TOOLS, *(gpu.number for gpu in GPUS)})


def devices_of(*gpus):
    """What the hook gives a compute container with these GPUs."""
    return {CONTROL, UVM, UVM_TOOLS, *(gpu.number for gpu in gpus)}


class Prober(NodeContainer, Probed):
    """A process inside `cgroup`, by default that of `pid`, that stays until `pid` exits."""

    NUMBERS = NVIDIA_DEVICES

    def __init__(self, rig, name, pid, cgroup=None):
        super().__init__(rig, name, pid, cgroup)
        probe = rig.command("python3", "-IS", "/opt/rig/probe.py", NODES, self.directory, pid)
        self.start_probe(probe, rig.probe_nodes)

    def close(self):
        if self.process.returncode is None:
            self.process.communicate()


class Container(Prober):
    """`pid` is its first process inside the rig, and `removal` the command that removes it."""

    def __init__(self, rig, id, name, pid, removal):
        self.id, self._removal, self._children = id, removal, []
        super().__init__(rig, name, pid)
        rig.containers.append(self)

    def child_cgroup(self, name):
        """Makes a cgroup below the container's, as a nested runtime would, and returns a prober in it."""
        self.node.run("mkdir", "-p", f"{self.directory}/{name}")
        self._children.append(Prober(self.node, f"{self.name}/{name}", self.pid, f"{self.cgroup}/{name}"))
        return self._children[-1]

    def close(self):
        super().close()
        for child in self._children:
            child.close()

    def remove(self):
        self.close()
        self.node.containers.remove(self)
        self.node.run(*self._removal)
