"""Nothing is written between the two reads of an old runc. A shell stands for runc, to set the pace."""

import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from reconciler.reconcile import judging, updates
from reconciler.sources import runtimes
from tests.patches import kernels, timing
from tests.support.waiting import PATIENCE, wait_until
from tests.trouble.checks import about, see_repair
from tests.workbench.files import CONTROL, UVM, UVM_TOOLS, with_companions

pytestmark = pytest.mark.kernel

STALLED_UPDATE = 'cat "$1" >/dev/null; echo; read line; cat "$1"'
NEVER_STUCK = timing.stuck_after(3600)


@pytest.fixture
def container(v1):
    v1.use_runc("1.0.0-rc93")
    (v1.proc / "self").symlink_to("/proc/self")
    return v1.healthy(0)


@pytest.fixture
def stalled_runc(v1, tmp_path):
    """It has read the list once. `communicate` lets it go on, and returns what it reads back."""

    @contextmanager
    def start(container, *arguments):
        command = [shutil.copy("/bin/sh", tmp_path / "runc"), "-c", STALLED_UPDATE, "runc"]
        command += [container.path / "devices.list", *(arguments or ("update", container.id))]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as runc:
            (v1.proc / str(runc.pid)).symlink_to(f"/proc/{runc.pid}")
            runc.stdout.readline()
            yield runc

    return start


def test_the_daemon_waits_for_a_stalled_update_and_repairs_the_others(v1, container, stalled_runc):
    neighbour = v1.healthy(1)
    v1.daemon(patch=NEVER_STUCK)
    with stalled_runc(container) as runc:
        container.wipe()
        time.sleep(1.5)
        see_repair(neighbour, 1)
        assert "195:" not in runc.communicate()[0]
    container.wait_for(with_companions(0))


@pytest.mark.parametrize("repairer", ["daemon", "once"])
def test_an_update_that_stalls_between_two_denials_is_no_decision(
    v1, container, stalled_runc, monkeypatch, repairer
):
    monkeypatch.setattr(updates, "STUCK", PATIENCE)
    v1.once()
    if repairer == "daemon":
        v1.daemon(patch=NEVER_STUCK)
    with ThreadPoolExecutor() as pool, stalled_runc(container) as runc:
        container.deny("195:0")
        once = pool.submit(v1.once) if repairer == "once" else None
        time.sleep(6 * judging.STILL)
        container.deny(CONTROL, UVM, UVM_TOOLS)
        assert "195:" not in runc.communicate()[0]
    assert not once or once.result().state(container) == "repaired"
    container.wait_for(with_companions(0))


def test_an_update_that_ends_between_our_read_and_our_search_is_no_decision(v1, container, monkeypatch):
    v1.once()
    container.deny("195:0")

    def finish_the_update(*_):
        container.deny(CONTROL, UVM, UVM_TOOLS)
        monkeypatch.undo()

    monkeypatch.setattr(runtimes, "runc_update_of", finish_the_update)
    assert (v1.once().of(container)["released"], container.allowed()) == ([], with_companions(0))


def test_once_waits_for_an_update_that_stalled_before_it_began(v1, container, stalled_runc, monkeypatch):
    monkeypatch.setattr(updates, "STUCK", PATIENCE)
    with ThreadPoolExecutor() as pool, stalled_runc(container) as runc:
        container.wipe()
        once = pool.submit(v1.once)
        time.sleep(1.5)
        assert "195:" not in runc.communicate()[0]
    assert once.result().state(container) == "repaired"


def test_once_repairs_the_others_before_it_waits(v1, container, stalled_runc, monkeypatch):
    monkeypatch.setattr(updates, "STUCK", 3600)
    first, last = (v1.healthy(1, name=f"/k8s.io/{digit * 64}", id=digit * 64).wipe() for digit in "0f")
    with ThreadPoolExecutor() as pool, stalled_runc(container):
        container.wipe()
        pool.submit(v1.once)
        for neighbour in (first, last):
            neighbour.wait_for(with_companions(1))


@pytest.mark.parametrize("lost", [with_companions(0), {"195:0"}], ids=["after its denials", "between them"])
def test_a_stuck_update_is_reported_and_still_not_disturbed(v1, container, stalled_runc, monkeypatch, lost):
    monkeypatch.setattr(updates, "STUCK", 0)
    daemon = v1.daemon(patch=timing.stuck_after(0))
    with stalled_runc(container) as runc:
        container.deny(*lost)
        daemon.wait_for('containers{state="failed"}', 1)
        [finding] = [each for each in v1.once()["findings"] if each["code"] == "repair-failed"]
        assert f"`runc update` (PID {runc.pid})" in finding["message"]
        assert "195:0" not in runc.communicate()[0]
    container.wait_for(with_companions(0))


@pytest.mark.parametrize("case", ["another container", "another command", "a later runc"])
def test_no_other_runc_is_awaited(v1, container, stalled_runc, case):
    arguments = {"another container": ("update", "0" * 64), "another command": ("exec", container.id)}
    if case == "a later runc":
        v1.use_runc("1.1.5")
    daemon = v1.daemon(patch=NEVER_STUCK)
    daemon.wait_for(about("container_at_risk", container.id[:12]), case != "a later runc")
    with stalled_runc(container, *arguments.get(case, ())):
        container.wipe()
        container.wait_for(with_companions(0))


@pytest.mark.parametrize("repairer", ["daemon", "once"])
def test_a_reader_that_never_stops_does_not_prevent_the_repair(v1, container, repairer):
    loop = ["sh", "-c", 'while :; do read line <"$1"; done', "sh", container.path / "devices.list"]
    v1.once()
    if repairer == "daemon":
        v1.daemon()
    with subprocess.Popen(loop) as reader:
        try:
            container.wipe()
            if repairer == "once":
                v1.once()
            container.wait_for(with_companions(0))
        finally:
            reader.kill()


@pytest.mark.parametrize("is_killed", [False, True], ids=["repaired", "killed"])
def test_an_update_that_begins_during_a_repair_waits_for_its_end(v1, container, tmp_path, is_killed):
    hold = tmp_path / "hold"
    daemon = v1.daemon(patch=timing.held_writes(hold))
    hold.touch()
    container.wipe()
    wait_until(lambda: "held\n" in daemon.log, "the repair to begin")
    with subprocess.Popen(["cat", container.path / "devices.list"], stdout=subprocess.PIPE) as reader:
        try:
            with pytest.raises(subprocess.TimeoutExpired):
                reader.wait(0.3)
            if is_killed:
                daemon.kill()
        finally:
            hold.unlink()
        first_read = reader.communicate(timeout=PATIENCE)[0].decode()
    listed = {number for number in with_companions(0) if number in first_read}
    assert listed == container.allowed() == (set() if is_killed else with_companions(0))


def test_without_fanotify_it_warns_once_and_repairs(v1, container):
    daemon = v1.daemon(patch=kernels.without_fanotify())
    for _ in range(2):
        see_repair(container, 0)
    assert daemon.log.count("cannot lock a device list") == 1
