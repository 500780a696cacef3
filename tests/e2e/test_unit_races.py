"""The owner changes a unit after we have read it, and before our own change arrives."""

import pytest

from tests.patches import timing
from tests.rig import GPUS, NVIDIA_DEVICES, devices_of

from . import steps
from .steps import NULL, SPARE, ZERO, listed_devices

pytestmark = pytest.mark.kernel

GPU = GPUS[0]
DEVICES = devices_of(GPU)


def once_with_a_change_by_the_owner(rig, container, *assignments):
    change = "systemctl", "set-property", "--runtime", container.unit, *assignments
    done = rig.reconciler("once", patch=timing.runs_after_planning_a_change(*change))
    assert done.returncode == 0, done.stdout + done.stderr
    steps.reload(rig)


def test_a_filter_that_the_owner_lifts_stays_lifted(rig):
    container = rig.docker.run(f"--gpus=device={GPU.uuid}", f"--device-cgroup-rule=c {SPARE} rwm")
    once_with_a_change_by_the_owner(rig, container, "DevicePolicy=auto", "DeviceAllow=")
    assert container.unit_property("DeviceAllow") == []
    assert container.allowed([SPARE, *DEVICES]) == {SPARE, *DEVICES}


def test_an_addition_does_not_bring_back_a_device_that_the_owner_took(rig):
    """runc leaves the spare out of the unit, so our addition would have carried it."""
    container = rig.docker.run(f"--gpus=device={GPU.uuid}", f"--device-cgroup-rule=c {SPARE} rwm")
    assert container.allowed([SPARE]) == {SPARE}
    once_with_a_change_by_the_owner(rig, container, "DeviceAllow=", f"DeviceAllow=/dev/char/{NULL} rwm")
    assert container.allowed([NULL, SPARE, *DEVICES]) == {NULL, *DEVICES}


def test_a_withdrawal_does_not_bring_back_a_device_that_the_owner_took(rig):
    pod, container = steps.start_greedy_pod(rig, GPU)
    rig.reconciler.once()
    rig.kubelet.allocate(pod)
    entries = container.unit_property("DeviceAllow")
    kept = [f"DeviceAllow={entry}" for entry in entries if not entry.startswith(f"/dev/char/{ZERO} ")]
    assert len(kept) == len(entries) - 1

    once_with_a_change_by_the_owner(rig, container, "DeviceAllow=", *kept)
    assert container.allowed([NULL, ZERO]) == {NULL}
    assert container.allowed() == DEVICES <= listed_devices(container)


def test_an_entry_that_the_owner_adds_first_does_not_become_ours(rig):
    pod, container = steps.start_greedy_pod(rig, GPU)
    owners = GPUS[1].number
    once_with_a_change_by_the_owner(rig, container, f"DeviceAllow=/dev/char/{owners} rwm")

    rig.kubelet.allocate(pod)
    rig.reconciler.once()
    assert listed_devices(container) & NVIDIA_DEVICES == {owners, *DEVICES}


@pytest.mark.parametrize(
    ("assignments", "left"),
    [
        (["DevicePolicy=auto", "DeviceAllow="], {NULL, ZERO, SPARE}),
        (["DeviceAllow=", f"DeviceAllow=/dev/char/{NULL} rwm"], {NULL}),
        (["DeviceAllow="], set()),
    ],
    ids=["lifted", "narrowed", "emptied"],
)
def test_our_change_is_taken_back_if_the_owners_crosses_it(rig, assignments, left):
    container = rig.docker.run(f"--gpus=device={GPU.uuid}", f"--device-cgroup-rule=c {SPARE} rwm")
    change = "systemctl", "set-property", "--runtime", container.unit, *assignments
    done = rig.reconciler("once", patch=timing.runs_before_sending_a_change(*change))
    assert done.returncode == (0 if left else 1), done.stderr
    assert container.allowed([NULL, ZERO, SPARE, *DEVICES]) == (left and left | DEVICES)
    assert bool(container.unit_property("DeviceAllow")) == (left == {NULL})


@pytest.mark.parametrize("change", ["narrowed", "widened", "lifted"])
def test_a_withdrawal_keeps_the_owners_change_that_crosses_it(systemd_rig, change):
    rig = systemd_rig
    pod, container = steps.start_greedy_pod(rig, GPU)
    rig.reconciler.once()
    rig.kubelet.allocate(pod)
    entries = [f"DeviceAllow={entry}" for entry in container.unit_property("DeviceAllow")]
    assignments, left = {
        "narrowed": (["DeviceAllow=", *(each for each in entries if f"/{ZERO} " not in each)], {NULL}),
        "widened": ([f"DeviceAllow=/dev/char/{SPARE} rwm"], {NULL, ZERO, SPARE}),
        "lifted": (["DevicePolicy=auto", "DeviceAllow="], {NULL, ZERO, SPARE}),
    }[change]
    command = "systemctl", "set-property", "--runtime", container.unit, *assignments
    done = rig.reconciler("once", patch=timing.runs_before_sending_a_change(*command))
    assert done.returncode == 0, done.stdout + done.stderr

    listed = listed_devices(container)
    assert listed & {NULL, ZERO, SPARE} == (set() if change == "lifted" else left)
    assert listed & NVIDIA_DEVICES == (set() if change == "lifted" else DEVICES)
    assert bool(container.unit_property("DeviceAllow")) == (change != "lifted")
    assert container.allowed([NULL, ZERO, *DEVICES]) == left - {SPARE} | DEVICES
