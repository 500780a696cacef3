"""With the sweep out of the way, the daemon's picture of a real node stays true."""

import pytest

from tests.rig import GPUS, devices_of, paused, wait_until

from . import steps
from .steps import start_daemon, wait_for_metric, wait_for_prevention

pytestmark = pytest.mark.kernel

DEVICES = devices_of(GPUS[0])


def test_a_device_policy_on_the_parent_slice_is_noticed_at_once(rig):
    container = rig.docker.run("--gpus=device=0", "--cgroup-parent=jobs.slice")
    start_daemon(rig, prevent=True)
    wait_for_prevention(container, DEVICES)
    wait_for_metric(rig, "containers_at_risk", 0)
    rig.systemctl("set-property", "--runtime", "jobs.slice", "DevicePolicy=closed")
    assert container.allowed() == set()
    wait_for_metric(rig, "findings", 1, code="parent-denies")
    assert rig.reconciler.metric("containers", state="failed") == 1


def test_a_rename_that_was_missed_while_dockerd_restarted_is_caught_up_with(rig):
    renamed, neighbour = rig.docker.run("--gpus=device=0"), rig.docker.run("--gpus=device=0")
    daemon = start_daemon(rig, exclude=["left-alone"])
    wait_until(lambda: rig.sh("ss --no-header --unix src /var/run/docker.sock"), "the event stream")
    # The rename comes before the daemon can have subscribed again.
    with paused(daemon):
        rig.docker.process.stop()
        rig.docker.start()
        rig.docker("rename", renamed.id, "left-alone")
    wait_for_metric(rig, "containers", 1, state="ignored")

    with paused(daemon):
        steps.wipe(rig, renamed, neighbour)
    steps.wait_for_access(neighbour, DEVICES)
    assert renamed.allowed() == set()


def test_a_restart_during_a_reload_is_not_taken_for_a_reset_of_the_device_list(rig):
    container = rig.docker.run("--gpus=device=0")
    daemon = start_daemon(rig, prevent=True, source_timeout=300)
    wait_for_prevention(container, DEVICES)
    wait_for_metric(rig, "containers_at_risk", 0)
    bus = rig.systemctl("show", "--property=MainPID", "--value", "dbus.service")

    # The reload makes the daemon ask about the old scope, and the answers come from the new one.
    with paused(daemon):
        steps.reload(rig)
        rig.run("kill", "-STOP", bus)
    unread = f"ss --no-header --unix --processes | grep 'pid={daemon.pid},' | awk '$4 > 0'"
    wait_until(lambda: rig.sh(unread), "a question to be stuck in the bus's socket")
    with paused(daemon):
        rig.run("kill", "-CONT", bus)
        container.close()
        rig.docker("restart", "--time=0", container.id)

    wait_for_prevention(rig.docker.container(container.name), DEVICES)
    assert rig.reconciler.metric("prevention_resets_total") == 0
    assert daemon.stop() == 0
    assert "device list was reset" not in daemon.log
