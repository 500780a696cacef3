"""The owner stays in charge of a container's unit, under real Docker and systemd."""

import pytest

from tests.patches import timing
from tests.rig import CONTROL, GPUS, devices_of, paused, wait_until

from . import steps
from .steps import LONG, NULL, SPARE, start_daemon

pytestmark = pytest.mark.kernel

KEPT, TAKEN = GPUS[:2]
TWO_GPUS = f'--gpus="device={KEPT.uuid},{TAKEN.uuid}"'
BOTH, FIRST = devices_of(KEPT, TAKEN), devices_of(KEPT)
WITH_SPARE = f"--device-cgroup-rule=c {SPARE} rwm"


def take_from_unit(container, gpu):
    entries = container.unit_property("DeviceAllow")
    steps.replace_device_list(container, [e for e in entries if not e.startswith(f"/dev/char/{gpu.number} ")])


def wait_for_the_empty_list(rig):
    """systemd 247's program for an empty strict list looks like another agent's, so it is a decision."""
    codes = "not-prevented", "released"
    wait_until(lambda: any(rig.reconciler.metric("findings", code=code) for code in codes), "a finding")


def test_a_gpu_that_is_taken_from_the_unit_stays_taken(systemd_rig):
    rig = systemd_rig
    container = rig.docker.run(TWO_GPUS)
    runtimes_list = container.unit_property("DeviceAllow")
    daemon = start_daemon(rig, prevent=True)
    container.wait_for_prevention(BOTH)

    take_from_unit(container, TAKEN)
    rig.reconciler.wait_for("findings", 1, code="released")
    steps.reload(rig)
    assert daemon.stop() == 0
    start_daemon(rig, prevent=True)
    steps.reload(rig)
    assert container.allowed() == FIRST

    steps.replace_device_list(container, runtimes_list)
    container.wait_for_prevention(FIRST)
    report = rig.reconciler.once()
    assert (report.status, report.of(container)["released"], container.allowed()) == (
        0,
        [TAKEN.number],
        FIRST,
    )

    container.set_property(f"DeviceAllow=/dev/char/{TAKEN.number} rw")
    rig.reconciler.wait_for("findings", 0, code="released")
    take_from_unit(container, TAKEN)
    rig.reconciler.wait_for("findings", 1, code="released")
    assert container.allowed() == FIRST

    container.set_property(f"DeviceAllow=/dev/char/{TAKEN.number} rw")
    rig.reconciler.wait_for("findings", 0, code="released")
    steps.replace_device_list(container, runtimes_list)
    container.wait_for(BOTH)


def test_a_reload_takes_a_gpu_that_is_kept_but_not_yet_in_the_unit(rig):
    container = rig.docker.run(TWO_GPUS, name="trainer")
    rig.reconciler.once()
    rig.reconciler("release", "trainer", TAKEN.uuid)
    rig.reconciler.configure(prevent=False)
    rig.reconciler("release", "trainer", "--undo")
    steps.reload(rig)
    assert container.allowed() == FIRST
    assert (rig.reconciler.once().state(container), container.allowed()) == ("repaired", BOTH)


def test_an_undo_outlasts_an_edit_that_comes_before_our_entry_is_back(rig):
    container = rig.docker.run(TWO_GPUS, name="trainer")
    rig.reconciler.once()
    rig.reconciler("release", "trainer", TAKEN.uuid)
    # The owner edits the unit just after the repair, and before the command has read the unit.
    edit = ["systemctl", "set-property", "--runtime", container.unit, f"DeviceAllow=/dev/char/{SPARE} r"]
    rig.reconciler("release", "trainer", "--undo", patch=timing.runs_before_reading_units(*edit))
    assert f"/dev/char/{SPARE} r" in container.unit_property("DeviceAllow")
    assert (rig.reconciler.once().of(container)["released"], container.allowed()) == ([], BOTH)


def test_a_list_that_is_emptied_and_then_filled_without_a_gpu(systemd_rig):
    rig = systemd_rig
    container = rig.docker.run(TWO_GPUS)
    start_daemon(rig, prevent=True)
    container.wait_for_prevention(BOTH)
    entries = [each for each in container.unit_property("DeviceAllow") if f"/{TAKEN.number} " not in each]
    container.set_property("DeviceAllow=")
    wait_for_the_empty_list(rig)
    container.set_property(*(f"DeviceAllow={entry}" for entry in entries))
    wait_until(lambda: rig.reconciler.audit().of(container)["released"] == [TAKEN.number], "the release")
    rig.settle()
    assert container.allowed() == FIRST


def test_a_filter_that_is_lifted_for_a_while_ends_no_release(rig):
    container = rig.docker.run(TWO_GPUS, name="trainer")
    runtimes_list = [f"DeviceAllow={entry}" for entry in container.unit_property("DeviceAllow")]
    start_daemon(rig, prevent=True)
    container.wait_for_prevention(BOTH)
    rig.reconciler("release", "trainer", TAKEN.uuid)
    container.set_property("DevicePolicy=auto", "DeviceAllow=")
    container.wait_for(BOTH)
    for _ in range(2):
        rig.reconciler.once()
    container.set_property("DevicePolicy=strict", *runtimes_list)
    container.wait_for_prevention(FIRST)
    assert (rig.reconciler.once().of(container)["released"], container.allowed()) == ([TAKEN.number], FIRST)


def test_once_leaves_a_running_daemons_repair_of_an_emptied_list(rig):
    container = rig.docker.run(TWO_GPUS)
    start_daemon(rig, prevent=True)
    container.wait_for_prevention(BOTH)
    container.set_property("DeviceAllow=", "DevicePolicy=closed")
    wait_for_the_empty_list(rig)
    with container.watching(BOTH) as tally:
        rig.reconciler.once()
    assert (tally.denied, container.allowed()) == (0, BOTH)


def test_release_takes_our_entry_back_and_undo_returns_it(rig):
    container = rig.docker.run(TWO_GPUS, name="trainer")
    start_daemon(rig, prevent=True)
    container.wait_for_prevention(BOTH)
    for options, left in (((TAKEN.uuid,), FIRST), (("--undo",), BOTH)):
        with container.watching(FIRST) as tally:
            assert rig.reconciler("release", "trainer", *options).returncode == 0
            steps.reload(rig)
        assert (tally.denied, container.allowed(), container.unit_devices() & BOTH) == (0, left, left)


@pytest.mark.parametrize("was_seen", [True, False])
def test_a_reload_that_leaves_only_the_devices_with_links_is_a_wipe(rig, was_seen):
    """runc 1.1.5 tells systemd of a device only if /dev/char has a link to it."""
    rig.sh(f"mkdir /dev/char; cd /dev/char; ln -s {KEPT.path} {KEPT.number}; ln -s ../nvidiactl {CONTROL}")
    container = rig.docker.run(*(f"--device={path}" for path in (KEPT.path, TAKEN.path, "/dev/nvidiactl")))
    if was_seen:
        steps.repair_once(rig)
    steps.reload(rig)
    assert container.allowed() == {CONTROL, KEPT.number}
    assert rig.reconciler.once().state(container) == "repaired"
    assert container.allowed() == {CONTROL, KEPT.number, TAKEN.number}


@pytest.mark.parametrize(
    ("repairer", "policy"),
    [("daemon", "strict"), ("daemon that exits", "closed"), ("once", "strict")]
    + LONG * [("daemon", "closed"), ("daemon that exits", "strict"), ("once", "closed")],
)
def test_a_list_that_the_owner_empties_is_not_filled_again(systemd_rig, repairer, policy):
    rig = systemd_rig
    container = rig.docker.run(TWO_GPUS, WITH_SPARE)
    rig.reconciler.once()
    daemon = repairer != "once" and start_daemon(rig, prevent=True)
    container.set_property("DeviceAllow=", f"DevicePolicy={policy}")
    if daemon:
        wait_for_the_empty_list(rig)
    else:
        report = rig.reconciler.once()
        assert container.allowed() == set()
        assert report.state(container) == "drifted" or report.of(container)["released"]
    assert container.unit_property("DeviceAllow") == []
    assert repairer != "daemon that exits" or daemon.stop() == 0
    container.set_property("DevicePolicy=auto")
    container.wait_for({*BOTH, SPARE, NULL}, [*BOTH, SPARE, NULL])
    assert container.unit_property("DeviceAllow") == []


@pytest.mark.parametrize("how", ["stopped", "hung"])
def test_no_copy_outlives_a_daemon_that_had_no_dbus(rig, how):
    container = rig.docker.run(TWO_GPUS, WITH_SPARE)
    runtimes_list = container.unit_property("DeviceAllow")
    daemon = start_daemon(rig, prevent=True)
    container.wait_for_prevention(BOTH)
    if how == "stopped":
        rig.systemctl("stop", "dbus.socket", "dbus.service")
    else:
        rig.systemctl("kill", "--signal=STOP", "dbus.service")

    with paused(daemon):
        steps.replace_device_list(container, runtimes_list)
    wait_until(lambda: container.allowed() == BOTH, "the repair")
    assert daemon.stop() == 0
    container.set_property(f"DeviceAllow=/dev/char/{SPARE} rwm")
    assert container.allowed([*BOTH, SPARE]) == {*BOTH, SPARE}


def test_protecting_one_container_leaves_its_neighbours_their_gpus(boot):
    """systemd 257 applies a reload to a unit only when another unit in its slice changes."""
    rig = boot(debian=13)
    named, neighbour = rig.docker.run(TWO_GPUS, name="named"), rig.docker.run(TWO_GPUS)
    steps.reload(rig)
    assert neighbour.allowed() == BOTH
    assert rig.reconciler("once", "named").returncode == 0
    assert named.allowed() == neighbour.allowed() == BOTH
    assert neighbour.unit_devices() >= BOTH
