"""No incident is lost or misdated: not by a kill, a crowd, another repairer or a wrong clock."""

import signal
import time

import pytest

from reconciler.incidents import recorder
from tests import released
from tests.patches import faults, kernels
from tests.support.daemon import paused
from tests.support.history import pids, printed_by, unix_time
from tests.workbench import files
from tests.workbench.files import with_companions

pytestmark = pytest.mark.kernel

GIVEN = with_companions(0)
HOUR, YEAR = 3600, 365 * 86400


@pytest.mark.parametrize("next_comes", ["once", "daemon"])
def test_a_kill_just_after_the_repair(bench, next_comes):
    container = bench.healthy(0)
    daemon = bench.daemon(patch=faults.killed_after_the_writes())
    with paused(daemon):
        container.wipe()
        lost_by = time.time()
        stuck = bench.processes.start(container)
    assert (daemon.process.wait(30), container.allowed(), bench.history()) == (-signal.SIGKILL, GIVEN, [])
    bystander = bench.processes.start(container)

    bench.once(dry_run=True)
    assert bench.history() == []
    getattr(bench, next_comes)()
    [incident] = bench.history()
    assert (incident["state"], set(incident["devices"])) == ("repaired", GIVEN)
    assert unix_time(incident["lost_after"]) < lost_by < unix_time(incident["restored_at"])
    named = pids(incident["processes"] + incident["possible_processes"])
    assert stuck.pid in named and bystander.pid not in named

    # It is finished only once, even if the history begins anew.
    bench.history_file.unlink()
    bench.once()
    assert bench.history() == []


def test_a_second_loss_before_the_next_look_is_a_second_incident(bench):
    container = bench.healthy(0).wipe()
    bench.cli("once", patch=faults.killed_before_the_history())
    time.sleep(0.05)
    container.wipe()
    bench.once()
    first, second = bench.history()
    # Each incident reads the clock for its own dates, so one moment can be printed a little apart.
    assert unix_time(first["restored_at"]) < unix_time(second["lost_after"]) + 0.02
    assert second["state"] == "repaired"


def test_a_kill_between_the_note_and_the_repair_leaves_one_incident(bench):
    container = bench.healthy(0).wipe()
    bench.cli("once", patch=faults.killed_before_the_writes())
    assert "trusted.gpu-cgroup-reconciler.repairing" in container.attributes()
    bench.daemon("--dry-run").stop()
    assert [incident["state"] for incident in bench.history()] == ["ongoing"]
    bench.once()
    assert [incident["state"] for incident in bench.history()] == ["repaired"]


def test_a_repair_that_fails_leaves_no_note(v1):
    container = v1.healthy(0)
    v1.once()
    v1.cgroup("/k8s.io").deny(*GIVEN)
    for _ in range(2):
        assert v1.once().state(container) == "failed"
    assert [incident["state"] for incident in v1.history()] == ["ongoing"]


def test_more_losses_at_once_than_the_backlog_holds(v2, monkeypatch):
    assert recorder.BATCH < recorder.MAX_INCIDENTS
    monkeypatch.setattr(recorder, "BATCH", 5)
    monkeypatch.setattr(recorder, "MAX_INCIDENTS", 20)
    for _ in range(25):
        v2.sleeper(devices={"/dev/nvidia0": "195:0"})
    v2.once()
    assert [incident["state"] for incident in v2.history()] == ["repaired"] * 25


def test_a_daemon_that_observes_counts_the_repairs_that_once_makes(bench):
    container = bench.healthy(0)
    daemon = bench.daemon("--dry-run")
    for count in (1, 2):
        container.wipe()
        daemon.wait_for("drift_total", count)
        bench.once()
        daemon.wait_for("repairs_total", count)
    daemon.wait_for("incidents_total", 2)
    bench.history.wait_for("repaired", "repaired")


@pytest.mark.parametrize("step", [-HOUR, HOUR])
def test_the_clock_is_set_between_a_loss_and_our_first_look(bench, step):
    container = bench.healthy(0, name="/system.slice/docker-{id}.scope").write_pid_file()
    time.sleep(0.3)
    files.write(bench.root / f"run/systemd/transient/{container.path.name}.d/50-CPUWeight.conf", "")
    lost_at = time.monotonic()
    container.wipe()
    time.sleep(0.3)
    stuck = bench.processes.start(container)
    bench.cli("once", patch=kernels.clock_set_by(step))
    [incident] = bench.history()
    assert 0.3 < incident["outage_seconds"] < time.monotonic() - lost_at + 0.3
    assert (incident["trigger"]["kind"], pids(incident["processes"])) == ("unit-change", {stuck.pid})
    assert incident["trigger"]["at"] < incident["restored_at"] > incident["lost_at"]


def test_one_start_with_a_wrong_clock_deletes_nothing_from_the_releases_history(v2, tmp_path):
    latest = released.running(tmp_path, released.LATEST)
    container = v2.healthy(0).wipe()
    assert v2.cli("once", patch=latest).returncode == 0
    [earlier] = printed_by(v2.cli("history", "-ojson", patch=latest))
    for step in (YEAR, -YEAR, 0):
        container.wipe()
        v2.cli("once", patch=kernels.clock_set_by(step))
    assert (len(v2.history()), earlier | {"named_by": "inference"} in v2.history()) == (4, True)
