"""In a container that asks for it, the refused processes are ended after a repair, and no others ever are."""

import json
import signal
import time

import pytest

from reconciler.core.processes import AffectedProcess
from reconciler.daemon.recovery import ROUNDS_PER_HOUR
from reconciler.incidents import signals
from reconciler.sources import process
from tests.patches import kernels, timing
from tests.support.daemon import paused
from tests.support.history import unix_time
from tests.support.waiting import PATIENCE, wait_until
from tests.workbench import files, shapes
from tests.workbench.cgroup import BASE

VARIABLE, LABEL = "GPU_CGROUP_RECONCILER_RESTART", "gpu-cgroup-reconciler/restart"
QUICK = 0.05  # how often the daemon looks at the processes


def asking(bench, minor=0, value="true", **options):
    env = [f"NVIDIA_VISIBLE_DEVICES={files.UUIDS[minor]}", f"{VARIABLE}={value}"]
    return bench.healthy(minor, env=env, **options)


def start(bench, *arguments, patch=()):
    return bench.daemon(*arguments, patch=timing.processes_polled_every(QUICK) + patch)


def refuse(daemon, *jobs, of):
    with paused(daemon):
        for container in of:
            container.wipe()
        for job in jobs:
            assert job.open() == "refused"


def assert_spared(daemon, *jobs, stuck):
    """`stuck` processes are known to need a restart, and the daemon has had several chances to end them."""
    daemon.wait_for("processes_needing_restart", stuck)
    time.sleep(6 * QUICK)
    assert [job.poll() for job in jobs] == [None] * len(jobs)


def signals_of(incident):
    return {p["pid"]: [each["signal"] for each in p["signals"]] for p in incident["processes"]}


def findings(bench):
    report = json.loads(bench.cli("status", "--output=json").stdout)
    return [each["message"] for each in report["findings"] if each["code"] == "not-restarted"]


def test_sigterm_and_then_sigkill_go_to_the_refused_processes_alone(v2):
    container, neighbour = asking(v2), v2.healthy(1)
    polite, stubborn = v2.processes.job(container), v2.processes.job(container, "stubborn")
    bystander, other_gpu, neighbours = (v2.processes.job(each) for each in (container, container, neighbour))
    v2.configure(restart_grace=0.5, log_format="json")
    daemon = start(v2)
    assert other_gpu.open("nvidia3") == "refused"
    refuse(daemon, polite, stubborn, neighbours, of=[container, neighbour])
    assert (polite.wait(PATIENCE), stubborn.wait(PATIENCE)) == (-signal.SIGTERM, -signal.SIGKILL)
    assert_spared(daemon, bystander, other_gpu, neighbours, container.process, stuck=1)

    sent = {polite.pid: ["SIGTERM"], stubborn.pid: ["SIGTERM", "SIGKILL"]}
    wait_until(lambda: signals_of(v2.history(container.id)[0]) == sent, "the signals to be stored")
    [incident] = v2.history(container.id)
    term, kill = (unix_time(each["at"]) for each in incident["processes"][1]["signals"])
    assert unix_time(incident["restored_at"]) < term <= kill - 0.5
    assert [daemon.metric("signals_total", signal=name) for name in ("SIGTERM", "SIGKILL")] == [2, 1]
    logged = [(e["signal"], e["pid"]) for e in map(json.loads, daemon.log.splitlines()) if "signal" in e]
    assert sorted(logged) == sorted((name, pid) for pid, names in sent.items() for name in names)
    assert daemon.metric("outage_duration_seconds_count") == 2 and "SIGKILL" in v2.cli("history").stdout


def test_each_way_to_ask_and_to_decline(v2):
    asks = [asking(v2, value=value) for value in (" TRUE", '"true"', "1")]
    asks.append(v2.healthy(0, annotations={LABEL: "true"}))
    declines = [asking(v2, value=value) for value in ("false", "", "true-ish")]
    declines.append(
        v2.healthy(0, env=[f"{VARIABLE}=true", f"{VARIABLE}=false", "NVIDIA_VISIBLE_DEVICES=all"])
    )
    declines += [asking(v2, annotations={LABEL: "false"}), asking(v2, value="0", annotations={LABEL: "true"})]
    jobs = [v2.processes.job(each) for each in asks + declines]
    daemon = start(v2)
    refuse(daemon, *jobs, of=asks + declines)
    assert [job.wait(PATIENCE) for job in jobs[: len(asks)]] == [-signal.SIGTERM] * len(asks)
    assert_spared(daemon, *jobs[len(asks) :], stuck=len(declines))
    assert [v2.explain(c.id).of(c)["asks_for_restart"] for c in (asks[0], declines[0])] == [True, False]


def test_never_in_a_dry_run_never_from_once_and_not_later_on_old_news(v2):
    container = asking(v2)
    job, daemon = v2.processes.job(container), start(v2, "--dry-run")
    refuse(daemon, job, of=[container])
    assert v2.once().state(container) == "repaired"
    assert_spared(daemon, job, stuck=1)
    assert v2.once().status == 0

    # It may have recovered while no observer followed it.
    daemon.kill()
    assert_spared(start(v2), job, stuck=1)


def test_the_daemon_that_repairs_acts_on_what_an_earlier_one_saw(v2):
    container = asking(v2)
    job, holder = v2.processes.job(container), v2.processes.job(container, "hold-gpu")
    daemon = start(v2, "--dry-run")
    refuse(daemon, job, holder, of=[container])
    wait_until(lambda: [len(each["processes"]) for each in v2.history()] == [2], "the refusals to be stored")
    daemon.kill()
    daemon = start(v2)
    assert job.wait(PATIENCE) == -signal.SIGTERM
    assert_spared(daemon, holder, stuck=1)


def test_a_paused_container_gets_its_signal_when_it_can_handle_it(v2):
    container = asking(v2)
    job, daemon = v2.processes.job(container), start(v2)
    with paused(daemon):
        container.wipe()
        assert job.open() == "refused"
        (container.path / "cgroup.freeze").write_text("1")
    try:
        assert_spared(daemon, job, stuck=1)
    finally:
        (container.path / "cgroup.freeze").write_text("0")
    assert job.wait(PATIENCE) == -signal.SIGTERM


def test_never_on_a_guess(bench):
    container = asking(bench).wipe()
    job = bench.processes.job(container)
    assert job.open() == "refused"  # before there is an observer
    daemon = start(bench)
    [incident] = bench.history.wait_for("repaired")
    assert [each["pid"] for each in incident["processes"] + incident["possible_processes"]] == [job.pid]
    assert_spared(daemon, job, stuck=len(incident["processes"]))
    assert ["cgroup v1" in each for each in findings(bench)] == [True] * (container.version == 1)


def test_never_before_the_repair_has_worked(v2):
    container, parent = asking(v2), v2.cgroup("/k8s.io")
    job, daemon = v2.processes.job(container), start(v2)
    parent.attach(shapes.runc(BASE))
    assert job.open() == "refused"
    wait_until(lambda: [each for each in v2.history() if each["processes"]], "the refusal to be stored")
    assert_spared(daemon, job, stuck=0)


def test_never_to_a_process_that_has_recovered_moved_out_or_only_has_the_pid(v2):
    container, elsewhere = asking(v2), v2.cgroup("/elsewhere")
    recovered, moved, ended, stuck = jobs = [v2.processes.job(container) for _ in range(4)]
    v2.configure(restart_processes=False)
    daemon = start(v2)
    refuse(daemon, *jobs, of=[container])
    assert_spared(daemon, *jobs, stuck=4)
    assert "restart_processes = false" in findings(v2)[0]

    v2.configure()
    with paused(daemon):
        assert recovered.open() == "allowed"
        (elsewhere.path / "cgroup.procs").write_text(str(moved.pid))
        ended.kill()
        ended.wait()
        v2.processes.start_with_pid(container, ended.pid)
    daemon.reload()
    assert stuck.wait(PATIENCE) == -signal.SIGTERM
    assert_spared(daemon, recovered, moved, stuck=1)
    assert daemon.metric("signals_total") == 1 and findings(v2) == []


def test_a_pid_that_is_reused_after_the_last_look_gets_no_signal(v2):
    container = v2.healthy(0)
    job = v2.processes.job(container)
    target = AffectedProcess(job.pid, process.read("/proc", job.pid).started_at, "job")

    def reuse_the_pid(*_):
        job.kill()
        job.wait()
        v2.processes.start_with_pid(container, job.pid)
        return True

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(process, "is_alive", reuse_the_pid)
        assert not signals.send("/proc", target, signal.SIGKILL)
    assert not signals.send("/proc", target, signal.SIGKILL)
    assert process.is_alive("/proc", job.pid, None)


def test_only_a_few_times_an_hour_even_if_the_daemon_restarts(v2):
    container, neighbour = asking(v2), asking(v2, 1)
    daemon = start(v2)
    for count in range(1, ROUNDS_PER_HOUR + 1):
        jobs = [v2.processes.job(container) for _ in range(2)]
        refuse(daemon, *jobs, of=[container])
        assert [job.wait(PATIENCE) for job in jobs] == [-signal.SIGTERM] * 2
        daemon.wait_for("signals_total", 2 * count)
    for is_restarted in (False, True):
        if is_restarted:
            daemon.stop()
            daemon = start(v2)
        held, other = v2.processes.job(container), v2.processes.job(neighbour)
        refuse(daemon, held, other, of=[container, neighbour])
        assert other.wait(PATIENCE) == -signal.SIGTERM
        assert_spared(daemon, held, stuck=1 + is_restarted)
        assert f"{ROUNDS_PER_HOUR} times within an hour" in findings(v2)[0]


def test_the_next_daemon_sends_the_sigkill(v2):
    container = asking(v2)
    job, daemon = v2.processes.job(container, "stubborn"), start(v2)
    refuse(daemon, job, of=[container])
    wait_until(lambda: [signals_of(each) for each in v2.history()] == [{job.pid: ["SIGTERM"]}], "SIGTERM")
    assert job.open() == "allowed"  # too late
    wait_until(lambda: v2.history()[0]["possible_processes"], "its open to be stored")
    daemon.kill()
    v2.configure(restart_grace=0.1)
    daemon = start(v2)
    assert job.wait(PATIENCE) == -signal.SIGKILL
    assert daemon.metric("signals_total", signal="SIGTERM") == 0
    wait_until(lambda: "SIGKILL" in v2.cli("history").stdout, "the table to show it")


def test_without_cap_kill_it_says_so_and_goes_on_repairing(v2):
    container = asking(v2)
    job, daemon = v2.processes.job(container), start(v2, patch=kernels.without_kill())
    refuse(daemon, job, of=[container])
    assert_spared(daemon, job, stuck=1)
    assert container.allowed() == files.with_companions(0)
    assert "without CAP_KILL" in findings(v2)[0] and "without CAP_KILL" in daemon.log
    assert "none: the daemon runs without CAP_KILL" in v2.cli("status").stdout
