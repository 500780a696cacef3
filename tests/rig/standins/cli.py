#!/usr/bin/python3 -IS
"""A stand-in for `nvidia-container-cli configure`: install it under that name.

The hook runs it, and so does containerd for `ctr run --gpus`. It reads no config.
"""

import glob
import os
import sys

sys.path.insert(0, "/opt/rig")

from standins import driver, mounts
from standins.grants import grant
from standins.system import gpus_in_pci_order, number_of, read

CAPABILITIES = f"{driver.PROC}/capabilities"


def fail(message):
    sys.exit(f"nvidia-container-cli: {message}")


def parse(arguments):
    """Maps each option to its values, which may be repeated or separated by commas."""
    options = {}
    for argument in arguments:
        if argument.startswith("--"):
            name, _, values = argument[2:].partition("=")
            options.setdefault(name, []).extend(filter(None, values.split(",")))
    return options


def select(names):
    """The GPUs and the MIG instances that these names stand for. An instance brings its GPU along."""
    gpus = list(gpus_in_pci_order())
    instances = [i for i in driver.INSTANCES if os.path.exists(f"{CAPABILITIES}/{min(i.files)}")]
    known = {"all": (gpus, instances)}
    for index, gpu in enumerate(gpus):
        bus = gpu["Bus Location"]
        for name in (str(index), gpu.get("GPU UUID", bus), bus, "0000" + bus):
            known[name.lower()] = [gpu], []
        for instance in instances:
            if instance.gpu.bus == bus:
                known[instance.uuid.lower()] = known[f"{index}:{instance.slot}"] = [gpu], [instance]
    chosen = [], []
    for name in names:
        if name.lower() not in known:
            fail(f"device error: {name}: unknown device")
        for found, more in zip(chosen, known[name.lower()]):  # noqa: B905  Debian 11 has Python 3.9.
            found.extend(item for item in more if item not in found)
    return chosen


class Setup:
    """One container. Each node is mounted first and granted second, one at a time."""

    def __init__(self, options, rootfs):
        self._options, self._pid = options, int(options["pid"][0])
        self._mounts = mounts.Mounts(self._pid, rootfs)

    def add_driver(self):
        wanted = self._options.keys()
        computes = wanted & {"compute", "video"}
        self._mounts.show_driver()
        self._mounts.tmpfs(driver.PROC)
        if wanted & {"graphics", "display"}:
            self._mounts.tmpfs("/etc/nvidia/nvidia-application-profiles-rc.d")
        for name, needed in (("libnvidia-ml", "utility" in wanted), ("libcuda", computes)):
            for path in glob.glob(f"/usr/lib/*/{name}.so.{driver.VERSION}") if needed else ():
                self._mounts.bind(path, mounts.LIBRARY, f"/usr/lib64/{os.path.basename(path)}")
        self.add_node("/dev/nvidiactl")
        for node in ("/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"):
            if computes and os.path.exists(node):
                self.add_node(node)
        if "display" in wanted:
            self.add_node("/dev/nvidia-modeset")

    def add_gpu(self, gpu):
        node = f"/dev/nvidia{gpu['Device Minor']}"
        self._mounts.bind(node, mounts.NODE)
        self._mounts.bind(f"{driver.PROC}/gpus/{gpu['Bus Location']}", mounts.PROC_FILE)
        self._grant(number_of(node))

    def add_instance(self, instance):
        for name, minor in instance.files.items():
            self._mounts.bind(f"{CAPABILITIES}/{name}", mounts.PROC_FILE)
            self.add_node(f"/dev/nvidia-caps/nvidia-cap{minor}")

    def add_management(self, role, gpus):
        """It mounts every capability's node, but grants only the role's and those of these GPUs."""
        table = dict(line.split() for line in read(driver.MIG_MINORS).splitlines())
        self._mounts.bind(CAPABILITIES, mounts.PROC_FILE)
        self._mounts.bind("/dev/nvidia-caps", mounts.NODE_FOLDER)
        self._grant((driver.CAPS_MAJOR, int(table[role])))
        for gpu in gpus:
            # The real one swaps the programs for each of these. One swap gives the same bytes much sooner.
            names = driver.capability_names(gpu["Device Minor"])
            self._grant(*((driver.CAPS_MAJOR, int(table[name])) for name in names))

    def add_node(self, node):
        self._mounts.bind(node, mounts.NODE)
        self._grant(number_of(node))

    def _grant(self, *numbers):
        if "no-cgroups" not in self._options:
            grant(self._pid, numbers)


def main(arguments):
    options = parse(arguments)
    names = options.get("device", [])
    gpus, instances = select(names)
    roles = [role for role in ("config", "monitor") if options.get(f"mig-{role}")]
    for role in roles:
        if options[f"mig-{role}"][0].lower() != "all":
            fail(f"mig-{role} error: the value must be all")
        if instances and "all" not in map(str.lower, names):
            fail(f"mig-{role} error: it cannot be combined with a list of MIG devices")
    capable = [gpu for gpu in gpus if os.path.isdir(f"{CAPABILITIES}/gpu{gpu['Device Minor']}/mig")]

    setup = Setup(options, arguments[-1])
    setup.add_driver()
    for gpu in gpus:
        setup.add_gpu(gpu)
    for instance in () if roles else instances:
        setup.add_instance(instance)
    for role in roles if capable else ():
        setup.add_management(role, capable)
    for channel in options.get("imex-channel", ()):
        setup.add_node(f"/dev/nvidia-caps-imex-channels/channel{channel}")


if __name__ == "__main__":
    main(sys.argv[1:])
