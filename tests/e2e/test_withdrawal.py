"""Our entries in a real unit end with their reason, and nobody else's do."""

import signal

import pytest

from tests import patches, released
from tests.rig import GPUS, NVIDIA_DEVICES, UVM, UVM_TOOLS, Pod, devices_of, wait_until
from tests.support.engines import HOOK

from . import steps
from .steps import SPARE, listed_devices, start_daemon, wait_for_prevention

pytestmark = pytest.mark.kernel

GPU = GPUS[1]
ONE_GPU = f"--gpus=device={GPU.uuid}"
DEVICES = devices_of(GPU)


def test_an_allocation_that_arrives_after_we_told_systemd(systemd_rig):
    rig = systemd_rig
    daemon = start_daemon(rig, prevent=True)
    pod, container = steps.start_greedy_pod(rig, GPU)
    wait_for_prevention(container, devices_of(*GPUS))
    with container.watching(DEVICES) as tally:
        rig.kubelet.allocate(pod)
        wait_until(lambda: listed_devices(container) & NVIDIA_DEVICES == DEVICES, "the withdrawal")
        rig.settle()
    assert (tally.denied, daemon.stop()) == (0, 0)
    [line] = [line for line in daemon.log.splitlines() if "result=withdrawn" in line]
    assert [gpu.number in line for gpu in GPUS] == [gpu != GPU for gpu in GPUS]
    steps.reload(rig)
    assert container.allowed() == DEVICES


def test_the_owners_entries_for_the_same_devices_stay(rig):
    pod, container = steps.start_greedy_pod(rig, GPU)
    owners = [f"/dev/char/{GPUS[0].number} r", f"/dev/char/{GPUS[2].number} rwm"]
    container.set_property(*(f"DeviceAllow={entry}" for entry in owners))
    rig.reconciler.once()
    container.set_property(f"DeviceAllow={GPUS[3].path} rw")
    rig.kubelet.allocate(pod)
    rig.reconciler.once()
    entries = {
        entry for entry in container.unit_property("DeviceAllow") if "195:" in entry or "nvidia" in entry
    }
    ours = {f"/dev/char/{GPU.number} rwm", "/dev/char/195:255 rwm", f"/dev/char/{GPUS[3].number} m"}
    assert entries == {*owners, f"{GPUS[3].path} rw", *ours}


@pytest.mark.parametrize("settings", [{}, {"prevent": False}, {"exclude": ["*"]}], ids=str)
def test_a_narrower_grant_setting(rig, settings):
    container = rig.docker.run(ONE_GPU)
    steps.wipe(rig, container)
    daemon = start_daemon(rig, prevent=True, grant="major")
    wait_until(lambda: "char-195 rwm" in container.unit_property("DeviceAllow"), "the wide entry")
    assert container.allowed() == NVIDIA_DEVICES

    with container.watching(DEVICES) as tally:
        rig.reconciler.configure(**settings)
        daemon.send_signal(signal.SIGHUP)
        wait_for_prevention(container, DEVICES)
        rig.settle()
    assert (tally.denied, daemon.stop()) == (0, 0)
    assert not {"char-195 rwm", "char-508 rwm"} & set(container.unit_property("DeviceAllow"))
    steps.reload(rig)
    assert container.allowed() == DEVICES


def test_a_moved_major_is_not_withdrawn_at_the_cost_of_anothers_grant(rig):
    spare = f"--device-cgroup-rule=c {SPARE} r"
    contested, plain = rig.docker.run(ONE_GPU, spare), rig.docker.run(ONE_GPU)
    rig.reconciler.once()
    grant = f"import runpy; runpy.run_path({HOOK!r})['grant_v2']({contested.directory!r}, [(120, 0)])"
    rig.run("python3", "-c", grant)
    before = contested.unit_property("DeviceAllow")

    rig.load_driver(uvm_major=505)
    report = rig.reconciler.once()

    assert (contested.unit_property("DeviceAllow"), contested.allowed([SPARE])) == (before, {SPARE})
    assert ("stale-grant" in report.codes(contested), "stale-grant" in report.codes(plain)) == (True, False)
    numbers = ["505:0", "505:1", UVM, UVM_TOOLS]
    assert listed_devices(plain) & set(numbers) == plain.allowed(numbers) == {"505:0", "505:1"}


def test_the_first_releases_entries_are_no_evidence_and_are_never_withdrawn(rig):
    released.unpack(rig.path("/opt/released"))
    container = rig.docker.run(ONE_GPU)
    pod, greedy = steps.start_greedy_pod(rig, GPU)
    unserved = Pod("unserved", GPUS[:1])
    rig.kubelet.allocate(unserved)
    without_hook = rig.kubelet.run_cri(unserved, "--runc-binary=/usr/sbin/runc")
    steps.wipe(rig, container, greedy, without_hook)
    assert rig.reconciler("once", patch=patches.from_folder("/opt/released")).returncode == 0
    assert GPUS[0].number in listed_devices(without_hook) & without_hook.allowed()
    entries = set(greedy.unit_property("DeviceAllow"))

    rig.kubelet.allocate(unserved, pod)
    with container.watching(DEVICES) as tally:
        start_daemon(rig, prevent=True)
        steps.reload(rig)
    report = rig.reconciler.audit()

    assert (tally.denied, report.of(container)["state"], len(container.filter())) == (0, "ok", 2)
    assert (report.of(without_hook)["expected"], without_hook.allowed()) == ([], set())
    assert report.of(without_hook)["excess"] == [GPUS[0].number]  # in its unit alone
    assert (set(greedy.unit_property("DeviceAllow")), len(report.of(greedy)["excess"])) == (entries, 3)
