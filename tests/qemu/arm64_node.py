"""A booted arm64 guest with Docker, and the containers in it."""

import contextlib
import io
import subprocess
import tarfile

from tests.deploy import first_release, triggers
from tests.qemu import arm64
from tests.qemu.machine import Machine, wait_for
from tests.qemu.payload import GUEST, STANDINS
from tests.rig import GPUS, NVIDIA_DEVICES, devices_of
from tests.support import engines, packages
from tests.support.container import KMSG, NULL, NodeContainer
from tests.support.images import GUEST_MODULES
from tests.support.probed import Probed

OWN = devices_of(GPUS[0])

# The driver stand-in of the rigs, which needs no kernel module.
START_NODE = """
mkdir -p /run/rig/driver /run/rig/nodes
cat /proc/devices >/run/rig/devices
mount --bind /run/rig/devices /proc/devices
mount --bind /run/rig/driver /proc/driver
python3 /opt/rig/standins/driver.py load
"""
START_DOCKER = """
systemctl start docker
mkdir -p /image/bin
cp /bin/busybox /image/bin
tar -C /image -c . | docker import - busybox
"""


def as_root(member):
    # Python 3.11's early releases lack TarInfo.replace().
    member.uid, member.gid, member.mode = 0, 0, 0o755
    return member


def make_payload(kind, out):
    files = {
        f"packages/new.{kind}": packages.artifact(kind, "arm64"),
        "first": first_release.folder("arm64"),
        "triggers": triggers.folder(),
        "opt/rig/standins": STANDINS,
        "usr/bin/nvidia-container-runtime-hook": STANDINS / "hook.py",
        **{f"opt/rig/{path.name}": path for path in (GUEST / "agent.py", *GUEST_MODULES)},
        **{f"etc/systemd/system/{path.name}": path for path in GUEST.glob("units/rig*")},
    }
    with tarfile.open(out, "w", format=tarfile.GNU_FORMAT, dereference=True) as tar:
        for name, path in files.items():
            tar.add(path, name, filter=as_root)
    return out


def add_files_of_deb(payload):
    """Under emulation on a busy host, dpkg takes minutes to unpack them."""
    data = subprocess.check_output(["dpkg-deb", "--fsys-tarfile", packages.artifact("deb", "arm64")])
    with (
        tarfile.open(fileobj=io.BytesIO(data)) as deb,
        tarfile.open(payload, "a", format=tarfile.GNU_FORMAT) as tar,
    ):
        for member in deb:
            tar.addfile(member, deb.extractfile(member) if member.isfile() else None)


@contextlib.contextmanager
def booted(cgroups, kind, folder, *, is_bare=False):
    """The package waits in /packages. With `is_bare`, the .deb is already unpacked and Docker is off."""
    payload = make_payload(kind, folder / "payload.tar")
    if is_bare:
        add_files_of_deb(payload)
    machine = Machine(arm64.build(), payload, cgroups, folder / "console.log")
    try:
        engines.configure_docker(machine, engines.cgroup_driver("systemd") | {"storage-driver": "vfs"})
        machine.run(START_NODE if is_bare else START_NODE + START_DOCKER)
        numbers = {*NVIDIA_DEVICES, NULL, KMSG}
        machine.run("\n".join(f"mknod /run/rig/nodes/{n} c {n.replace(':', ' ')}" for n in numbers))
        yield machine
    finally:
        machine.stop()


class Container(NodeContainer, Probed):
    """A GPU container with the rigs' prober in it, which reads /run/ask and writes /run/answers."""

    NUMBERS = NVIDIA_DEVICES

    def __init__(self, machine):
        self.id = machine.run("docker run -d --network none --gpus device=0 busybox /bin/busybox sleep 86400")
        pid = machine.output("docker", "inspect", "--format={{.State.Pid}}", self.id)
        super().__init__(machine, self.id[:12], pid)
        probe = f"python3 /opt/rig/probe.py /run/rig/nodes {self.directory} {pid}"
        machine.run(f"mkfifo /run/ask; : >/run/answers; {probe} <>/run/ask >>/run/answers 2>&1 &")
        assert self._answer() == "ready"

    def _send(self, line, questions):
        self.node.run(f"echo {line} >/run/ask")

    def _answer(self):
        answer = wait_for(lambda: self.node.run("cat /run/answers"), "the prober")
        self.node.run(": >/run/answers")
        return answer

    def watching(self, numbers=OWN):
        return super().watching(numbers)
