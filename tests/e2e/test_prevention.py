"""Telling systemd about the devices, so that there is no loss to repair."""

import itertools
import os

import pytest

from tests.rig import CONTROL, GPUS, NVIDIA_DEVICES, devices_of, paused, wait_until
from tests.support.engines import HOOK, RUNTIME

from . import steps
from .steps import LONG, NULL, OTHER_SPARE, SPARE, ZERO, repair_once, start_daemon, wait_for_prevention

pytestmark = pytest.mark.kernel

GPU = GPUS[0]
ONE_GPU = f"--gpus=device={GPU.uuid}"
DEVICES = devices_of(GPU)
UNRESTRICTED = "--device-cgroup-rule=a *:* rwm"
TRIGGERS = (steps.reload, steps.set_property, steps.reexec)


@pytest.mark.parametrize("command", ["run", "once"])
def test_the_gpus_survive_every_trigger_with_the_reconciler_gone(rig, command):
    container = rig.docker.run(ONE_GPU)
    if command == "run":
        daemon = start_daemon(rig, prevent=True)
        wait_for_prevention(container, DEVICES)
        assert daemon.stop() == 0
    else:
        assert rig.reconciler.once().of(container)["at_risk"] is False

    for trigger in TRIGGERS:
        unprotected = rig.docker.run(ONE_GPU)
        trigger(rig, unprotected)
        assert unprotected.allowed() == set()
        trigger(rig, container)
        assert container.allowed() == DEVICES
    assert container.allowed([NULL, SPARE]) == {NULL}


def test_a_container_that_was_already_wiped_is_repaired_and_protected(rig):
    container = rig.docker.run(ONE_GPU)
    steps.wipe(rig, container)
    assert rig.reconciler.once().status == 0
    assert container.allowed() == DEVICES
    steps.reload(rig)
    assert container.allowed() == DEVICES


def watch_over_triggers(rig, count, *, prevent):
    """A container, and what a prober that never stops trying its devices saw."""
    container = rig.docker.run(ONE_GPU)
    # On a CPU that it shares with systemd, the prober would sleep through the very gaps it looks for.
    cpus = sorted(os.sched_getaffinity(0))
    rig.sh(f"taskset -pc {cpus[0]} 1; xargs -n1 taskset -pc {cpus[-1]} <{container.directory}/cgroup.procs")
    with container.watching(DEVICES) as tally:
        daemon = start_daemon(rig, prevent=prevent)
        rig.run("taskset", "-apc", cpus[0], daemon.pid)
        if prevent:
            wait_for_prevention(container, DEVICES)
        for trigger in itertools.islice(itertools.cycle(TRIGGERS), count):
            trigger(rig, container)
    print(f"{count} triggers, prevent={prevent}: {tally}")
    return container, tally


def test_no_open_fails_over_many_triggers(systemd_rig):
    rig = systemd_rig
    count = 1000 if LONG else 30
    container, tally = watch_over_triggers(rig, count, prevent=True)
    assert tally.denied == 0
    assert tally.rounds > count
    assert container.allowed() == DEVICES
    assert len(container.filter()) == 2
    assert rig.reconciler.metric("repairs_total") == 0


def test_without_prevention_the_same_prober_does_see_the_gaps(rig):
    container, tally = watch_over_triggers(rig, 30, prevent=False)
    assert tally.denied > 0
    steps.wait_for_access(container, DEVICES)


def test_an_unrestricted_container_gets_no_filter(rig):
    container = rig.docker.run(ONE_GPU, UNRESTRICTED)
    restricted = rig.docker.run(ONE_GPU)
    before = container.filter(), container.unit_property("DevicePolicy")
    start_daemon(rig, prevent=True)
    wait_for_prevention(restricted, DEVICES)
    rig.reconciler.once()
    steps.reload(rig)
    assert (container.filter(), container.unit_property("DevicePolicy")) == before
    assert steps.listed_devices(container) == set()
    assert container.allowed([SPARE]) == {SPARE}


def test_someone_elses_out_of_band_grant_is_not_lost(rig):
    container, plain = rig.docker.run(ONE_GPU), rig.docker.run(ONE_GPU)
    grant = f"import runpy; runpy.run_path({HOOK!r})['grant_v2']({container.directory!r}, [(120, 0)])"
    rig.run("python3", "-c", grant)

    with container.watching({SPARE, *DEVICES}) as tally:
        daemon = start_daemon(rig, prevent=True)
        wait_for_prevention(plain, DEVICES)
        entry = rig.reconciler.once().of(container)
    assert tally.denied == 0 < tally.allowed

    # It says why it held back, and relies on repair.
    assert entry["at_risk"] is True
    assert entry["risk"]
    steps.see_daemon_repair(rig, daemon, container, DEVICES)


def test_a_list_that_was_reset_is_noticed_and_filled_again(rig):
    container = rig.docker.run(ONE_GPU)
    runtimes_list = container.unit_property("DeviceAllow")
    daemon = start_daemon(rig, prevent=True)
    wait_for_prevention(container, DEVICES)
    steps.wait_for_metric(rig, "containers_at_risk", 0)

    with paused(daemon):
        steps.replace_device_list(container, runtimes_list)
        assert container.allowed() == set()
    steps.wait_for_access(container, DEVICES)
    wait_for_prevention(container, DEVICES)
    steps.wait_for_metric(rig, "prevention_resets_total", 1)

    assert daemon.stop() == 0
    steps.reload(rig)
    assert container.allowed() == DEVICES


def test_a_runtime_that_resets_the_list_and_stacks_a_program_on_each_update(boot):
    rig = boot(2, runc="rc93")
    container = rig.docker.run(ONE_GPU)
    daemon = start_daemon(rig, prevent=True)
    wait_for_prevention(container, DEVICES)
    # The unit lists the devices now, but the next update will still take them.
    assert rig.reconciler.audit().of(container)["at_risk"] is True

    for _ in range(8):
        with paused(daemon):
            steps.docker_update(rig, container)
            assert container.allowed() == steps.listed_devices(container) & DEVICES == set()
        steps.wait_for_access(container, DEVICES)
        wait_for_prevention(container, DEVICES)

    # The hook's two, one for all of runc's, and systemd's.
    wait_until(lambda: len(container.filter()) <= 4, lambda: f"fewer programs than {container.filter()}")
    assert daemon.stop() == 0
    steps.reload(rig)
    assert container.allowed() == DEVICES


def test_at_risk_foretells_what_a_reload_does(rig):
    rig.docker.run(ONE_GPU, name="prevented")
    rig.reconciler.once()
    rig.docker.run(ONE_GPU, name="repaired")
    steps.reload(rig)
    repair_once(rig)
    rig.docker.run(ONE_GPU, name="fresh")
    rig.docker.run(ONE_GPU, UNRESTRICTED, name="unrestricted")
    rig.podman.run("--env=NVIDIA_VISIBLE_DEVICES=0", name="podman")
    rig.containerd.run(f"--runc-binary={RUNTIME}", "--env=NVIDIA_VISIBLE_DEVICES=0")
    # runc tells systemd of a device only if /dev/char has a link to it.
    by_device = (f"--device={GPU.path}", "--device=/dev/nvidiactl")
    rig.docker.run(*by_device, name="device")
    rig.sh(f"mkdir /dev/char; cd /dev/char; ln -s {GPU.path} {GPU.number}; ln -s ../nvidiactl {CONTROL}")
    rig.docker.run(*by_device, name="device-with-links")

    audit = rig.reconciler.audit()
    start_daemon(rig, "--dry-run")
    counted = rig.reconciler.metric("containers_at_risk")
    before = {container: container.allowed() for container in rig.containers}
    assert all(GPU.number in devices for devices in before.values())
    steps.reload(rig)

    lost = {container.name: container.allowed() != devices for container, devices in before.items()}
    assert {container.name: audit.of(container)["at_risk"] for container in before} == lost
    assert {name for name in lost if lost[name]} == {"repaired", "fresh", "podman", "device"}
    assert counted == 4


@pytest.mark.cgroup_v1
@pytest.mark.parametrize(("runc", "loses"), [("rc93", True), ("1.1.5", False)])
def test_at_risk_foretells_what_an_update_does(boot, runc, loses):
    rig = boot(1, runc=runc)
    container = rig.docker.run(ONE_GPU)
    assert rig.reconciler.once().of(container)["at_risk"] is loses
    steps.docker_update(rig, container)
    assert container.allowed() == (set() if loses else DEVICES)


@pytest.mark.parametrize("prevent", [False, True], ids=["repair", "prevent"])
def test_the_owners_later_changes_hold(systemd_rig, prevent):
    rig = systemd_rig
    # runc's program allows the spares and its unit does not, so systemd alone decides on them.
    spares = [f"--device-cgroup-rule=c {number} rwm" for number in (SPARE, OTHER_SPARE)]
    container, twin = rig.docker.run(ONE_GPU, *spares), rig.docker.run(*spares)
    narrowed = [f"/dev/char/{NULL} rwm"]
    others = [NULL, ZERO, SPARE, OTHER_SPARE]
    steps.wipe(rig, container)
    start_daemon(rig, prevent=prevent)
    steps.wait_for_access(container, DEVICES)

    def owner(change, leaves):
        """The twin has no GPU and is never touched: it shows what the owner meant."""
        change(twin)
        assert twin.allowed(others) == leaves
        change(container)
        for _ in range(2):
            wait_until(
                lambda: container.allowed([*others, *NVIDIA_DEVICES]) == leaves | DEVICES,
                lambda: f"{leaves} and the GPU; it has {container.allowed([*others, *NVIDIA_DEVICES])}",
            )
            steps.reload(rig)
        # Our own change of the unit must not cross the owner's next one. test_unit_races.py covers that.
        if prevent and container.unit_property("DeviceAllow"):
            wait_for_prevention(container, DEVICES)

    owner(lambda c: c.set_property(f"DeviceAllow=/dev/char/{SPARE} rwm"), {NULL, ZERO, SPARE})
    owner(lambda c: steps.replace_device_list(c, narrowed), {NULL})
    owner(lambda c: c.set_property("DevicePolicy=auto", "DeviceAllow="), set(others))
    assert steps.listed_devices(container) == set()
    assert len(container.filter()) == 1


def test_a_unit_that_only_surrounds_the_container_is_not_changed(rig):
    rig.run("systemd-run", "--unit=jobs", "-pDelegate=yes", "-pDevicePolicy=closed", "sleep", "infinity")
    id = "ab" * 32
    options = (f"--runc-binary={RUNTIME}", "--env=NVIDIA_VISIBLE_DEVICES=0")
    container = rig.containerd.run(*options, f"--cgroup=/system.slice/jobs.service/{id}", id=id)
    assert container.allowed() == set()

    report = rig.reconciler.once()

    assert (report.status, set(report.of(container)["missing"])) == (1, DEVICES)
    assert container.allowed() == set()
    assert rig.systemctl("show", "--value", "--property=DeviceAllow", "jobs.service") == ""
