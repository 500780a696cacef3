"""Which processes an incident names: those that the kernel saw refused, or without it those that we infer."""

import os
import pty
import shutil
import sqlite3
import time
from contextlib import closing

import pytest

from tests import released
from tests.patches import kernels, timing
from tests.support.daemon import paused
from tests.support.history import pids
from tests.support.waiting import wait_until
from tests.workbench import files, shapes
from tests.workbench.cgroup import BASE

GET_NS_PID = 120


def begin_outage(bench, *containers, patch=(), **settings):
    """Returns the daemon, and the function that ends the outage and returns its incidents."""
    bench.configure(dry_run=True, **settings)
    daemon = bench.daemon(patch=patch)
    for count, container in enumerate(containers, 1):
        container.wipe()
        bench.history.wait_for(*["ongoing"] * count)

    def end():
        bench.configure(**settings)
        daemon.reload()
        return bench.history.wait_for(*["repaired"] * len(containers))

    return daemon, end


def named(incident):
    return pids(incident["processes"]), pids(incident["possible_processes"])


def open_shell(bench, container):
    """As `docker exec -it` does."""
    outside, inside = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), inside)
    shell = bench.processes.start(container, "--ctty", "sh", program="setsid", **streams)
    os.close(inside)
    wait_until(lambda: (bench.proc / f"{shell.pid}/comm").read_text() == "sh\n", "the shell")
    return closing(open(outside, "rb", buffering=0))


def test_it_names_those_that_were_refused_whenever_they_started(v2):
    container = v2.healthy(0)
    early = [v2.processes.job(container) for _ in range(3)]
    daemon, end = begin_outage(v2, container)
    late = [v2.processes.job(container) for _ in range(2)]
    for job in (early[0], early[1], late[0]):
        assert job.open("nvidiactl", "nvidia0") == "refused refused"
    assert late[1].open("nvidia3") == "refused"  # it never had that one
    refused = {early[0].pid, early[1].pid, late[0].pid}
    wait_until(lambda: named(v2.history()[0])[0] == refused, "the ongoing incident to name them")
    with open_shell(v2, container):
        [incident] = end()
    assert (incident["named_by"], named(incident)) == ("observer", (refused, set()))
    assert all(incident["lost_at"] < p["refused_at"] < incident["restored_at"] for p in incident["processes"])
    daemon.wait_for("processes_needing_restart", 3)
    wait_until(lambda: "these processes were refused a GPU, and are still running" in daemon.log, "the log")


def test_a_process_that_has_opened_the_device_since_is_only_possible(v2):
    container = v2.healthy(0)
    retries, partly, holds = (v2.processes.job(container) for _ in range(3))
    holds.ask("hold-gpu")  # as through NVML, before its CUDA runtime fails
    daemon, end = begin_outage(v2, container)
    for job in (retries, partly, holds):
        job.open("nvidia0", "nvidia-uvm")
    end()
    daemon.wait_for("processes_needing_restart", 3)
    assert (retries.open("nvidia0", "nvidia-uvm"), partly.open("nvidia0")) == ("allowed allowed", "allowed")
    daemon.wait_for("processes_needing_restart", 2)
    wanted = {partly.pid, holds.pid}, {retries.pid}
    wait_until(lambda: named(v2.history()[0]) == wanted, "the history to say so")
    daemon.kill()
    assert v2.daemon().metric("processes_needing_restart") == 2


def test_a_neighbours_refusals_do_not_hide_that_a_process_has_recovered(v2):
    container, noisy = v2.healthy(0), v2.healthy(1)
    job, storm = v2.processes.job(container), v2.processes.job(noisy)
    patch = kernels.observer_remembering(256) + timing.processes_polled_every(0.05)
    daemon, end = begin_outage(v2, container, patch=patch)
    job.open()
    end()
    daemon.wait_for("processes_needing_restart", 1)
    with storm.repeating("storm", "nvidia0"):
        wait_until(lambda: daemon.metric("refusals_total") > 3 * 256, "more refusals than it remembers")
    wait_until(lambda: daemon.metric("refusals_dropped_total"), "the storm to have used up its allowance")
    time.sleep(0.2)
    assert job.open() == "allowed"
    daemon.wait_for("processes_needing_restart", 0)


def test_an_incident_keeps_the_processes_that_have_ended(v2):
    container = v2.healthy(0)
    brief, stuck = v2.processes.job(container), v2.processes.job(container)
    daemon = v2.daemon()
    with paused(daemon):
        container.wipe()
        for job in (brief, stuck):
            job.open("nvidiactl", "nvidia0")
        brief.kill()
        brief.wait()
        v2.processes.start_with_pid(container, brief.pid)
    [incident] = v2.history.wait_for("repaired")
    assert [(p["pid"], p["is_running"]) for p in incident["processes"]] == [
        (stuck.pid, True),
        (brief.pid, False),
    ]
    daemon.wait_for("processes_needing_restart", 1)
    stuck.kill()
    daemon.wait_for("processes_needing_restart", 0)
    assert f"{stuck.pid} (python, ended)" in " ".join(v2.cli("history", COLUMNS="200").stdout.split())
    on_a_terminal = v2.cli("history", TTY_COMPATIBLE="1", NO_COLOR="1").stdout
    assert all(word in on_a_terminal for word in ("LOST", "repaired", str(stuck.pid), str(brief.pid)))


def test_a_container_that_exits_during_the_outage_keeps_its_refusals(v2):
    container = v2.healthy(0)
    daemon, _ = begin_outage(v2, container)
    pid = container.process.pid
    with paused(daemon):
        assert container.allowed() == set()
        container.remove()
    daemon.wait_for("outage_duration_seconds_count", 1)
    assert named(v2.history.wait_for("exited")[0]) == ({pid}, set())


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_refusal_that_ends_its_container_before_we_look_is_an_incident(v2, is_removed):
    container, unhurt = v2.healthy(0), v2.healthy(1)
    daemon, pid = v2.daemon(), container.process.pid
    with paused(daemon):
        unhurt.wipe().remove()
        assert container.wipe().allowed() == set()
        container.remove() if is_removed else container.stop()
    [incident] = v2.history.wait_for("exited")
    assert (incident["id"], incident["named_by"], named(incident)) == (
        container.id,
        "observer",
        ({pid}, set()),
    )
    wait_until(lambda: "exited without its devices" in daemon.log, "the log")


def test_a_child_cgroup_that_is_denied_on_purpose_was_not_hurt(v2):
    container = v2.healthy(0)
    container.child("cpu").attach(shapes.runc(BASE))
    container.child("gpu").attach(shapes.runc([*BASE, *shapes.allow("195:255")]))
    denied, hurt = (v2.processes.job(container.child(name)) for name in ("cpu/step", "gpu/step"))
    _, end = begin_outage(v2, container)
    assert denied.open() == hurt.open() == "refused"
    assert named(end()[0]) == ({hurt.pid}, set())


def test_refusals_outlive_a_killed_daemon_and_the_rest_is_inferred(v2):
    container = v2.healthy(0)
    refused = v2.processes.job(container)
    daemon, _ = begin_outage(v2, container)
    refused.open()
    wait_until(lambda: v2.history()[0]["processes"], "the refusal to be stored")
    daemon.kill()
    unseen = v2.processes.start(container)
    v2.configure()
    v2.daemon()
    [incident] = v2.history.wait_for("repaired")
    assert incident["named_by"] == "inference"
    assert {p["pid"]: bool(p["refused_at"]) for p in incident["processes"]} == {
        refused.pid: True,
        unseen.pid: False,
    }


def test_an_observing_daemon_corrects_what_once_inferred(v2):
    container = v2.healthy(0)
    refused = v2.processes.job(container)
    daemon, _ = begin_outage(v2, container)
    refused.open()
    v2.processes.start(container)
    assert v2.cli("once", "--no-dry-run").returncode == 0
    daemon.wait_for("outage_duration_seconds_count", 1)
    [incident] = v2.history()
    assert (incident["named_by"], named(incident)) == ("observer", ({refused.pid}, set()))


@pytest.mark.parametrize("patch", [(), kernels.without_helpers(GET_NS_PID)], ids=["6.10", "6.1"])
def test_a_process_in_a_namespace_of_its_own_has_both_pids(v2, patch):
    container = v2.healthy(0)
    job = v2.processes.job(container, prefix=("unshare", "--pid", "--fork", "--kill-child"))
    [pid] = {int(each) for each in (container.path / "cgroup.procs").read_text().split()} - {
        container.process.pid
    }
    v2.processes.show(pid)
    _, end = begin_outage(v2, container, patch=patch)
    job.open()
    # This container is in the host's namespace, so that is the PID that its owner can use.
    assert [(p["pid"], p["container_pid"]) for p in end()[0]["processes"]] == [(pid, pid)]


def test_without_the_observer_it_infers_from_start_times_descriptors_and_threads(bench):
    container = bench.healthy(0)
    parent, calls_cuda, idle = (bench.processes.job(container) for _ in range(3))
    parent.ask("hold-gpu")
    idle.ask("thread cuda-EvtHandlr")
    bench.processes.start(container)
    daemon, end = begin_outage(bench, container, observer=False)
    late = bench.processes.start(container)
    parent.fork(3)
    calls_cuda.ask("hold-gpu")
    calls_cuda.ask("thread cuda00001400006")
    idle.ask("thread loader")
    with open_shell(bench, container):
        [incident] = end()
        assert (incident["named_by"], named(incident)) == ("inference", ({late.pid, calls_cuda.pid}, set()))
        daemon.wait_for("processes_needing_restart", 2)
    assert "[inferred]" in bench.cli("history").stdout
    assert {(p["refused_at"], p["container_pid"] == p["pid"]) for p in incident["processes"]} == {
        (None, True)
    }


def test_workers_that_a_job_forks_during_an_outage_are_not_named(v2):
    container = v2.healthy(0)
    job = v2.processes.job(container, "hold-gpu")
    _, end = begin_outage(v2, container)
    job.fork(3)
    assert named(end()[0]) == (set(), set())


def test_a_crowded_container_does_not_hide_a_neighbours_process(v2):
    crowded, neighbour = v2.healthy(1), v2.healthy(0)
    job = v2.processes.job(crowded, "hold 1000")
    daemon, end = begin_outage(v2, crowded, neighbour, observer=False)
    v2.processes.start(crowded, program=shutil.which("sleep"))
    workers = job.fork(1000)
    hurt = v2.processes.start(neighbour)
    first, second = end()
    assert named(second) == ({hurt.pid}, set())
    # Those that there was no time to search may have a GPU open.
    assert len(set(workers) & set.union(*named(first))) + first["unlisted_processes"] >= len(workers)
    assert "cannot look for" not in daemon.log


def test_the_latest_releases_history_opens_whole_and_is_migrated(v2, tmp_path):
    old, container = released.running(tmp_path, released.LATEST), v2.healthy(0)
    container.wipe()
    hurt = v2.processes.start(container)
    assert v2.cli("once", patch=old).returncode == 0

    def version():
        with closing(sqlite3.connect(v2.history_file)) as database:
            return database.execute("PRAGMA user_version").fetchone()[0]

    [before] = v2.history()
    assert (version(), before["named_by"], named(before)) == (1, "inference", ({hurt.pid}, set()))
    daemon = v2.daemon()
    container.wipe()
    first, second = v2.history.wait_for("repaired", "repaired")
    assert (version(), first, second["named_by"]) == (2, before, "observer")
    assert daemon.metric("processes_needing_restart") == 1 and container.allowed() == files.with_companions(0)
