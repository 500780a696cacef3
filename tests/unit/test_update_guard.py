"""A long repair notices an old runc, whenever that begins. Plain files stand for the cgroup's."""

import asyncio
import time
from contextlib import closing

import pytest

from reconciler.cgroup.hierarchy import Hierarchy
from reconciler.triggers import updates
from reconciler.triggers.pacing import Sign, WriterGate
from tests.support.waiting import PATIENCE

FREEZER, LIST = "freezer/job/freezer.state", "devices/job/devices.list"


@pytest.fixture
def begin_repair(tmp_path, monkeypatch):
    """Returns the guard and its answer, given the events that the loop has not read yet."""
    monkeypatch.setattr(updates, "LOOP_TIMEOUT", PATIENCE)
    for name in (FREEZER, LIST):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    gate, places = WriterGate(), [(Hierarchy(1, f"{tmp_path}/devices"), "/job")]

    async def begin(unread):
        def read_events():
            for sign in unread:
                gate.see(sign, time.monotonic())

        guard = updates.UpdateGuard(str(tmp_path), places, updates.GateCheck(gate, read_events).is_clear)
        return guard, await asyncio.to_thread(guard.may_begin)

    return lambda *unread: asyncio.run(begin(unread))


@pytest.mark.parametrize("unread", [(Sign.READ, Sign.DENY), (Sign.FREEZE,)], ids=["cgroupfs", "systemd"])
def test_an_update_that_the_loop_has_not_heard_of_yet_stops_the_repair(begin_repair, unread):
    guard, may_begin = begin_repair(*unread)
    guard.close()
    assert not may_begin


@pytest.mark.parametrize("name", [FREEZER, LIST])
def test_an_update_that_begins_later_stops_the_repair(begin_repair, tmp_path, name):
    guard, may_begin = begin_repair(Sign.ALLOW)
    with closing(guard):
        assert may_begin
        assert guard.may_go_on()
        with (tmp_path / name).open():
            assert not guard.may_go_on()


def test_a_read_that_was_under_way_stops_the_repair(begin_repair, tmp_path):
    with (tmp_path / LIST).open():
        guard, _ = begin_repair()
    with closing(guard):
        assert not guard.may_go_on()
