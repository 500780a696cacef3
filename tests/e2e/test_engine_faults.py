"""With Docker, D-Bus or systemd in trouble, the daemon goes on repairing, shows it, and recovers unaided."""

import signal

import pytest

from tests.rig import GPUS, devices_of, paused, wait_until

from . import steps
from .steps import see_daemon_repair, start_daemon, wait_for_metric, wait_for_prevention

pytestmark = pytest.mark.kernel

DEVICES = devices_of(GPUS[0])
IMPATIENT = {"sweep_interval": 1, "source_timeout": 1}


def see_docker_work_again(rig, daemon):
    wait_for_metric(rig, "source_up", 1, source="docker")
    # Only Docker's API knows a container's name.
    container = rig.docker.run("--gpus=device=2", name="afterwards")
    wait_for_metric(rig, "container_missing_devices", 0, container="afterwards")
    see_daemon_repair(rig, daemon, container, devices_of(GPUS[2]))


def test_dockerd_hangs(rig):
    container = rig.docker.run("--gpus=device=0")
    daemon = start_daemon(rig, **IMPATIENT)
    with paused(rig.docker.process):
        see_daemon_repair(rig, daemon, container, DEVICES)
        wait_for_metric(rig, "source_up", 0, source="docker")
        see_daemon_repair(rig, daemon, container, DEVICES)
        assert rig.reconciler.request("/healthz")[0] == 200
    see_docker_work_again(rig, daemon)


def test_a_repair_does_not_wait_for_a_hung_dockerd(rig):
    container = rig.docker.run("--gpus=device=0")
    daemon = start_daemon(rig, sweep_interval=1, source_timeout=300)
    wait_until(lambda: rig.sh("ss --no-header --unix src /var/run/docker.sock"), "the event stream")
    # The daemon hears of the new name only once dockerd cannot answer its question.
    with paused(daemon):
        rig.docker("rename", container.id, "renamed")
        rig.docker.process.send_signal(signal.SIGSTOP)
    unread = "ss --no-header --unix --all src /var/run/docker.sock | awk '$3 > 0'"
    wait_until(lambda: rig.sh(unread), "a request to be stuck in dockerd's socket")
    see_daemon_repair(rig, daemon, container, DEVICES)


def test_a_restarted_daemon_does_not_wait_for_a_hung_dockerd(rig):
    container = rig.docker.run("--gpus=device=0")
    start_daemon(rig, source_timeout=300).stop()
    rig.docker("rename", container.id, "renamed")
    steps.wipe(rig, container)
    with paused(rig.docker.process):
        rig.spawn("reconciler", "run")
        steps.wait_for_access(container, DEVICES)
    wait_for_metric(rig, "container_missing_devices", 0, container="renamed")


def test_a_restarted_daemon_honours_an_exclusion_by_a_new_name(rig):
    container = rig.docker.run("--gpus=device=0")
    start_daemon(rig, exclude=["left-*"]).stop()
    rig.docker("rename", container.id, "left-alone")
    steps.wipe(rig, container)
    rig.reconciler.start().wait_for("containers", 1, state="ignored")
    assert container.allowed() == set()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_dockerd_goes_and_comes_back(rig, how):
    container = rig.docker.run("--gpus=device=0")
    daemon = start_daemon(rig, **IMPATIENT)
    rig.docker.process.stop(how)
    wait_for_metric(rig, "source_up", 0, source="docker")
    see_daemon_repair(rig, daemon, container, DEVICES)
    rig.docker.start()
    see_docker_work_again(rig, daemon)
    steps.wait_for_access(container, DEVICES)


def test_dockers_events_are_followed_again_without_a_sweep(rig):
    rig.docker("version")
    daemon = start_daemon(rig)
    rig.docker.process.stop()
    wait_for_metric(rig, "source_up", 0, source="docker")
    rig.docker.start()
    see_docker_work_again(rig, daemon)


def test_once_with_dockerd_hung_still_handles_other_engines(rig):
    ignored = rig.docker.run("--gpus=device=0", "--label=gpu-cgroup-reconciler/ignore=true")
    other = rig.podman.run("--env=NVIDIA_VISIBLE_DEVICES=0")
    steps.wipe(rig, ignored, other)
    with paused(rig.docker.process):
        report = steps.repair_once(rig, source_timeout=1)
    assert other.allowed() == DEVICES
    # Its label cannot be read, so whether it wants a repair cannot be known.
    assert (report.status, report.of(ignored)["state"]) == (2, "unknown")
    assert ignored.allowed() == set()


def test_dbus_goes_and_comes_back(rig):
    container = rig.docker.run("--gpus=device=0")
    runtimes_list = container.unit_property("DeviceAllow")
    daemon = start_daemon(rig, prevent=True, **IMPATIENT)
    wait_for_prevention(container, DEVICES)

    rig.systemctl("stop", "dbus.socket", "dbus.service")
    with paused(daemon):
        steps.replace_device_list(container, runtimes_list)
        assert container.allowed() == set()
    steps.wait_for_access(container, DEVICES)
    wait_for_metric(rig, "source_up", 0, source="systemd")

    rig.systemctl("start", "dbus.socket", "dbus.service")
    wait_for_prevention(container, DEVICES)
    wait_for_metric(rig, "source_up", 1, source="systemd")
    assert daemon.stop() == 0
    steps.reload(rig)
    assert container.allowed() == DEVICES


def test_systemd_is_re_executed(rig):
    first = rig.docker.run("--gpus=device=0")
    daemon = start_daemon(rig, prevent=True)
    wait_for_prevention(first, DEVICES)
    steps.reexec(rig)
    second = rig.docker.run("--gpus=device=0")
    wait_for_prevention(second, DEVICES)
    wait_for_metric(rig, "source_up", 1, source="systemd")
    assert daemon.stop() == 0
    steps.reexec(rig)
    assert first.allowed() == second.allowed() == DEVICES


def test_repairs_follow_each_re_execution(rig):
    container = rig.docker.run("--gpus=device=0")
    daemon = start_daemon(rig)
    with paused(daemon):
        steps.reexec(rig)
        assert container.allowed() == set()
    for repairs in range(1, 5):
        steps.wait_for_repairs(rig, repairs)
        steps.wait_for_access(container, DEVICES)
        assert len(container.filter()) == 2
        steps.reexec(rig)


def test_a_container_replaced_under_the_same_name_inherits_nothing(any_rig):
    rig = any_rig
    container = rig.docker.run("--gpus=device=0", name="job")
    daemon = start_daemon(rig)
    see_daemon_repair(rig, daemon, container, DEVICES)

    # The daemon hears of the exit and of the start together.
    with paused(daemon):
        container.remove()
        container = rig.docker.run("--gpus=device=3", name="job")
    see_daemon_repair(rig, daemon, container, devices_of(GPUS[3]))

    container.remove()
    container = rig.docker.run(name="job")
    wait_for_metric(rig, "containers", 0)
    assert container.allowed() == set()


def test_a_restarted_container_is_followed_into_its_new_cgroup(any_rig):
    rig = any_rig
    container = rig.docker.run("--gpus=device=0")
    daemon = start_daemon(rig)
    with paused(daemon):
        container.close()
        rig.docker("restart", "--time=0", container.id)
        container = rig.docker.container(container.name)
    for _ in range(2):
        see_daemon_repair(rig, daemon, container, DEVICES)


def test_with_dockerd_down_a_name_is_never_taken_for_another_containers_id(rig):
    other = rig.docker.run("--gpus=device=0")
    recorded = rig.docker.run("--gpus=device=1", name=other.id[:8])
    steps.repair_once(rig)
    rig.docker.run("--gpus=device=2", name=other.id[:9])  # it has no record
    rig.docker.process.stop()

    for command in (["release", other.id[:9]], ["once", other.id[:9], "--trust-mounts"]):
        done = rig.run("reconciler", *command, check=False)
        assert (done.returncode, "may be the name of another one" in done.stderr) == (2, True)
    rig.run("reconciler", "release", other.id[:8])
    steps.wipe(rig, other, recorded)
    steps.repair_once(rig)
    assert other.allowed() == DEVICES
    assert recorded.allowed() == devices_of(GPUS[1]) & DEVICES
