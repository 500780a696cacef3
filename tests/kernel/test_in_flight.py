"""What happens around a look that is under way, or that has to wait for other evidence."""

import time

import pytest

from reconciler.cgroup.directory import Hierarchy
from reconciler.sources import tree
from tests.patches import timing
from tests.trouble.checks import see_clean_exit, see_it_work
from tests.trouble.launch import launched
from tests.trouble.switch import HANG, Switch
from tests.workbench import shapes
from tests.workbench.cgroup import BASE
from tests.workbench.files import with_companions

pytestmark = pytest.mark.kernel

BEFORE_CHECK, AFTER_CHECK = "/dev/./null", "/dev/../dev/null"
MANY_RULES = [*BASE, *shapes.allow(*(f"240:{minor}" for minor in range(300)))]


@pytest.fixture
def held(request, bench):
    """A daemon whose look at a large container, which has lost its GPU, hangs until the switch is off."""
    switch = Switch(bench.root)
    large, neighbour = bench.gpu_container(1).wipe(MANY_RULES), bench.gpu_container(0)
    daemon = bench.daemon(
        patch=switch.patch + timing.opens_around_last_check(large.name, BEFORE_CHECK, AFTER_CHECK)
    )
    large.wait_for(with_companions(1))
    switch.on(HANG, getattr(request, "param", BEFORE_CHECK))
    large.wipe(MANY_RULES)
    switch.wait_until_reached()
    yield daemon, switch, large, neighbour
    switch.off()


def test_a_large_container_holds_up_neither_its_neighbour_nor_sigterm(held):
    daemon, _, large, neighbour = held
    see_it_work(daemon, neighbour)
    assert large.allowed() == set()
    see_clean_exit(daemon)


def test_a_reload_to_a_dry_run_calls_off_a_repair_that_has_begun(bench, held):
    daemon, switch, large, _ = held
    bench.configure(dry_run=True)
    daemon.reload()
    switch.off()
    daemon.wait_for('containers{state="drifted"}', 1)
    assert large.allowed() == set()


@pytest.mark.parametrize("held", [AFTER_CHECK], ids=["after the check"], indirect=True)
def test_a_cgroup_that_is_removed_under_a_look_passes_nothing_on(bench, held):
    daemon, switch, large, _ = held
    large.stop()
    large.remove()
    # Its descriptors must not pass to these while the thread still has them.
    others = [bench.gpu_container(2) for _ in range(3)]
    for other in others:
        other.wait_for(with_companions(2))
    switch.off()
    time.sleep(0.2)  # its writes show nowhere, so there is nothing to wait for
    daemon.wait_for('containers{state="repaired"}', 4)
    assert [other.allowed() for other in others] == [with_companions(2)] * 3
    assert daemon.metric("check_failures_total") == 0


def test_an_edited_config_entry_is_not_applied_once_more_as_it_was(bench):
    job = bench.cgroup("/job").wipe().start()
    bench.configure('[[cgroups]]\nmatch = "/job"\ngpus = ["nvidia1"]')
    neighbour = bench.gpu_container(0)
    # The sweep that follows a reload is what replaces the entry.
    daemon = bench.daemon(patch=timing.no_second_sweep())
    job.wait_for(with_companions(1))
    bench.configure('[[cgroups]]\nmatch = "/job"\ngpus = ["nvidia2"]')
    daemon.reload()
    job.wipe()
    see_it_work(daemon, neighbour)
    assert "195:1" not in job.allowed()


def test_a_cgroup_is_not_written_until_those_nested_in_it_are_known(bench):
    outer, switch = bench.cgroup("/k8s.io").wipe(), Switch(bench.root)
    nested = bench.container(wipe=False)
    neighbour = bench.gpu_container(0, name="/other/{id}")
    entry = '[[cgroups]]\nmatch = "/k8s.io"\ngpus = ["all"]'
    switch.on(HANG, nested.bundle / "config.json")
    before = outer.filter()
    with launched(bench, patch=switch.patch, tables=entry, source_timeout=3600) as daemon:
        switch.wait_until_reached()
        neighbour.wait_for(with_companions(0))
        time.sleep(0.5)
        assert outer.filter() == before
        switch.off()
        daemon.ready().wait_for('findings{code="shared-cgroup"}', 1)
    assert (outer.filter(), nested.allowed()) == (before, set())


def test_a_sweep_finds_a_child_that_took_the_place_of_another(bench):
    [(version, top)] = bench.tops.items()
    listings = {}

    def found():
        cgroups = tree.walk(
            Hierarchy(version, str(top)),
            "/",
            (),
            lambda *_: None,
            listings=listings,
            nested=False,
            bundles={},
        )
        return [cgroup.path for cgroup in cgroups if cgroup]

    first = bench.cgroup(f"/pod/{'a' * 64}")
    assert found() == found() == [first.name]
    first.remove()
    second = bench.cgroup(f"/pod/{'b' * 64}")
    assert found() == [second.name]
