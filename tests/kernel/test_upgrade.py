"""From each earlier release to this one on a live node. They run as they are."""

import json
import os

import pytest

from tests import released
from tests.support.waiting import wait_until
from tests.workbench import files, shapes
from tests.workbench.cgroup import BASE, NVIDIA
from tests.workbench.files import UUIDS, with_companions

pytestmark = pytest.mark.kernel

NOTES, RECORD = "trusted.gpu-cgroup-reconciler", "trusted.gpu-cgroup-reconciler.record"
ALL = (0, 1, 2, 3)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return released.running(tmp_path_factory.mktemp("released"), released.COMMIT)


@pytest.fixture(scope="module")
def latest(tmp_path_factory):
    return released.running(tmp_path_factory.mktemp("released"), released.LATEST)


def test_a_record_of_the_latest_release_opens_whole(bench, latest):
    bench.set_toolkit()
    pod = bench.healthy(0, 1, 2, make=bench.pod, ids=UUIDS[:2])
    bench.cli("once", patch=latest)
    pod.erase()
    bench.cli("once", patch=latest)
    before = json.loads(os.getxattr(pod.path, RECORD))
    # Now only the record has its devices and its allocation.
    bench.set_toolkit(no_cgroups=True)
    bench.entries.clear()
    bench.allocate()

    with pod.watching(sorted(with_companions(0, 1))) as seen:
        daemon = bench.daemon()
    assert (seen.denied, daemon.metric('containers{state="ok"}')) == (0, 1)
    assert before.items() <= json.loads(os.getxattr(pod.path, RECORD)).items()
    pod.wipe().wait_for(with_companions(0, 1))
    pod.take("195:1")
    daemon.wait_for("findings", 1, code="released")
    pod.wipe().wait_for(with_companions(0))


def test_the_children_that_the_latest_release_knew(v1, latest):
    container = v1.healthy(0, 1)
    follower, narrowed = container.child("a").start(), container.child("b").start().deny("195:1")
    v1.cli("once", patch=latest)
    container.deny(*with_companions(0, 1))
    report = v1.once()
    assert (follower.allowed(), narrowed.allowed()) == (with_companions(0, 1), set())
    assert "child cgroup b," in report.messages(container)["unknown-child"]


@pytest.mark.parametrize("release", ["old", "latest"])
def test_an_upgrade_has_no_outage_and_leaves_no_program_behind(bench, release, request):
    old = request.getfixturevalue(release)
    container = bench.healthy(0)
    witness = bench.cgroup(container.name).start()
    first = bench.daemon(patch=old)
    container.wipe().wait_for(with_companions(0))
    before = container.filter()
    with witness.watching(sorted(with_companions(0))) as seen:
        first.kill()
        second = bench.daemon()
        assert second.metric('containers{state="ok"}') == 1
    assert (seen["allowed"], container.filter()) == (4 * seen["rounds"], before)

    container.wipe([*BASE, *shapes.allow("1:9")]).wait_for(with_companions(0))
    if container.version == 2:
        wait_until(lambda: len(container.programs()) == 2, "the hook's program and one copy")
        assert before[0][1] not in container.programs()


def test_its_notes_are_read_once_and_left_as_they_were(v1, old):
    v1.configure('[[cgroups]]\nmatch = "/job"')
    container, job = v1.healthy(0).wipe(), v1.cgroup("/job").wipe(shapes.allow("195:2")).start()
    v1.cli("once", patch=old)
    notes = os.getxattr(container.path, NOTES)
    job.wipe()
    files.load_driver(v1.proc, files.MAJORS | {"nvidia-uvm": 507, "other": 508})
    v1.once()
    numbers = [*NVIDIA, "507:0", "507:1"]
    assert container.allowed(numbers) == with_companions(0, uvm=507)
    assert job.allowed(numbers) == with_companions(2, uvm=507)

    container.write("devices.allow", "c 508:0 rwm")  # the other driver's now
    v1.once()
    assert (container.allowed(["508:0"]), os.getxattr(container.path, NOTES)) == ({"508:0"}, notes)


def test_what_it_granted_wrongly_is_no_evidence(bench, old):
    bench.set_toolkit(no_cgroups=True)
    closed = bench.healthy(*ALL, variable="all", granted=())
    unserved = bench.pod([UUIDS[1]], mounted=(), granted=())
    bench.set_toolkit()
    bench.cli("once", patch=old)
    assert (closed.allowed(), unserved.allowed()) == (with_companions(*ALL), with_companions(1))

    report = bench.once()
    assert report.of(closed)["expected"] == report.of(unserved)["expected"] == []
    if closed.version == 1:
        # Nothing says that these rules are ours.
        assert (len(report.of(closed)["excess"]), report.of(unserved)["excess"]) == (4, ["195:1"])
        assert (report.state(closed), "195:1" in unserved.allowed()) == ("unknown", True)
        closed.wipe(), unserved.wipe()
        bench.once()
    assert closed.allowed() == unserved.allowed() == set()
