"""No update or start fails because of the daemon. runc rc93 reads the v1 list back, so it is touchy."""

import random
import time

import pytest

from tests.patches import timing
from tests.rig import GPUS, devices_of

from .steps import LONG, docker_update, replay_systemd, start_daemon, wait_for_access, wait_for_prevention

pytestmark = pytest.mark.kernel

DEVICES = devices_of(GPUS[0])


def test_every_update_succeeds(rig_rc93):
    rig = rig_rc93
    container = rig.docker.run("--gpus=device=0")
    start_daemon(rig, prevent=True)
    updates = 500 if LONG else 40
    errors = []
    for number in range(updates):
        done = rig.run("docker", "update", f"--cpu-shares={100 + number}", container.id, check=False)
        if done.returncode:
            errors.append(done.stderr)
        # Half of the updates meet a repaired list; the others may meet a repair under way.
        if number % 2:
            wait_for_access(container, DEVICES)

    repairs = rig.reconciler.metric("repairs_total", result="repaired")
    print(f"{updates} updates, {len(errors)} failed, {repairs:.0f} repairs")
    assert errors == []
    assert repairs >= updates / 2 - 1
    assert rig.reconciler.metric("repairs_total", result="failed") == 0


def test_an_update_just_after_a_monitors_read_and_a_wipe_succeeds(rig_rc93):
    """The read and the wipe look like the start of an update, whose read-back is still due."""
    rig = rig_rc93
    container = rig.docker.run("--gpus=device=0")
    start_daemon(rig)
    for _ in range(70 if LONG else 8):
        container.filter()
        replay_systemd(rig, container)
        docker_update(rig, container)
        wait_for_access(container, DEVICES)


@pytest.mark.cgroup_v1
def test_updates_in_a_row_succeed_on_a_container_with_hundreds_of_devices(boot):
    """Each update begins during a repair, and between two of its writes."""
    rig = boot(1, runc="rc93", mig=True)
    asks = ("--env=NVIDIA_VISIBLE_DEVICES=all", "--env=NVIDIA_MIG_MONITOR_DEVICES=all")
    container = rig.docker.run("--runtime=nvidia", "--cap-add=SYS_ADMIN", *asks)
    given = container.allowed()
    start_daemon(rig, prevent=True, patch=timing.slow_writes())
    for number in range(4):
        rig.docker("update", f"--cpu-shares={100 + number}", container.id)
        container.wait_until(container.allowed, "the repair to begin")
    container.wait_for(given)
    assert rig.reconciler.metric("fights_total") == 0


@pytest.mark.cgroup_v1
def test_updates_in_a_row_succeed_beside_a_daemon_that_is_starved_of_cpu(boot):
    rig = boot(1, runc="rc93", mig=True)
    asks = ("--env=NVIDIA_VISIBLE_DEVICES=all", "--env=NVIDIA_MIG_MONITOR_DEVICES=all")
    containers = rig.docker.run("--runtime=nvidia", "--cap-add=SYS_ADMIN", *asks), rig.docker.run("--gpus=1")
    given = [container.allowed() for container in containers]
    # It shares one CPU with three busy loops, and never backs off.
    start_daemon(rig, patch=timing.never_backs_off() + timing.on_the_first_cpu())
    for _ in range(3):
        rig.spawn("taskset", "1", "sh", "-c", "while :; do :; done")
    rounds = 1500 if LONG else 10
    for number in range(rounds):
        for container in containers:
            rig.docker("update", f"--cpu-shares={100 + number}", container.id)
            time.sleep(random.uniform(0, 0.03))
    for container, devices in zip(containers, given, strict=True):
        container.wait_for(devices)
    print(f"{2 * rounds} updates, {rig.reconciler.metric('repairs_total', result='repaired'):.0f} repairs")


def test_a_denial_by_hand_counts_although_an_update_follows(rig_rc93):
    rig = rig_rc93
    container = rig.docker.run('--gpus="device=0,1"')
    start_daemon(rig, patch=timing.still_for(5))
    rig.sh(
        f"cd {container.directory}; cat devices.list; echo 'c {GPUS[1].number} rwm' >devices.deny; sleep 1"
    )
    docker_update(rig, container)
    rig.reconciler.wait_for("findings", 1, code="released")
    container.wait_for(DEVICES)


def test_once_disturbs_no_update_either(rig_rc93):
    rig = rig_rc93
    container = rig.docker.run("--gpus=device=0")
    audits = rig.spawn("sh", "-c", "while :; do reconciler once; done")
    updates = 500 if LONG else 60
    for number in range(updates):
        rig.run("docker", "update", f"--cpu-shares={100 + number}", container.id)
    wait_for_access(container, DEVICES)
    print(f"{updates} updates, {audits.log.count('result=repaired')} repairs")


def test_every_start_succeeds(any_rig):
    rig = any_rig
    rig.docker("version")
    start_daemon(rig, prevent=True)
    starts = 200 if LONG else 10
    for _ in range(starts):
        container = rig.docker.run("--gpus=device=0")
        assert container.allowed() == DEVICES
        if rig.version == 2:
            wait_for_prevention(container, DEVICES)
        container.remove()

    print(f"{starts} starts")
    # A container that is still being set up has lost nothing.
    assert rig.reconciler.metric("repairs_total") == rig.reconciler.metric("drift_total") == 0
