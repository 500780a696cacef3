"""Whatever happens to the history, repairs go on, and no incident is lost without a word."""

import contextlib
import re
import sqlite3
import subprocess

import pytest

from reconciler.incidents import store
from tests.patches import faults, timing
from tests.support import size
from tests.support.waiting import wait_until
from tests.workbench import files

GIVEN = set(files.with_companions(0))
UP = 'source_up{source="history"}'


def mount(*arguments):
    subprocess.run(["mount", *map(str, arguments)], check=True)


@pytest.fixture
def node(v2):
    """Its history is on a small disk of its own."""
    disk = v2.history_file.parent
    disk.mkdir(parents=True)
    mount("-t", "tmpfs", "-o", "size=4m", "tmpfs", disk)
    yield v2
    subprocess.run(["umount", "--lazy", disk], check=True)


def lose_and_regain(container):
    container.wipe()
    container.wait_for_access(GIVEN)


@contextlib.contextmanager
def full(path):
    filler = path.with_name("history.db.filler")
    with contextlib.suppress(OSError):
        filler.write_bytes(bytes(8 << 20))
    yield "full"
    filler.unlink()


@contextlib.contextmanager
def read_only(path):
    wait_until(
        lambda: subprocess.run(["mount", "-o", "remount,ro", path.parent]).returncode == 0, "a remount"
    )
    yield "[Rr]ead-?only"
    mount("-o", "remount,rw", path.parent)


@contextlib.contextmanager
def locked(path):
    with contextlib.closing(sqlite3.connect(path, timeout=30)) as other:
        other.execute("BEGIN EXCLUSIVE")
        yield "locked"


@contextlib.contextmanager
def from_a_later_release(path):
    with contextlib.closing(sqlite3.connect(path, timeout=30)) as other:
        other.execute("PRAGMA user_version = 3")
        before = path.read_bytes()
        yield "a later release"
        assert path.read_bytes() == before
        other.execute("PRAGMA user_version = 2")


@pytest.mark.parametrize("fault", [full, read_only, locked, from_a_later_release])
def test_incidents_wait_while_the_history_cannot_be_written(node, fault):
    container = node.healthy(0)
    daemon = node.daemon()
    lose_and_regain(container)
    node.history.wait_for("repaired")

    with fault(node.history_file) as cause:
        lose_and_regain(container)
        daemon.wait_for(UP, 0)
        lose_and_regain(container)
        daemon.wait_for("incidents_total", 3)
        assert re.search(f"source history is down: cannot write .*{cause}", daemon.log)
        assert daemon.get("/healthz") == "ok\n"
        assert "history: cannot write" in daemon.get("/status")
        if fault in (full, read_only):
            for done in (node.cli("history"), node.cli("explain", container.id)):
                assert "only in the daemon's log" in " ".join((done.stdout + done.stderr).split())
    lose_and_regain(container)
    node.history.wait_for(*["repaired"] * 4)
    daemon.wait_for(UP, 1)
    assert (daemon.metric("incidents_total"), daemon.metric("incidents_dropped_total")) == (4, 0)


@pytest.mark.parametrize("fault", [full, read_only, locked])
def test_once_repairs_and_says_that_it_could_not_record_it(node, fault):
    container = node.healthy(0)
    container.wipe()
    node.once()
    with fault(node.history_file):
        container.wipe()
        report = node.once()
    assert (report.status, report.state(container), report["sources"]["history"]) == (0, "repaired", False)
    assert "source-down" in report.codes
    assert len(node.history()) == 1


def test_a_disk_that_hangs_holds_up_neither_a_repair_nor_a_stop(v2):
    container = v2.healthy(0)
    v2.configure(source_timeout=0.2)
    daemon = v2.daemon(patch=faults.history_hangs())
    assert daemon.metric(UP) == 0
    lose_and_regain(container)
    daemon.wait_for("incidents_total", 1)
    lose_and_regain(container)
    assert daemon.stop() == 0
    assert "up to 2 incidents were lost" in daemon.log


def test_a_removed_history_is_said_to_be(v2):
    container = v2.healthy(0)
    daemon = v2.daemon()
    v2.history_file.unlink()
    lose_and_regain(container)
    v2.history.wait_for("repaired")
    assert "the history was removed" in daemon.log


def overwrite_a_page(data):
    return data[:-4096] + b"\xff" * 4096


@pytest.mark.parametrize("damage", [overwrite_a_page, lambda data: b"", lambda data: b"not a database" * 99])
def test_a_damaged_file_is_set_aside_and_said_to_be(v2, damage):
    container = v2.healthy(0)
    container.wipe()
    v2.once()
    v2.history_file.write_bytes(damaged := damage(v2.history_file.read_bytes()))
    if damage is not overwrite_a_page:
        done = v2.cli("history")
        assert (
            done.returncode == 2 and "file is damaged" in done.stderr and "restart the daemon" in done.stderr
        )
        assert v2.once(dry_run=True).status == 0

    daemon = v2.daemon()
    lose_and_regain(container)
    # That page holds an index, so the incident itself can be read.
    v2.history.wait_for(*["repaired"] * (2 if damage is overwrite_a_page else 1))
    [aside] = v2.history_file.parent.glob("history.db.damaged-*")
    assert aside.read_bytes() == damaged
    assert "error the history was damaged" in daemon.log and str(aside) in v2.cli("history").stderr
    assert daemon.metric(UP) == 1


@pytest.mark.parametrize("next_comes", ["history", "the daemon"])
def test_sigkill_in_mid_write_loses_no_earlier_incident(v2, next_comes):
    container = v2.healthy(0)
    container.wipe()
    v2.once()
    earlier = v2.history()
    daemon = v2.daemon(patch=faults.killed_while_writing_the_history())
    lose_and_regain(container)
    assert daemon.process.wait(30) == -9
    journal = v2.history_file.with_name("history.db-journal")
    assert v2.once(dry_run=True).status == 0 and journal.exists()

    if next_comes == "the daemon":
        assert v2.daemon().metric(UP) == 1 and not journal.exists()
    # The daemon also finishes the incident that was being written.
    kept, *later = v2.history()
    assert ([kept], len(later)) == (earlier, next_comes == "the daemon")


def test_a_fight_does_not_push_out_the_rest(v2):
    fought, other = v2.healthy(0), v2.healthy(0)
    for container in (other, fought):
        container.wipe()
        v2.once()
    earlier = v2.history()
    v2.configure(history_megabytes=1)
    # Without this the daemon would back off, and most wipes would find nothing to take.
    daemon = v2.daemon(patch=timing.never_backs_off())

    wipes = size(store.PER_CONTAINER * 2, 10_000)
    for _ in range(wipes):
        lose_and_regain(fought)
    daemon.wait_until(
        lambda: daemon.metric("incidents_total") == daemon.metric("drift_total"), "the incidents"
    )
    losses = daemon.metric("incidents_total")
    daemon.stop()
    incidents = v2.history()
    assert losses > 0.9 * wipes
    assert [incident["number"] for incident in incidents[:2]] == [incident["number"] for incident in earlier]
    assert len(incidents) <= store.PER_CONTAINER + 1
    assert sum(1 + incident["repeats"] for incident in incidents) == losses + 2
