"""The arm64 packages on Debian 11 with a real arm64 kernel: the .deb on cgroup v2, and the .rpm on v1.

The rigs have no systemd on v1, so this is also where the scripts meet that.
"""

import contextlib
import json
import tarfile

import pytest

from tests.deploy import first_release, triggers
from tests.deploy.installer import Installer
from tests.deploy.support import CONFIG, HOME, UNIT
from tests.qemu import arm64
from tests.qemu.machine import Machine, wait_for
from tests.qemu.payload import GUEST, STANDINS
from tests.rig import GPUS, devices_of
from tests.support import packages
from tests.support.images import GUEST_MODULES

RUNNING = ("enabled", "active")
OBSERVE = "dry_run = true\n"
OWN = sorted(devices_of(GPUS[0]))

# The driver stand-in of the rigs, which needs no kernel module.
START_NODE = """
mkdir -p /run/rig/driver /run/rig/nodes
cat /proc/devices >/run/rig/devices
mount --bind /run/rig/devices /proc/devices
mount --bind /run/rig/driver /proc/driver
python3 /opt/rig/standins/driver.py load
systemctl start docker
mkdir -p /image/bin
cp /bin/busybox /image/bin
tar -C /image -c . | docker import - busybox
"""
DOCKER = {
    "exec-opts": ["native.cgroupdriver=systemd"],
    "bridge": "none",
    "storage-driver": "vfs",
    **dict.fromkeys(("iptables", "ip-forward", "ip-masq"), False),
}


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


@pytest.fixture
def machine(cgroups, kind, tmp_path):
    payload = make_payload(kind, tmp_path / "payload.tar")
    machine = Machine(arm64.build(), payload, cgroups, tmp_path / "console.log")
    try:
        machine.write("/etc/docker/daemon.json", json.dumps(DOCKER))
        machine.run(START_NODE)
        yield machine
        print(machine.run(f"journalctl --quiet --lines=40 --unit={UNIT}"))
    finally:
        machine.stop()


class Container:
    """A GPU container with the rigs' prober in it, which reads /run/ask and writes /run/answers."""

    def __init__(self, machine):
        self._run = machine.run
        id = self._run("docker run -d --network none --gpus device=0 busybox /bin/busybox sleep 86400")
        pid = self._run(f"docker inspect --format '{{{{.State.Pid}}}}' {id}")
        hierarchy = "/sys/fs/cgroup/devices" if machine.cgroups == "v1" else "/sys/fs/cgroup"
        for number in OWN:
            self._run(f"mknod /run/rig/nodes/{number} c {number.replace(':', ' ')}")
        probe = f"python3 /opt/rig/probe.py /run/rig/nodes {hierarchy}/system.slice/docker-{id}.scope {pid}"
        self._run(f"mkfifo /run/ask; : >/run/answers; {probe} <>/run/ask >>/run/answers 2>&1 &")
        assert self._answer() == "ready"

    def ask(self, verb):
        questions = " ".join(f"c:{number}:rw" for number in OWN)
        self._run(f"echo {verb} {questions} >/run/ask")
        return self._answer()

    def _answer(self):
        answer = wait_for(lambda: self._run("cat /run/answers"), "the prober")
        self._run(": >/run/answers")
        return answer

    @contextlib.contextmanager
    def watching(self):
        tally = {}
        assert self.ask("watch") == "watching"
        yield tally
        rounds, allowed = map(int, self.ask("stop").split())
        tally.update(tried=rounds * len(OWN), denied=rounds * len(OWN) - allowed)


@pytest.mark.own_boot
@pytest.mark.parametrize(("cgroups", "kind"), [("v2", "deb"), ("v1", "rpm")])
def test_install_upgrade_and_removal_on_arm64(machine, cgroups, kind, record):
    assert machine.run("uname -m") == "aarch64"
    installer = Installer(machine.run, kind)
    installer.install_first_release()
    machine.write(CONFIG, OBSERVE)
    container, reloads = Container(machine), installer.reloads

    # Unlike a rig, the guest has the CPU controller, which the unit's CPUWeight= brings into play.
    with container.watching() as observed:
        assert "because dry_run is set" in installer.install()
        assert (installer.state, machine.run(f"cat {CONFIG}")) == (RUNNING, OBSERVE.strip())
        assert machine.attempt(f"test -e {HOME}/site").returncode == 1
        installer.remove()
    assert observed["denied"] == 0

    installer.add_trigger()
    machine.write(CONFIG, "")
    with container.watching() as protected:
        installer.install()
    assert installer.state == RUNNING
    # On v1, telling systemd of the devices makes it rewrite the list.
    assert protected["denied"] == 0 or cgroups == "v1"
    machine.run("reconciler selftest")

    with container.watching() as upgraded:
        installer.install()
        assert installer.state == RUNNING
        installer.remove()
    assert (upgraded["denied"], installer.reloads) == (0, reloads)

    with container.watching() as reloaded:
        installer.install_bystander()
    assert installer.reloads > reloads
    assert container.ask("check") == "1" * len(OWN)
    assert (reloaded["denied"] > 0) == (cgroups == "v1")
    record(f"dry run {observed}, install {protected}, upgrade and removal {upgraded}, a reload {reloaded}")
