"""What the daemon says that it saved, against what happens to an unprotected twin."""

import pytest

from tests.rig import GPUS, devices_of, paused

from . import steps
from .steps import LONG, SPARE, start_daemon

pytestmark = pytest.mark.kernel

PREVENTED = "losses_prevented_total"


def run(rig, *gpus, name=None):
    container = rig.docker.run("--gpus", f'"device={",".join(gpu.uuid for gpu in gpus)}"', name=name)
    container.devices = devices_of(*gpus)
    return container


def wait_until_protected(daemon, count):
    daemon.wait_for("preventions_total", count, result="applied")
    daemon.wait_for("containers_at_risk", 0)


def after_a_sweep(daemon):
    """The count, once every container has been checked again."""
    swept_at = daemon.metric("last_sweep_timestamp_seconds")
    daemon.reload()
    daemon.wait_until(lambda: daemon.metric("last_sweep_timestamp_seconds") > swept_at, "a sweep")
    return daemon.metric(PREVENTED)


def test_ten_reloads_beside_three_protected_containers_are_thirty_prevented_losses(rig):
    containers = [run(rig, gpu) for gpu in GPUS[:3]]
    # These would have lost nothing.
    rig.docker.run()
    rig.docker.run("--gpus=all", "--device-cgroup-rule=a *:* rwm")
    daemon = start_daemon(rig, prevent=True)
    wait_until_protected(daemon, 3)
    assert after_a_sweep(daemon) == 0

    for count in range(1, 11):
        steps.reload(rig)
        daemon.wait_for(PREVENTED, 3 * count)

    assert (after_a_sweep(daemon), daemon.metric("drift_total")) == (30, 0)
    assert all(container.allowed() == container.devices for container in containers)


def add_a_device(_rig, container):
    container.set_property(f"DeviceAllow=/dev/char/{SPARE} rw")


def start_a_unit(rig, _container):
    rig.run("systemd-run", "--wait", "true")


def enter(rig, container):
    rig.docker("exec", container.id, "true")


def walk_the_cgroups(rig, _container):
    """As a monitoring agent does. It raises the same event as a rewrite."""
    rig.run("ls", "-R", "/sys/fs/cgroup/system.slice")


FOR_ONE = (steps.set_property, add_a_device, enter)
FOR_ALL = (steps.reload, start_a_unit, steps.reexec, start_a_unit, walk_the_cgroups)


@pytest.mark.parametrize("stack", [{}, {"debian": 13}] + LONG * [{"systemd": 247}], ids=str)
def test_the_count_is_what_an_unprotected_twin_loses(boot, stack):
    rig = boot(**stack)
    protected, twin = run(rig, GPUS[0]), run(rig, GPUS[0], name="twin")
    rig.write("/run/twin.toml", "prevent = false\n")
    rig.reconciler.once("twin", "--config=/run/twin.toml")
    daemon = start_daemon(rig, prevent=True, exclude=["twin"])
    wait_until_protected(daemon, 1)

    lost, counted = [], []
    for trigger in (*FOR_ONE, *FOR_ALL):
        before = daemon.metric(PREVENTED)
        for container in (protected, twin) if trigger in FOR_ONE else (twin,):
            trigger(rig, container)
        rig.systemctl("is-active", twin.unit)  # systemd has applied the change when it answers again
        lost.append(twin.allowed() != twin.devices)
        counted.append(after_a_sweep(daemon) - before)
        if lost[-1]:
            rig.reconciler.once("twin", "--config=/run/twin.toml")
        assert (protected.allowed(), twin.allowed()) == (protected.devices, twin.devices)

    assert counted == lost
    assert 3 <= sum(lost) < len(lost)


def test_our_own_changes_and_rewrites_that_we_did_not_see_are_not_counted(rig):
    container = run(rig, *GPUS[:3])
    daemon = start_daemon(rig, prevent=True)
    wait_until_protected(daemon, 1)

    first, second = (f"nvidia{gpu.minor}" for gpu in GPUS[:2])
    rig.reconciler("release", container.name, first)
    with paused(daemon):
        rig.reconciler("release", container.name, second)
    rig.reconciler("release", container.name, first, "--undo")
    daemon.wait_until(lambda: container.unit_devices() >= devices_of(GPUS[0]), "the entry")
    assert not container.unit_devices() >= devices_of(GPUS[1])
    assert after_a_sweep(daemon) == 0

    daemon.stop()
    steps.reload(rig)
    daemon = start_daemon(rig, prevent=True)
    assert after_a_sweep(daemon) == 0
    steps.reload(rig)
    daemon.wait_for(PREVENTED, 1)


def test_entries_that_the_operator_added_save_nothing_for_us(rig):
    container = run(rig, GPUS[0])
    container.set_property(*(f"DeviceAllow=/dev/char/{number} rw" for number in container.devices))
    daemon = start_daemon(rig, prevent=True)
    steps.reload(rig)
    assert (container.allowed(), after_a_sweep(daemon)) == (container.devices, 0)
