"""Our own grants end with their reason, and nobody else's do. Those in units are in tests/e2e."""

import pytest

from tests.support.waiting import wait_until
from tests.workbench import files, shapes
from tests.workbench.cgroup import BASE, NVIDIA
from tests.workbench.files import UUIDS, with_companions

pytestmark = pytest.mark.kernel

ALL = (0, 1, 2, 3)


def greedy_pod(bench, ids=None):
    return bench.healthy(*ALL, variable="all", make=bench.pod, ids=ids)


def forget_allocations(bench):
    bench.entries.clear()
    bench.allocate()


@pytest.mark.parametrize("then", ["once", "restart", "reload"])
def test_an_allocation_outlives_its_entry_and_the_daemon(bench, then):
    pod = greedy_pod(bench, [UUIDS[1]])
    daemon = bench.daemon("--dry-run") if then == "once" else bench.daemon()
    forget_allocations(bench)
    if then == "reload":
        bench.configure(source_timeout=4)
        daemon.reload()
    else:
        daemon.kill()
    pod.wipe()
    if then != "reload":
        bench.once() if then == "once" else bench.daemon()
    pod.wait_for(with_companions(1))


def test_a_late_allocation_takes_back_what_we_granted_before_it(bench):
    bench.allocate()
    pod = greedy_pod(bench)
    bench.daemon()
    pod.wipe().wait_for(with_companions(*ALL))
    with pod.watching(["195:1"]) as seen:
        bench.allocate(files.entry(pod.uid, [UUIDS[1]]))
        wait_until(lambda: bench.once(dry_run=True).of(pod)["excess"] == [], "the withdrawal")
    assert (pod.allowed(), seen["allowed"]) == (with_companions(1), seen["rounds"])


def test_what_the_hook_granted_is_reported_and_left(bench):
    bench.allocate()
    pod = greedy_pod(bench)
    bench.once()
    bench.allocate(files.entry(pod.uid, [UUIDS[1]]))
    assert bench.once().of(pod)["excess"] == ["195:0", "195:2", "195:3"]
    assert pod.allowed() == with_companions(*ALL)


def test_a_withdrawal_leaves_the_owners_part_of_the_same_rule(bench):
    bench.allocate()
    pod = greedy_pod(bench).wipe([*BASE, *shapes.allow("195:0", access="r"), *shapes.allow("195:2")])
    bench.once()
    bench.allocate(files.entry(pod.uid, [UUIDS[1]]))
    bench.once()
    assert pod.allowed() == with_companions(1, 2)
    assert list(pod.verdicts([("c", 195, 0, "r"), ("c", 195, 0, "w")]).values()) == [True, False]


def test_a_rule_that_somebody_else_adds_after_ours_was_wiped_is_theirs(v1):
    v1.allocate()
    pod = greedy_pod(v1).wipe()
    v1.once()
    v1.configure(exclude=["ml/*"])
    pod.wipe()
    v1.once()
    pod.write("devices.allow", "c 195:0 rwm")
    v1.allocate(files.entry(pod.uid, [UUIDS[1]]))
    v1.once()
    assert pod.allowed() == {"195:0"}


@pytest.mark.parametrize("excluded", [False, True])
def test_a_narrower_grant_setting_leaves_its_own_gpu_without_a_gap(bench, excluded):
    bench.configure(grant="major")
    container = bench.healthy(0).wipe([*BASE, *shapes.allow("195:3")])
    bench.once()
    child = container.child("worker").start()
    assert child.allowed() == set(NVIDIA)
    bench.configure(exclude=[container.id] * excluded)
    assert "stale-grant" in bench.once(dry_run=True).messages(container)
    assert child.allowed() == set(NVIDIA)
    with child.watching(["195:0", files.UVM]) as seen:
        assert "stale-grant" not in bench.once().codes
    assert seen["allowed"] == 2 * seen["rounds"]
    wanted = with_companions(0, 3) if container.version == 1 else with_companions(0)  # runc's denies 195:3
    assert container.allowed([*NVIDIA, "508:7"]) == child.allowed([*NVIDIA, "508:7"]) == wanted


def test_our_wildcard_is_not_taken_for_what_a_configured_cgroup_holds(bench):
    entry = '[[cgroups]]\nmatch = "/job"'
    bench.configure(entry, grant="major")
    job = bench.cgroup("/job").wipe([*BASE, *shapes.allow("195:2")]).start()
    bench.once()
    job.wipe()
    for _ in range(2):
        bench.once()
    bench.configure(entry)
    bench.once()
    assert job.allowed() == with_companions(2)


def test_a_gpu_that_leaves_a_config_entry(bench):
    job = bench.cgroup("/job").wipe().start()
    for listed, minors in (('"nvidia0", "nvidia1"', (0, 1)), ('"nvidia1"', (1,))):
        bench.configure(f'[[cgroups]]\nmatch = "/job"\ngpus = [{listed}]')
        bench.once()
        assert job.allowed() == with_companions(*minors)


def test_a_new_run_in_the_same_cgroup_keeps_no_grant_of_the_last(bench):
    first = bench.gpu_container(0)
    bench.once()
    first.stop()
    second = bench.container(id=first.id, wipe=False)
    bench.once()
    assert second.allowed() == set()


@pytest.mark.parametrize("cause", ["exclusion", "dry run", "no bundle", "broken checkpoint", "missing GPU"])
def test_what_ends_no_grant(bench, cause):
    pod = bench.healthy(1, make=bench.pod, ids=[UUIDS[1]]).wipe()
    bench.once()
    bench.configure(exclude=["ml/*"] * (cause == "exclusion"), dry_run=cause == "dry run")
    if cause == "no bundle":
        (pod.bundle / "config.json").unlink()
    elif cause == "broken checkpoint":
        files.write(bench.checkpoint, "{")
    elif cause == "missing GPU":
        files.remove_gpu(bench.proc, 1)
    bench.cli("once")
    assert pod.allowed() == with_companions(1)


@pytest.mark.parametrize("name", ["sd_devices", ""], ids=["systemd", "systemd-249"])
@pytest.mark.parametrize("restarted", [False, True])
def test_our_copy_does_not_outlast_its_original_in_an_excluded_container(v2, name, restarted):
    container = v2.healthy(0).wipe(shapes.allow("1:3"), name)
    daemon = v2.daemon()
    container.wait_for(with_companions(0))
    v2.configure(exclude=[container.id])
    daemon.reload()
    if restarted:
        daemon.kill()
        daemon = v2.daemon()
    daemon.wait_for('containers{state="ignored"}', 1)
    assert container.allowed([*NVIDIA, "1:5"]) == with_companions(0)
    container.wipe(BASE, name).wait_for({"1:5"}, [*NVIDIA, "1:5"])


def test_a_moved_major_is_withdrawn_from_an_excluded_container(bench):
    container = bench.healthy(0).wipe()
    bench.once()
    bench.configure(exclude=[container.id])
    files.load_driver(bench.proc, files.MAJORS | {"nvidia-uvm": 507})
    bench.once()
    assert container.allowed([*NVIDIA, "507:0"]) == {"195:0", files.CONTROL}
