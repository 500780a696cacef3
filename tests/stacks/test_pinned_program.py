"""Real systemd with BPFProgram=, as crun uses it. crun needs a capability that the rig lacks."""

import time

import pytest

from tests.e2e import steps
from tests.rig import GPUS, devices_of
from tests.rig.container import Container
from tests.support.container import KMSG, NULL
from tests.workbench import shapes

pytestmark = pytest.mark.kernel

PINNED = "/run/bpf/container"
PREAMBLE = f"""
import ctypes, struct, sys
sys.path.insert(0, "/opt/rig")
import syscalls
path = ctypes.create_string_buffer(b"{PINNED}")
"""
PIN = f"""{PREAMBLE}
syscalls._bpf(6, struct.pack("=QI", ctypes.addressof(path), syscalls.load(bytes.fromhex(sys.argv[1]))))
"""
ATTACH = f"""{PREAMBLE}
syscalls.attach(sys.argv[1], syscalls._bpf(7, struct.pack("=Q", ctypes.addressof(path)))[0])
"""


@pytest.fixture
def container(rig):
    """Its unit lists its devices, so only the pinned program can take them."""
    devices = devices_of(GPUS[0])
    rig.sh("mkdir /run/bpf; mount -t bpf bpf /run/bpf")
    rig.run("python3", "-c", PIN, shapes.crun(shapes.allow(NULL)).hex())
    properties = f"--property=BPFProgram=device:{PINNED}", "--property=DevicePolicy=closed"
    rig.sh('systemd-run --scope --unit=job "$@" sleep infinity >/dev/null 2>&1 &', *properties)
    pid = rig.reconciler.wait_until(lambda: rig.sh("pgrep -xf '[a-z/]*sleep infinity' || true"), "the job")
    container = Container(rig, "/system.slice/job.scope", "job", pid, ("systemctl", "stop", "job.scope"))
    assert container.allowed() == set()
    rig.reconciler.configure(f'[[cgroups]]\nmatch = "{container.cgroup}"\ngpus = ["{GPUS[0].uuid}"]')
    rig.reconciler.start()
    container.wait_for_prevention(devices)
    container.wait_for_access(devices)
    rig.settle()
    return container


def test_each_reload_is_repaired_and_named_and_the_risk_is_reported(rig, container):
    for count in (2, 3):
        steps.reload(rig)
        incidents = rig.reconciler.history.wait_for(*["repaired"] * count)
        assert incidents[-1]["trigger"]["kind"] == "daemon-reload"
        container.wait_for_access(devices_of(GPUS[0]))
    assert container.allowed([NULL, KMSG]) == {NULL}
    report = rig.reconciler.audit()
    assert report.of(container)["at_risk"] is True
    assert "BPFProgram=" in report.messages(container)["not-prevented"]


def test_a_reload_is_named_although_its_first_step_was_harmless(rig, container):
    """A reload attaches systemd's own program and then the pinned one. Here the daemon looks in between."""
    rig.run("mv", PINNED, f"{PINNED}-hidden")
    steps.reload(rig)
    rig.settle()
    time.sleep(0.5)
    assert container.allowed() == devices_of(GPUS[0])

    rig.run("mv", f"{PINNED}-hidden", PINNED)
    rig.run("python3", "-c", ATTACH, f"/sys/fs/cgroup{container.cgroup}")
    incidents = rig.reconciler.history.wait_for("repaired", "repaired")
    assert incidents[-1]["trigger"]["kind"] == "daemon-reload"
