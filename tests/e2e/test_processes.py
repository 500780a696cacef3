"""The observer and restarts under real Docker and systemd, where the daemon is in a nested PID namespace."""

import pytest

from tests.patches import kernels
from tests.rig import GPUS, paused
from tests.rig.product import UNIT

from .steps import reload, start_daemon

pytestmark = pytest.mark.cgroup_v2

GPU = ("--gpus", f"device={GPUS[0].uuid}")
LABEL = "--label=gpu-cgroup-reconciler/restart=true"
TRY = "true </dev/nvidiactl"
GET_NS_PID = 120


def run(rig, container, script, *options):
    """Returns its PIDs in the rig and in the container, once it has become `sleep`."""

    def sleepers():
        return set(rig.sh("pgrep -af '^sleep 77' || true").splitlines())

    known = sleepers()
    rig.docker("exec", "--detach", *options, container.id, "sh", "-c", f"{script}; exec sleep 77$$")
    [(pid, _, argument)] = map(str.split, rig.wait_until(lambda: sleepers() - known, "the job"))
    return int(pid), int(argument.removeprefix("77"))


def both_pids(incident):
    return {(each["pid"], each["container_pid"]) for each in incident["processes"]}


def test_each_process_has_our_pid_and_the_containers(rig):
    container = rig.docker.run(*GPU)
    with paused(start_daemon(rig)):
        reload(rig)
        stuck = run(rig, container, TRY)
        run(rig, container, "true")
        ended = int(rig.docker("exec", container.id, "sh", "-c", f"{TRY}; echo $$"))
    [incident] = rig.reconciler.history.wait_for("repaired")
    assert (incident["named_by"], incident["possible_processes"]) == ("observer", [])
    assert both_pids(incident) == {stuck, (None, ended)}
    text = " ".join(rig.reconciler("explain", container.name).stdout.split())
    assert f"PID {stuck[0]} (sleep, PID {stuck[1]} in the container)" in text
    assert f"/dev/nvidiactl {stuck[0]} {stuck[1]} sleep" in text


def test_without_the_helper_for_namespaces_it_falls_back(rig):
    container = rig.docker.run(*GPU)
    with paused(start_daemon(rig, patch=kernels.without_helpers(GET_NS_PID))):
        reload(rig)
        rig.sh("sleep 0.03")
        stuck = run(rig, container, TRY)
        rig.sh("sleep 0.03")
    [incident] = rig.reconciler.history.wait_for("repaired")
    assert (incident["named_by"], both_pids(incident)) == ("inference", {stuck})
    assert "6.10 in a nested PID namespace" in " ".join(rig.reconciler("status").stdout.split())


def test_the_service_ends_another_users_process_in_a_container_with_the_label(rig):
    rig.write(f"/etc/systemd/system/{UNIT.name}", UNIT.read_text())
    container = rig.docker.run(*GPU, LABEL)
    rig.reconciler.configure(prevent=False, dry_run=True)
    rig.systemctl("start", UNIT.name)
    reload(rig)
    stuck, bystander = (run(rig, container, script, "--user=1000") for script in (TRY, "true"))
    rig.reconciler.configure(prevent=False)
    rig.systemctl("kill", "--signal=HUP", "--kill-who=main", UNIT.name)
    rig.reconciler.wait_for("signals_total", 1, signal="SIGTERM")
    rig.wait_until(lambda: rig.run("test", "-e", f"/proc/{stuck[0]}", check=False).returncode, "its end")
    rig.run("test", "-e", f"/proc/{bystander[0]}")
