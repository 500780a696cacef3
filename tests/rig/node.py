"""A GPU node: a sandbox with the stand-ins, the engines and the reconciler in it."""

import os
import shutil
import stat
from functools import cached_property

from . import image
from .engines import HOOK, ROOTFS, RUNTIME, Containerd, Docker, Podman
from .kubelet import Kubelet
from .product import Reconciler
from .sandbox import HERE, Sandbox, own_cgroups
from .standins.driver import UVM_MAJOR
from .waiting import wait_until

SCRIPTS = {
    "standins/hook.py": HOOK,
    "standins/runtime.py": RUNTIME,
    "standins/driver.py": "/opt/rig/driver.py",
    "probe.py": "/opt/rig/probe.py",
    "programs.py": "/opt/rig/programs.py",
}


class Rig(Sandbox):
    """Boots at once. Use it as a context manager, or call close().

    version   2: cgroup v2 with systemd. 1: cgroup v1 with no init system.
    runc      "1.1.5" or "rc93".
    systemd   252 or 247.
    product   False leaves the reconciler and its dependencies out.
    driver    False boots a node with no GPU driver.
    share     {host folder: folder in the rig}, mounted read-write.
    packages  More Debian packages. Each different list costs a root of its own.
    """

    def __init__(
        self, version=2, *, runc="1.1.5", systemd=252, product=True, driver=True, share=None, packages=()
    ):
        own_cgroups(version)  # Refuse before the slow part.
        layers = [image.dependencies()] if product else []
        if runc != "1.1.5":
            assert runc == "rc93", f"no runc {runc}"
            layers.append(image.runc_rc93())
        if systemd != 252:
            assert systemd == 247, f"no systemd {systemd}"
            layers.append(image.systemd_247())
        super().__init__(version, [*layers, image.root(packages)], share or {})
        self.containers = []
        self.kubelet = Kubelet(self)
        self.reconciler = Reconciler(self)
        try:
            self._furnish()
            if driver:
                self.load_driver()
            if product:
                self.reconciler.install()
        except BaseException:
            self.close()
            raise

    def _furnish(self):
        for folder in ("/opt/rig", "/run/rig/nodes"):
            self.path(folder).mkdir(parents=True)
        for source, target in SCRIPTS.items():
            shutil.copyfile(HERE / source, self.path(target))
            self.path(target).chmod(0o755)
        if self.version == 2:
            wait_until(self.path("/run/dbus/system_bus_socket").exists, "systemd")
            self.run("systemctl", "start", "rig.target")
        self.sh(
            'mkdir -p "$1"; cd "$1"; mkdir bin dev etc proc run sys tmp; cp /bin/busybox bin\n'
            "chroot . /bin/busybox --install -s /bin",
            ROOTFS,
        )

    @cached_property
    def containerd(self):
        return Containerd(self)

    @cached_property
    def docker(self):
        return Docker(self, self.containerd)

    @cached_property
    def podman(self):
        return Podman(self)

    def load_driver(self, uvm_major=UVM_MAJOR):
        """Also moves the major of a loaded driver. No uevent is sent."""
        self.run("/opt/rig/driver.py", "load", uvm_major)

    def unload_driver(self):
        self.run("/opt/rig/driver.py", "unload")

    def make_probe_nodes(self, numbers):
        for number in numbers:
            node = self.path(f"/run/rig/nodes/{number}")
            if not node.exists():
                os.mknod(node, stat.S_IFCHR | 0o600, os.makedev(*map(int, number.split(":"))))

    def systemctl(self, *arguments):
        """Returns its output, once systemd has also applied the change to the cgroups."""
        output = self.run("systemctl", *arguments).stdout.strip()
        self.settle()
        return output

    def settle(self):
        """systemd answers first and rewrites cgroups after, but before it takes another request."""
        show = ("systemctl", "show", "--property=Version")
        wait_until(lambda: self.run(*show, check=False).returncode == 0, "systemd to answer")

    def close(self):
        super().close()
        for container in self.containers:
            container.close()
