"""`once` does not write between the two reads of an old runc. A shell stands for runc, to set the pace."""

import shutil
import subprocess

import pytest

from reconciler.commands import writers
from reconciler.reconcile.engine import Engine
from reconciler.triggers.pacing import WriterGate
from tests.support.waiting import PATIENCE
from tests.workbench.files import with_companions

pytestmark = pytest.mark.kernel

STALLED_UPDATE = 'first=$(cat "$1"); echo; sleep 0.5; [ "$first" = "$(cat "$1")" ]'


@pytest.fixture
def container(v1):
    v1.use_runc("1.0.0-rc93")
    return v1.gpu_container(0)


def before_each_attempt(monkeypatch, action):
    """Runs the action when the repair is planned and about to be written."""
    still_holds = Engine.still_holds

    def act_and_check(*arguments):
        action()
        return still_holds(*arguments)

    monkeypatch.setattr(Engine, "still_holds", act_and_check)


def test_an_update_that_stalled_before_once_began_is_awaited(v1, container, tmp_path, monkeypatch):
    monkeypatch.setattr(WriterGate, "PATIENCE_WITH_OLD_RUNC", PATIENCE)
    monkeypatch.setattr(writers, "RUNC_AGE", PATIENCE)
    wait, waits_ended_in_time = writers.WriterWait._wait_for_runcs, []

    def wait_and_note(self):
        waits_ended_in_time.append(wait(self))
        return waits_ended_in_time[-1]

    monkeypatch.setattr(writers.WriterWait, "_wait_for_runcs", wait_and_note)
    (v1.proc / "self").symlink_to("/proc/self")
    command = [shutil.copy("/bin/sh", tmp_path / "runc"), "-c", STALLED_UPDATE, "runc"]
    with subprocess.Popen([*command, container.path / "devices.list"], stdout=subprocess.PIPE) as runc:
        (v1.proc / str(runc.pid)).symlink_to(f"/proc/{runc.pid}")
        runc.stdout.readline()
        assert v1.once().state(container) == "repaired"
    assert runc.returncode == 0
    assert set(waits_ended_in_time) == {True}, "a runc that had exited was awaited"


def test_an_update_that_begins_just_before_the_write_goes_first(v1, container, monkeypatch):
    wiped, reads = container.filter(), []
    before_each_attempt(monkeypatch, lambda: len(reads) < 2 and reads.append(container.filter()))
    assert v1.once().state(container) == "repaired"
    assert reads == [wiped, wiped]
    assert container.allowed() == with_companions(0)


def test_a_reader_that_never_stops_does_not_prevent_the_repair(v1, container, monkeypatch):
    before_each_attempt(monkeypatch, container.filter)
    assert v1.once().state(container) == "repaired"
    assert container.allowed() == with_companions(0)


def test_a_later_runc_is_not_awaited(v1, container, monkeypatch):
    v1.use_runc("1.1.5")
    reads = []
    before_each_attempt(monkeypatch, lambda: reads.append(container.filter()))
    assert v1.once().state(container) == "repaired"
    assert len(reads) == 1
