"""With the sweep out of the way, the daemon notices changes at once, and keeps nothing of what is gone."""

import contextlib
import time
from pathlib import Path

import pytest

from tests.rig.waiting import wait_until
from tests.trouble.checks import about, see_repair
from tests.workbench import shapes
from tests.workbench.cgroup import BASE
from tests.workbench.files import with_companions

pytestmark = pytest.mark.kernel

ENDLESS_PATIENCE = """
from reconciler.triggers.pacing import WriterGate
assert WriterGate.PATIENCE and WriterGate.PATIENCE_WITH_OLD_RUNC
WriterGate.PATIENCE = WriterGate.PATIENCE_WITH_OLD_RUNC = 3600
"""


@pytest.mark.parametrize("ancestor", ["/jobs/team", "/jobs"], ids=["parent", "grandparent"])
def test_an_ancestors_denial_is_noticed_without_a_sweep(bench, ancestor):
    others = [*BASE, *shapes.allow("195:255", "508:*")]
    above = bench.cgroup(ancestor).wipe([*others, *shapes.allow("195:0")])
    container = bench.healthy(0, name="/jobs/team/{id}")
    daemon = bench.daemon()
    daemon.wait_for('containers{state="ok"}', 1)
    if above.version == 1:
        # The kernel refuses `a` on a cgroup that has children.
        above.write("devices.deny", "c 195:0 rwm")
    else:
        above.wipe(others)
    assert container.allowed() == with_companions()
    daemon.wait_for('findings{code="parent-denies"}', 1)
    assert daemon.metric('containers{state="failed"}') == 1


def daemon_that_knows_runc(bench, container, version, at_risk):
    bench.use_runc(version)
    daemon = bench.daemon(patch=ENDLESS_PATIENCE)
    daemon.wait_for(about("container_at_risk", container.id[:12]), at_risk)


def read_list(container):
    (container.path / "devices.list").read_text()


def test_a_repair_waits_for_no_read_back_from_a_runc_that_makes_none(v1):
    container = v1.healthy(0)
    daemon_that_knows_runc(v1, container, "1.1.5", at_risk=0)
    read_list(container)
    container.wipe()
    container.wait_for(with_companions(0))


def test_a_repair_still_waits_for_the_read_back_of_an_old_runc(v1):
    container, neighbour = v1.healthy(0), v1.healthy(1)
    daemon_that_knows_runc(v1, container, "1.0.0-rc93", at_risk=1)
    read_list(container)
    container.wipe()
    time.sleep(0.1)  # far longer than the silence that any writer is given
    see_repair(neighbour, 1)
    assert container.allowed() == set()
    read_list(container)
    container.wait_for(with_companions(0))


def watches(daemon):
    count = 0
    for path in Path(f"/proc/{daemon.process.pid}/fdinfo").iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += path.read_text().count("inotify wd:")
    return count


def test_nested_containers_that_come_and_go_leave_no_watches(bench):
    outer = bench.container(wipe=False)
    # Only the sweep finds a nested container.
    bench.configure(sweep_interval=0.1)
    daemon = bench.daemon()
    before = watches(daemon)
    for batch in range(2):
        parents = [outer.child(f"job-{batch}-{number}") for number in range(3)]
        nested = [bench.gpu_container(0, name=parent.name + "/{id}") for parent in parents]
        for container in nested:
            container.wait_for(with_companions(0))
        assert watches(daemon) > before
        # The parents stay, because a recent kernel ends the watch of a removed cgroup by itself.
        for container in nested:
            container.remove()
    wait_until(lambda: watches(daemon) <= before, lambda: f"{before} watches, not {watches(daemon)}")
