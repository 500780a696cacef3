"""A GPU node: a sandbox with the stand-ins, the engines and the reconciler in it."""

import shutil
from functools import cached_property

from tests.support.images import GUEST_MODULES
from tests.support.probed import Nodes
from tests.support.waiting import wait_until

from . import image, installed, libraries
from .container import NODES
from .engines import ROOTFS, Containerd, Docker, Podman
from .kubelet import Kubelet
from .product import Reconciler
from .sandbox import HERE, Sandbox, own_cgroups
from .standins.driver import UVM_MAJOR
from .toolkit import Toolkit


class Rig(Sandbox):
    """Boots at once. Use it as a context manager, or call close().

    version      2: cgroup v2 with systemd. 1: cgroup v1 with no init system.
    debian       12, 13 or "sid"; image.py lists what each has. Or 11, with no curl, and product=False.
                 `runc` and `systemd` replace those of Debian 12 only.
    runc         "1.1.5" or "rc93".
    systemd      252, 247 or 254.
    product      False leaves the reconciler and its dependencies out.
    driver       False boots a node with no GPU driver.
    share        {host folder: folder in the rig}, mounted read-write.
    packages     More Debian packages. Each different list costs a root of its own.
    toolkit      A version of NVIDIA's real toolkit, such as "1.17". See installed.py. None: the stand-ins.
    mig          True splits the last GPU into INSTANCES.
    peripherals  True adds IMEX channels, DRM nodes and an InfiniBand adapter.

    A rig has the mock NVML and libcuda only if it has `toolkit` or `mig`.
    """

    def __init__(
        self,
        version=2,
        *,
        debian=12,
        runc="1.1.5",
        systemd=252,
        product=True,
        driver=True,
        share=None,
        packages=(),
        toolkit=None,
        mig=False,
        peripherals=False,
    ):
        own_cgroups(version)  # Refuse before the slow part.
        self.toolkit = Toolkit(self, toolkit and installed.toolkit(toolkit))
        self._features = [name for name, on in {"mig": mig, "peripherals": peripherals}.items() if on]
        layers = []
        if runc != "1.1.5":
            assert runc == "rc93", f"no runc {runc}"
            layers.append(image.runc_rc93())
        if systemd != 252:
            assert systemd in (247, 254), f"no systemd {systemd}"
            layers.append(image.systemd_247() if systemd == 247 else image.systemd_254())
        assert debian == 12 or not layers, f"Debian {debian} has its own runc and systemd"
        assert debian != 11 or not (product or packages), "Debian 11 takes the product only as a package"
        root = image.old_root() if debian == 11 else image.root(packages, debian)
        layers += [image.dependencies(root), root] if product else [root]
        super().__init__(version, layers, share or {})
        self.containers = []
        self.probe_nodes = Nodes(self.path(NODES))
        self.kubelet = Kubelet(self)
        self.reconciler = Reconciler(self)
        try:
            self._furnish()
            self.toolkit.install()
            if toolkit or mig:
                libraries.install(self)
            if driver:
                self.load_driver()
            if product:
                self.reconciler.install()
        except BaseException:
            self.close()
            raise

    def _furnish(self):
        for folder in ("/opt/rig", NODES):
            self.path(folder).mkdir(parents=True)
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(HERE / "standins", self.path("/opt/rig/standins"), ignore=ignore)
        for source in (*GUEST_MODULES, HERE / "standins/driver.py"):
            shutil.copy(source, self.path("/opt/rig"))
        self.path("/opt/rig/driver.py").chmod(0o755)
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
        self.run("/opt/rig/driver.py", "load", uvm_major, *self._features)

    def unload_driver(self):
        self.run("/opt/rig/driver.py", "unload")

    def allow_user_namespaces(self):
        """The kernel lets one mount procfs and sysfs only if a copy with nothing mounted on it exists."""
        self.sh(
            "[ ! -e /run/rig/plain ] || exit 0; mkdir -m 700 /run/rig/plain; cd /run/rig/plain\n"
            "mkdir proc sys; mount -t proc proc proc; mount -t sysfs -o ro sysfs sys"
        )

    def make_probe_nodes(self, numbers):
        for number in numbers:
            self.probe_nodes.make("c", *number.split(":"))

    def close(self):
        super().close()
        for container in self.containers:
            container.close()
