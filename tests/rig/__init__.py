"""A real node without a GPU: systemd, Docker, containerd, Podman and runc, in throwaway namespaces.

Only NVIDIA's driver and toolkit are stand-ins, and Rig(toolkit="1.20") runs an installed copy of the real
toolkit. It needs root and mmdebstrap. The first use builds a Debian root in
/var/cache/gpu-cgroup-reconciler-tests; delete that folder to start afresh.

    from tests.rig import GPUS, Rig, devices_of, wait_until

    with Rig() as rig:                                   # or Rig(1, runc="rc93"); see Rig for the rest
        container = rig.docker.run("--gpus", f"device={GPUS[0].uuid}")
        assert container.allowed() == devices_of(GPUS[0])  # the kernel's verdict, from inside the cgroup
        rig.systemctl("daemon-reload")
        assert container.allowed() == set()

        rig.reconciler.configure(prevent=False)
        assert rig.reconciler.audit().of(container)["state"] == "drifted"
        daemon = rig.reconciler.start()
        wait_until(lambda: container.allowed() == devices_of(GPUS[0]), "the repair")
        print(daemon.log, rig.reconciler.metric("repairs_total", result="repaired"))

Anything else goes through rig.run(), rig.sh(), rig.spawn(), rig.write() and rig.read(). rig.kubelet lays
out pods, rig.containerd and rig.podman run containers too, and rig.toolkit.configure() sets the toolkit's
config. fixtures.py has the pytest fixtures, and tests/support/needs.py marks the tests that use them.
"""

from tests.support.daemon import paused
from tests.support.waiting import wait_until

from .container import NVIDIA_DEVICES, Container, devices_of
from .kubelet import Pod
from .node import Rig
from .sandbox import Unsupported
from .standins.driver import CONTROL, GPUS, INSTANCES, MODESET, UVM, UVM_TOOLS

__all__ = [
    "CONTROL",
    "GPUS",
    "INSTANCES",
    "MODESET",
    "NVIDIA_DEVICES",
    "UVM",
    "UVM_TOOLS",
    "Container",
    "Pod",
    "Rig",
    "Unsupported",
    "devices_of",
    "paused",
    "wait_until",
]
