"""Each loss is one incident, with its true times and the processes that it hurt."""

import json
import re
import shutil
import signal
import stat
import subprocess
import sys
import time

import pytest

from tests.support.crashes import assert_no_crash
from tests.support.daemon import paused
from tests.support.history import pids, printed_by, unix_time
from tests.support.waiting import wait_until
from tests.workbench import files, shapes
from tests.workbench.cgroup import BASE

GIVEN = set(files.with_companions(0))
CLOCKS_APART = 0.002  # the test's clock and the product's are read at different moments


def wipe(container):
    """Returns the times between which it happened."""
    before = time.time()
    container.wipe()
    return before - CLOCKS_APART, time.time() + CLOCKS_APART


def explained(bench, container):
    return json.loads(bench.cli("explain", container.id, "--output=json").stdout)


def test_a_loss_that_the_daemon_repairs(bench):
    container = bench.healthy(0)
    daemon = bench.daemon()
    assert bench.history() == []
    for count in (1, 2):
        before, _ = wipe(container)
        daemon.wait_for_repairs(count)
        after = time.time()
        incident = bench.history.wait_for(*["repaired"] * count)[-1]
        assert (incident["id"], set(incident["devices"])) == (container.id, GIVEN)
        assert before <= unix_time(incident["lost_at"]) < unix_time(incident["restored_at"]) <= after
        assert incident["lost_at_is_exact"] and incident["ended_at_is_exact"]
        assert 0 < incident["repair_seconds"] <= incident["outage_seconds"]
        assert (incident["trigger"]["kind"], incident["processes"]) == ("unknown", [])
    daemon.wait_for("outage_duration_seconds_count", 2)
    assert daemon.metric("incidents_total") == daemon.metric("incidents_total", trigger="unknown") == 2


def test_the_log_tells_the_outage_apart_from_the_repair(bench):
    container = bench.healthy(0)
    bench.configure(dry_run=True, log_format="json")
    daemon = bench.daemon()
    container.wipe()
    [incident] = bench.history.wait_for("ongoing")
    assert (incident["restored_at"], incident["ended_at"]) == (None, None)
    lasted = time.time() - unix_time(incident["lost_at"])

    bench.configure(log_format="json")
    daemon.reload()
    [incident] = bench.history.wait_for("repaired")
    [line] = [json.loads(line) for line in daemon.log.splitlines() if "restored its devices" in line]
    assert float(line["outage_seconds"]) == pytest.approx(incident["outage_seconds"], abs=1e-4)
    assert incident["outage_seconds"] > lasted
    assert float(line["repair_seconds"]) < float(line["outage_seconds"])
    assert daemon.metric("outage_duration_seconds_sum") > lasted
    assert daemon.metric("incidents_total") == 1


def test_once_closes_the_incident_of_a_daemon_that_only_observes(bench):
    container, other = bench.healthy(0), bench.healthy(1)
    bench.configure(dry_run=True, observer=False)
    daemon = bench.daemon()
    bench.processes.start(container)
    before, _ = wipe(container)
    daemon.wait_for("drift_total", 1)
    other.wipe()
    bench.history.wait_for("ongoing", "ongoing")
    secret = {"env": {"TOKEN": "secret-in-the-environment"}}
    hurt = bench.processes.start(container, "3600.31415926", program=shutil.which("sleep"), **secret)
    ended = bench.processes.start(container)
    ended.kill()  # and not waited for, so that it stays as a zombie

    assert bench.cli("once", container.id[:12], "--no-dry-run").returncode == 0
    assert (container.allowed(), other.allowed()) == (GIVEN, set())
    bench.processes.start(container)
    daemon.wait_for("processes_needing_restart", 1)
    incident, _ = bench.history.wait_for("repaired", "ongoing")
    assert incident["lost_at_is_exact"] and unix_time(incident["lost_at"]) >= before
    [process] = incident["processes"]
    assert (process["pid"], process["command"], process["is_running"]) == (hurt.pid, "sleep", True)
    assert incident["lost_at"] < process["started_at"] < incident["restored_at"]
    assert incident["possible_processes"] == []
    assert not re.search(rb"31415926|secret", bench.history_file.read_bytes())
    assert daemon.metric("container_processes_needing_restart", container=container.id[:12]) == 1
    assert (daemon.metric("incidents_total"), daemon.metric("outage_duration_seconds_count")) == (2, 1)

    text = " ".join(bench.cli("explain", container.id).stdout.split())
    assert f"PID {hurt.pid} (sleep)" in text and "repaired" in text and "Nothing to do" not in text
    assert "gpu_cgroup_processes_needing_restart 1.0" in bench.cli("once", "--output=prometheus").stdout


def test_a_process_needs_a_restart_until_it_ends_and_its_pid_means_nothing(bench):
    container = bench.healthy(0)
    bench.configure(dry_run=True)
    observer = bench.daemon()
    container.wipe()
    bench.history.wait_for("ongoing")
    hurt = bench.processes.start(container)
    observer.kill()

    bench.configure()
    bench.daemon().wait_for("processes_needing_restart", 1)
    bench.history.wait_for("repaired")
    later = bench.daemon()
    assert later.metric("processes_needing_restart") == 1
    assert pids(explained(bench, container)["containers"][0]["needs_restart"]) == {hurt.pid}

    with paused(later):
        hurt.kill()
        hurt.wait()
        bench.processes.start_with_pid(container, hurt.pid)
    later.wait_for("processes_needing_restart", 0)
    [process] = bench.history()[0]["processes"]
    assert (process["pid"], process["is_running"]) == (hurt.pid, False)
    assert "Nothing to do" in bench.cli("explain", container.id).stdout


def test_a_restarted_daemon_goes_on_with_the_same_incident(bench):
    container = bench.healthy(0)
    bench.configure(dry_run=True)
    first = bench.daemon()
    container.wipe()
    [begun] = bench.history.wait_for("ongoing")
    first.stop()
    container.wipe()

    bench.configure()
    second = bench.daemon()
    [incident] = bench.history.wait_for("repaired")
    assert (incident["lost_at"], incident["lost_at_is_exact"]) == (begun["lost_at"], True)
    assert second.metric("incidents_total") == 0
    assert round(second.metric("outage_duration_seconds_sum"), 6) == incident["outage_seconds"]


def test_a_loss_that_nothing_saw_has_bounds_and_is_not_exact(bench):
    container = bench.healthy(0)
    earlier = bench.processes.start(container)
    with open(bench.root / "gpu", "w") as node:
        holder = bench.processes.start(container, stdin=node)
    # It stands in for /dev/nvidia0, which cannot be opened without a driver.
    (bench.proc / str(holder.pid)).unlink()
    (bench.proc / f"{holder.pid}/fd").mkdir(parents=True)
    (bench.proc / f"{holder.pid}/fd/0").symlink_to("/dev/nvidia0")
    for name in ("stat", "fdinfo"):
        (bench.proc / f"{holder.pid}/{name}").symlink_to(f"/proc/{holder.pid}/{name}")
    before, after = wipe(container)
    hurt = bench.processes.start(container)

    assert bench.once().state(container) == "repaired"
    [incident] = bench.history()
    assert not incident["lost_at_is_exact"]
    assert unix_time(incident["lost_after"]) < before <= unix_time(incident["lost_at"])
    assert incident["outage_seconds"] < incident["outage_seconds_at_most"]
    found = pids(incident["processes"]), pids(incident["possible_processes"])
    if container.version == 2:
        assert unix_time(incident["lost_at"]) <= after  # when the denying program was loaded
        assert found == ({hurt.pid}, {earlier.pid})
    else:
        assert found == (set(), {earlier.pid, hurt.pid})
    assert f"PID {hurt.pid} (sleep)" in " ".join(bench.cli("explain", container.id).stdout.split())


def test_a_loss_that_nothing_saw_began_after_the_last_repair(bench):
    container = bench.healthy(0)
    earlier = bench.processes.start(container)
    for _ in range(2):
        container.wipe()
        bench.once()
    first, second = bench.history()
    assert abs(unix_time(second["lost_after"]) - unix_time(first["restored_at"])) < CLOCKS_APART
    assert earlier.pid in pids(first["possible_processes"]) and second["possible_processes"] == []


def test_an_event_that_waited_for_a_stopped_daemon_is_not_exact(bench):
    container = bench.healthy(0)
    bench.configure(observer=False)
    daemon = bench.daemon()
    with paused(daemon):
        before, after = wipe(container)
        hurt = bench.processes.start(container)
    [incident] = bench.history.wait_for("repaired")
    assert not incident["lost_at_is_exact"]
    assert unix_time(incident["lost_after"]) <= after and before <= unix_time(incident["lost_at"])
    assert hurt.pid in pids(incident["processes" if container.version == 2 else "possible_processes"])
    assert "outage_seconds_at_most=" in daemon.log


def test_a_container_that_exits_without_its_devices(bench):
    watched, unwatched = bench.healthy(0), bench.pod([files.UUIDS[1]], granted=files.with_companions(1))
    bench.configure(dry_run=True)
    daemon = bench.daemon()
    watched.wipe()
    daemon.wait_for("drift_total", 1)
    unwatched.wipe()
    bench.history.wait_for("ongoing", "ongoing")
    before = time.time()
    watched.remove()
    daemon.wait_for("outage_duration_seconds_count", 1)
    incident, _ = bench.history.wait_for("exited", "ongoing")
    assert incident["restored_at"] is None
    assert before <= unix_time(incident["ended_at"]) <= time.time()

    before = time.time()
    daemon.process.terminate()
    daemon.process.wait()
    assert bench.history()[1]["state"] == "ongoing"
    unwatched.remove()
    for name in ("ml/trainer", "ml/trainer/main", "main", unwatched.id[:8], f"containerd://{unwatched.id}"):
        [incident] = bench.history(name)
        assert (incident["id"], incident["state"]) == (unwatched.id, "exited")
    assert (incident["ended_at_is_exact"], incident["outage_seconds_at_most"]) == (False, None)
    assert unix_time(incident["ended_at"]) > before  # it was watched until the daemon stopped
    assert "did you mean ml/trainer/main?" in bench.cli("history", "trainer").stderr
    found = [printed_by(bench.cli("history", "--output=json", "--since", since)) for since in ("now", "1h")]
    assert found == [[], bench.history()]
    bench.daemon().wait_for("outage_duration_seconds_count", 1)


def test_the_teardown_of_a_filter_is_neither_a_loss_nor_a_recovery(bench):
    broken, healthy = bench.healthy(0), bench.healthy(0)
    bench.configure(dry_run=True)
    daemon = bench.daemon()
    broken.wipe()
    bench.history.wait_for("ongoing")
    for container, rules in ((healthy, BASE), (broken, [*BASE, *shapes.allow(*GIVEN)])):
        container.stop()
        container.wipe(rules)
    bench.history.wait_for("exited")
    assert daemon.metric("incidents_total") == 1


def test_an_incident_can_end_without_a_repair(bench):
    recovers, excluded, unseen = (bench.healthy(minor) for minor in (0, 1, 2))
    bench.configure(dry_run=True)
    daemon = bench.daemon()
    for count, container in enumerate((recovers, excluded, unseen), 1):
        container.wipe()
        daemon.wait_for("drift_total", count)
    bench.history.wait_for("ongoing", "ongoing", "ongoing")
    hurt = bench.processes.job(recovers)
    hurt.open()
    recovers.wipe([*BASE, *shapes.allow(*GIVEN)])
    bench.configure(dry_run=True, exclude=[excluded.id])
    bench.history.wait_for("recovered", "ongoing", "ongoing")
    daemon.reload()
    first, second, _ = bench.history.wait_for("recovered", "not-expected", "ongoing")
    assert (pids(first["processes"]), first["repair_seconds"], second["restored_at"]) == (
        {hurt.pid},
        None,
        None,
    )

    daemon.stop()
    unseen.wipe([*BASE, *shapes.allow(*files.with_companions(2))])
    assert [incident["state"] for incident in explained(bench, unseen)["incidents"]] == ["recovered"]
    bench.daemon()
    assert not bench.history.wait_for("recovered", "not-expected", "recovered")[2]["ended_at_is_exact"]


def test_a_second_loss_counts_although_the_daemon_missed_the_repair(bench):
    container = bench.healthy(0)
    bench.configure(dry_run=True)
    daemon = bench.daemon()
    container.wipe()
    bench.history.wait_for("ongoing")
    with paused(daemon):
        assert bench.once().state(container) == "repaired"
        container.wipe()
    bench.configure()
    daemon.reload()
    first, second = bench.history.wait_for("repaired", "repaired")
    assert first["restored_at"] <= second["lost_after"] and not second["lost_at_is_exact"]


def test_the_daemon_and_once_tell_of_one_loss_once(bench):
    container = bench.healthy(0)
    daemon = bench.daemon()
    for _ in range(3):
        with paused(daemon):
            container.wipe()
            racer = bench.processes.start(
                bench.cgroup("/racer"),
                *bench.command("once")[1:],
                program=sys.executable,
                stderr=subprocess.PIPE,
            )
            time.sleep(0.5)
        assert_no_crash(racer.stderr.read().decode())
        racer.wait()
        container.wait_for_access(GIVEN)
    daemon.stop()
    assert [incident["state"] for incident in bench.history()] == ["repaired"] * 3


def test_a_stop_does_not_lose_the_last_incident(bench):
    container = bench.healthy(0)
    daemon = bench.daemon()
    container.wipe()
    wait_until(lambda: "restored its devices" in daemon.log, "the repair")
    assert daemon.stop(signal.SIGTERM) == 0
    assert [incident["state"] for incident in bench.history()] == ["repaired"]


def test_only_run_and_a_repair_write_the_history(v2):
    def listing():
        found = [path for path in v2.root.rglob("*") if v2.proc not in path.parents]
        return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in found}

    def look():
        before = listing()
        for command in (
            ("once", "--dry-run"),
            ("explain", container.id),
            ("doctor",),
            ("history",),
            ("status",),
        ):
            v2.cli(*command)
        assert listing() == before

    container = v2.healthy(0)
    assert v2.once().status == 0
    container.wipe()
    look()
    assert not v2.history_file.parent.exists()

    daemon = v2.daemon("--dry-run")
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (v2.history_file.parent, v2.history_file)]
    assert modes == [0o700, 0o600]
    v2.history.wait_for("ongoing")
    daemon.kill()
    look()


def test_text_from_a_container_stays_text(v2):
    name = "[red]x\x1b[2J\n"
    pod = v2.pod([files.UUIDS[0]], granted=files.with_companions(0), pod_name=name)
    pod.wipe()
    program = v2.root / "a) [b]\x1b\n"
    program.symlink_to(shutil.which("sleep"))
    v2.processes.start(pod, program=program)
    outputs = [v2.cli("once"), v2.cli("history"), v2.cli("explain", pod.id)]
    [incident] = v2.history()
    assert (incident["pod"], incident["processes"][0]["command"]) == (name, program.name)
    for done in outputs:
        assert "\x1b" not in done.stdout + done.stderr
        assert r"[red]x\x1b[2J\n" in done.stdout and r"[b]\x1b\n" in done.stdout
