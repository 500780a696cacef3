"""The daemon names the processes that NVIDIA's real libraries failed in, and restarts them on request."""

import contextlib
import signal
import time

import pytest

from tests.e2e.steps import reload, start_daemon
from tests.rig import paused
from tests.support.history import pids, unix_time
from tests.workbench.processes import TICKS_APART

RUNTIME = "cudaGetDeviceCount"


def container_pids(processes):
    return sorted(process["container_pid"] for process in processes)


def container_pids_of(*processes):
    return sorted(process.container_pid for process in processes)


@contextlib.contextmanager
def held_by_dry_run(rig, **settings):
    daemon = start_daemon(rig, dry_run=True, **settings)
    reload(rig)
    rig.reconciler.history.wait_for("ongoing")
    yield
    rig.reconciler.configure(prevent=False, sweep_interval=3600, **settings)
    daemon.reload()


@contextlib.contextmanager
def held_by_sigstop(rig, **settings):
    with paused(start_daemon(rig, **settings)):
        reload(rig)
        yield


@pytest.fixture(params=[held_by_dry_run, held_by_sigstop], ids=["dry-run", "sigstop"])
def outage(request, rig):
    """`with outage(**settings)` starts a daemon and takes the GPUs. They are back when the block is over."""

    @contextlib.contextmanager
    def outage(**settings):
        # Start times are in ticks, and these pauses keep each on its own side of the loss and the repair.
        time.sleep(TICKS_APART)
        with request.param(rig, **settings):
            time.sleep(TICKS_APART)
            yield
            time.sleep(TICKS_APART)
        rig.reconciler.history.wait_for("repaired")

    return outage


def test_the_observer_names_the_refused_processes_and_no_bystander(rig, start, outage):
    workload = start()
    early = [workload.caller(), workload.caller()]
    with outage():
        began = time.time()
        refused = [*early, workload.caller(), workload.caller(), workload.caller()]
        bystanders = [workload.caller(), workload.caller(), *(workload.bystander() for _ in range(3))]
        for caller, name in zip(refused, (RUNTIME, "nvmlInit", RUNTIME, "cuInit", "nvmlInit"), strict=True):
            assert caller.call(name).was_refused
        ended = time.time()
    assert workload.caller().call(RUNTIME).was_allowed
    # The container did not ask for restarts.
    assert all(process.pid for process in (*refused, *bystanders))

    [incident] = rig.reconciler.history()
    assert incident["named_by"] == "observer"
    assert container_pids(incident["processes"]) == container_pids_of(*refused)
    assert pids(incident["processes"]) == {caller.pid for caller in refused}
    assert incident["possible_processes"] == []
    for process in incident["processes"]:
        assert (process["command"], process["is_running"], process["signals"]) == ("python3", True, [])
        assert began < unix_time(process["refused_at"]) < ended


def test_a_refused_worker_is_ended_after_the_repair_and_comes_back_allowed(rig, start, outage):
    workload = start("--env=GPU_CGROUP_RECONCILER_RESTART=true")
    healthy = workload.worker(RUNTIME)
    assert healthy.first.was_allowed
    with outage():
        worker = workload.worker(RUNTIME)
        bystanders = [healthy, workload.caller(), workload.bystander()]
        assert worker.first.was_refused
        refused_pid = worker.container_pid
        others = {pid for pid in workload.pids() if pid != refused_pid}
        assert others > {1, *container_pids_of(*bystanders)}  # The rest are the two supervisors.
        assert worker.pid

    assert worker.wait_for_restart() == 128 + signal.SIGTERM
    assert worker.first.was_allowed

    def signalled():
        [incident] = rig.reconciler.history()
        return any(process["signals"] for process in incident["processes"]) and incident

    incident = rig.wait_until(signalled, "the signal to be in the history")
    [process] = incident["processes"]
    assert (process["container_pid"], process["is_running"]) == (refused_pid, False)
    [sent] = process["signals"]
    assert sent["signal"] == "SIGTERM"
    assert unix_time(process["refused_at"]) < unix_time(incident["restored_at"]) <= unix_time(sent["at"])
    assert workload.pids().keys() == {*others, worker.container_pid}


def test_without_the_observer_a_cuda_thread_gives_an_earlier_process_away(rig, start, outage, driver):
    workload = start()
    early, idle, healthy = workload.caller(), workload.caller(), workload.caller()
    assert healthy.call(RUNTIME).was_allowed  # Its thread is from before the outage.
    with outage(observer=False):
        late = workload.caller()
        assert early.call(RUNTIME).was_refused and late.call(RUNTIME).was_refused
    assert idle.call(RUNTIME).was_allowed  # Its thread is from after it.

    [incident] = rig.reconciler.history()
    assert incident["named_by"] == "inference"
    named = (early, late) if driver.leaves_a_thread else (late,)
    assert container_pids(incident["processes"]) == container_pids_of(*named)
    for process in incident["processes"]:
        assert (process["refused_at"], process["is_running"], process["signals"]) == (None, True, [])
