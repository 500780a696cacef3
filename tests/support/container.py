"""A container or a plain cgroup, judged by what the kernel lets it open."""

import re

from .waiting import wait_until

NULL = "1:3"  # Every runtime allows this device by default,
KMSG = "1:11"  # and none allows this one.


class Container:
    """A subclass has `id`, `name` and `cgroup`, and gives these:

    allowed(numbers)      those of the "MAJOR:MINOR" that open for reading and writing; by default, of NUMBERS
    filter()              a snapshot of its device filter that differs after any write
    attributes()          the names of its cgroup's extended attributes
    unit_property(name)   the values of a property of its `unit`, if it has one
    """

    NUMBERS = frozenset()
    unit = None
    wait_until = staticmethod(wait_until)

    def is_entry(self, entry):
        """Whether an entry of a report is about this container."""
        return entry["id"] == self.id

    def wait_for(self, wanted, numbers=None):
        """Until exactly these are allowed, so it also serves for a withdrawal."""
        self.wait_until(
            lambda: self.allowed(numbers) == wanted,
            lambda: f"{self.name} to have just {sorted(wanted)}; it has {sorted(self.allowed(numbers))}",
        )

    def wait_for_access(self, devices):
        """Waits until it has these NVIDIA devices, and checks that it then has no other."""
        self.wait_until(
            lambda: self.allowed() >= devices,
            lambda: f"{self.name} to have {sorted(devices)}; it has {sorted(self.allowed())}",
        )
        assert self.allowed() == devices

    def _has_only(self, devices):
        allowed = self.allowed({*devices, *self.NUMBERS, NULL, KMSG})
        assert allowed <= {*devices, NULL}
        return allowed == {*devices, NULL}

    def assert_has_only(self, devices):
        """It has these and /dev/null, and neither another NVIDIA device nor /dev/kmsg."""
        assert self._has_only(devices), f"{self.name} has just {sorted(self.allowed({*devices, NULL}))}"

    def wait_until_has_only(self, devices):
        """Asks again while something is missing, as a rewrite may be under way. Excess fails at once."""
        self.wait_until(lambda: self._has_only(devices), f"{self.name} to have {sorted(devices)}")

    def unit_devices(self):
        """The "MAJOR:MINOR" of each entry in its scope's DeviceAllow that opens one by number."""
        entries = self.unit_property("DeviceAllow") if self.unit else []
        return set(re.findall(r"/dev/char/(\d+:\d+) (?!m\b)", " ".join(entries)))

    def wait_for_prevention(self, devices):
        self.wait_until(lambda: self.unit_devices() >= devices, f"{self.unit} to list {sorted(devices)}")


class NodeContainer(Container):
    """The container of a process on a node. `cgroup` is its path in the hierarchy that filters devices."""

    def __init__(self, node, name, pid, cgroup=None):
        self.node, self.name, self.pid, self.wait_until = node, name, int(pid), node.wait_until
        self.cgroup = cgroup or node.cgroup_of(self.pid)
        self.directory = node.directory_of(self.cgroup)
        self.unit = next((part for part in self.cgroup.split("/") if part.endswith(".scope")), None)

    def filter(self):
        """The ids of its programs on v2, or the lines of devices.list on v1."""
        if self.node.version == 1:
            return self.node.read(f"{self.directory}/devices.list").splitlines()
        return [str(number) for number in self.node.attached(self.directory)]

    def attributes(self):
        return self.node.listxattr(self.directory)

    def unit_property(self, name):
        """DeviceAllow has one value for each entry."""
        return self.node.output("systemctl", "show", "--value", "-p", name, self.unit).splitlines()

    def set_property(self, *assignments):
        self.node.systemctl("set-property", "--runtime", self.unit, *assignments)

    def wait_until_prevented(self, devices):
        self.wait_for_prevention(devices)
        self.wait_until_has_only(devices)
