"""With the sweep out of the way, the daemon notices changes at once, and keeps nothing of what is gone."""

import contextlib
import os
import re
import signal
from pathlib import Path

import pytest

from tests.patches import memory, timing
from tests.support.waiting import wait_until
from tests.workbench import files, shapes
from tests.workbench.cgroup import BASE
from tests.workbench.files import with_companions

pytestmark = pytest.mark.kernel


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


def test_an_ancestor_is_closed_with_its_last_container(v2):
    container = v2.pod([files.UUIDS[0]])
    pod, daemon = container.path.parent, v2.daemon(patch=timing.no_second_sweep())

    def holds_the_pod():
        for path in Path(f"/proc/{daemon.process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if path.readlink() == pod:
                    return True
        return False

    os.listdir(pod)  # as a monitoring agent does
    wait_until(holds_the_pod, "the daemon to look at the pod's programs")
    container.remove()
    wait_until(lambda: not holds_the_pod(), "the pod's cgroup to be closed")


def test_memory_that_is_freed_inside_the_heap_goes_back_to_the_kernel(v2):
    done = v2.root / "done"
    daemon = v2.daemon(patch=memory.gaps_on_sigusr1(64, done))

    def mebibytes():
        status = Path(f"/proc/{daemon.process.pid}/status").read_text()
        return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) / 1024

    before = mebibytes()
    daemon.send_signal(signal.SIGUSR1)
    wait_until(done.exists, "the gaps")
    wait_until(lambda: mebibytes() < before + 32, lambda: f"about {before} MiB, not {mebibytes()}")
