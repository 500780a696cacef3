"""The history's bounds and format."""

import os
import sqlite3
import time
from contextlib import closing

import pytest

from reconciler.base import clock
from reconciler.base.errors import UnreadableError
from reconciler.commands.history import history
from reconciler.config import Config, Paths
from reconciler.incidents import recorder, store
from reconciler.incidents import store as writer
from reconciler.incidents.incident import MAX_PROCESSES, AffectedProcess, Ending

from .incidents import incident


@pytest.fixture
def config(tmp_path):
    return Config(paths=Paths(history=str(tmp_path / "a history?#%")))


def stored(config):
    with store.reading(config.paths.history) as found:
        return sorted(found.since(0), key=lambda each: each.number)


def test_ten_thousand_wipes_push_out_nothing_else(config):
    config = config.model_copy(update={"history_megabytes": 1})
    earlier = [incident(100, "other"), incident(200), incident(300), incident(400)]
    fight = [incident(1000 + number / 50) for number in range(10_000)]
    fight[5000] = fight[5000]._replace(processes=(AffectedProcess(9, fight[5000].lost_at, "train"),))
    fight[5000] = fight[5000].ended(Ending.REPAIRED, fight[5000].lost_at + 0.015, is_exact=True)
    store.save(config, earlier)
    for start in range(0, len(fight), 200):
        store.save(config, fight[start : start + 200])
    kept = stored(config)
    assert len(kept) <= store.PER_CONTAINER + 1 and sum(1 + each.repeats for each in kept) == 10_004
    times = {each.lost_at for each in kept}
    assert {each.lost_at for each in (*earlier, fight[0], fight[5000], *fight[-store.NEWEST :])} <= times


def test_the_oldest_go_when_the_file_is_full_and_the_log_says_so(config, caplog):
    config = config.model_copy(update={"history_megabytes": 1})
    store.save(config, [incident(1, "still-open", ending=Ending.ONGOING, ended_at=float("inf"))])
    store.save(config, [incident(10 + number, f"job-{number}") for number in range(5000)])
    kept = stored(config)
    assert os.stat(f"{config.paths.history}/history.db").st_size <= 2**20
    assert [each.subject.name for each in (kept[0], kept[-1])] == ["still-open", "job-4999"]
    assert f"removed the oldest {5001 - len(kept)} incidents" in caplog.text and len(kept) > 1000


def test_incidents_expire_unless_they_last(config):
    long_ago = time.time() - 91 * 86400
    ongoing = incident(1, "ongoing", booted_at=long_ago, ending=Ending.ONGOING, ended_at=float("inf"))
    store.save(config, [ongoing, incident(1, "old", booted_at=long_ago), incident(1, "new")])
    assert [each.subject.name for each in stored(config)] == ["ongoing", "new"]


def test_a_wrong_clock_removes_nothing_but_a_right_one_still_does(config, monkeypatch):
    now, year = time.time(), 365 * 86400
    store.save(config, [incident(1, "recent"), incident(1, "due", booted_at=now - 89 * 86400)])
    monkeypatch.setattr(writer, "boot_id", lambda: "the next boot")
    monkeypatch.setattr(time, "time", lambda: now + year)
    for _ in range(2):
        store.save(config, [])
        os.utime(f"{config.paths.history}/history.db", (now + year, now + year))
    assert len(stored(config)) == 2

    uptime = clock.since_boot()
    monkeypatch.setattr(time, "time", lambda: now + 2 * 86400)
    monkeypatch.setattr(clock, "since_boot", lambda: uptime + 2 * 86400)
    store.save(config, [])
    assert [each.subject.name for each in stored(config)] == ["recent"]


def test_saving_twice_changes_nothing_and_any_name_survives(config):
    odd = incident(5, seconds=9).with_processes(
        AffectedProcess(pid, 6.0, "\ufffd\n") for pid in range(10, MAX_PROCESSES + 60)
    )
    odd = odd._replace(subject=odd.subject._replace(id="/a\udcff", name="/a\udcff", cgroup="/a\udcff"))
    [first] = store.save(config, [odd])
    assert store.save(config, [odd]) == [first] and len(stored(config)) == 1
    assert (len(first.processes), first.unlisted, stored(config)[0].subject.cgroup) == (
        MAX_PROCESSES,
        50,
        "/a\udcff",
    )
    assert len(history(config, "/a\udcff").report.incidents) == 1


def test_many_shells_do_not_hide_a_job():
    shells = [AffectedProcess(pid, 6.0, "sh") for pid in range(10, 2 * MAX_PROCESSES)]
    kept = incident(5, seconds=9).with_processes([*shells, AffectedProcess(9, 7.0, "train.py")]).processes
    assert [each.command for each in kept[:3]] == ["sh", "train.py", "sh"]


def test_an_incident_that_was_left_open_ends_when_the_next_begins(config):
    store.save(config, [incident(5, ending=Ending.ONGOING, ended_at=float("inf"), is_end_exact=False)])
    store.save(config, [incident(50)])
    assert [(each.ending, each.is_end_exact) for each in stored(config)] == [
        ("recovered", False),
        ("repaired", True),
    ]


def test_a_row_that_is_no_incident_counts_as_damage(config):
    store.save(config, [incident(number, f"job-{number}") for number in range(1, 6)])
    with closing(sqlite3.connect(f"{config.paths.history}/history.db")) as database, database:
        database.execute("UPDATE incidents SET ending = 'x' WHERE number = 3")
    with pytest.raises(UnreadableError, match="damaged"):
        stored(config)
    store.save(config, [], verify=True)
    assert [each.number for each in stored(config)] == [1, 2, 4, 5]


def test_a_shared_directory_is_left_as_it_is(tmp_path):
    config = Config(paths=Paths(history=str(tmp_path)))
    (tmp_path / "somebody-elses").touch()
    tmp_path.chmod(0o755)
    store.save(config, [incident(1)])
    assert [path.stat().st_mode & 0o777 for path in (tmp_path, tmp_path / "history.db")] == [0o755, 0o600]
    tmp_path.chmod(0o1777)
    with pytest.raises(UnreadableError, match="other users can write"):
        store.save(config, [incident(2)])


def test_a_fight_does_not_fill_the_backlog():
    waiting = recorder.Backlog()
    assert all(waiting.add(incident(number)) for number in range(10_000))
    assert (len(waiting), sum(1 + each.repeats for each in waiting.waiting())) == (
        recorder.PER_CONTAINER,
        10_000,
    )
    taken = [waiting.add(incident(1, f"job-{number}")) for number in range(recorder.MAX_INCIDENTS)]
    assert taken.count(None) == recorder.PER_CONTAINER


@pytest.mark.parametrize("target", ["job", "ml/job", "6a6f62", "nothing"])
def test_a_name_is_looked_up_by_index(config, target):
    store.save(config, [incident(1)])
    with closing(sqlite3.connect(f"{config.paths.history}/history.db")) as database:
        statements = []
        database.set_trace_callback(statements.append)
        store.Reader(database).of(target)
        plans = [database.execute(f"EXPLAIN QUERY PLAN {each}").fetchall() for each in statements[:]]
    assert {row[3].split()[0] for plan in plans for row in plan} == {"SEARCH"}


FORMAT_1 = """
CREATE TABLE incidents (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id, name, namespace, pod, container, cgroup, boot, inode,
    init_pid, init_started_at, booted_at, devices, good_at, lost_at, is_exact, found_at, seen_at, ending,
    ended_at, is_end_exact, repair_seconds, trigger_kind, trigger_detail, trigger_at, trigger_caller,
    processes, unlisted, repeats, until
);
INSERT INTO incidents VALUES (
    7, 'abc', 'main', 'ml', 'bert-0', 'main', x'2f61', 'b', 1,
    2, 3.0, 1773480600, '195:0 195:255', 50, 60, 1, 60, 68, 'repaired',
    69, 1, 0.002, 'daemon-reload', 'systemd was reloaded', 1773480659, 'apt.service',
    '[[41,61.5,"python",false]]', 0, 2, 1773480669
);
PRAGMA user_version = 1;
"""


def test_format_1_opens_whole(config):
    os.mkdir(config.paths.history)
    with closing(sqlite3.connect(f"{config.paths.history}/history.db")) as database:
        database.executescript(FORMAT_1)
    [found] = history(config, "ml/bert-0").report.model_dump(mode="json")["incidents"]
    process = {
        "pid": 41,
        "command": "python",
        "started_at": "2026-03-14T09:31:01.500000Z",
        "is_running": False,
        "container_pid": None,
        "refused_at": None,
        "signals": [],
    }
    assert found == {
        "number": 7,
        "id": "abc",
        "name": "main",
        "namespace": "ml",
        "pod": "bert-0",
        "container": "main",
        "devices": ["195:0", "195:255"],
        "state": "repaired",
        "lost_at": "2026-03-14T09:31:00.000000Z",
        "lost_at_is_exact": True,
        "lost_after": "2026-03-14T09:31:00.000000Z",
        "restored_at": "2026-03-14T09:31:09.000000Z",
        "ended_at": "2026-03-14T09:31:09.000000Z",
        "ended_at_is_exact": True,
        "outage_seconds": 9,
        "outage_seconds_at_most": 9,
        "repair_seconds": 0.002,
        "trigger": {
            "kind": "daemon-reload",
            "detail": "systemd was reloaded",
            "at": "2026-03-14T09:30:59.000000Z",
            "caller": "apt.service",
        },
        "named_by": "inference",
        "processes": [process],
        "possible_processes": [],
        "unlisted_processes": 0,
        "repeats": 2,
    }


@pytest.mark.parametrize("is_exact", [True, False])
def test_an_exit_that_another_process_dated_too_early_splits_no_incident(config, is_exact):
    lost = incident(100, ending=Ending.ONGOING, ended_at=float("inf"), is_end_exact=False)
    store.save(config, [lost, lost.ended(Ending.EXITED, lost.seen_at)])
    store.save(config, [lost._replace(seen_at=104).ended(Ending.EXITED, 105, is_exact=is_exact)])
    (kept,) = stored(config)
    assert (kept.ending, kept.is_exact, kept.shortest) == (Ending.EXITED, True, 5 if is_exact else 4)
