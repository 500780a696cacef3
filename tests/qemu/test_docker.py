"""A real `docker update` and real reloads, under Docker's systemd cgroup driver."""

import itertools
import statistics

import pytest

from tests.qemu.machine import wait_for
from tests.rig.standins.driver import GPUS

GPU = GPUS[0]
TWO_GPUS = f'--gpus="device={GPUS[0].uuid},{GPUS[1].uuid}"'

both = pytest.mark.parametrize("cgroups", ["v1", "v2"])


def container_that_lost_its_gpu(node):
    devices = node.driver.devices_of(GPU)
    container = node.docker.run_with(GPU)
    container.assert_has_only(devices)
    node.docker.update(container)
    container.assert_has_only(set())
    return container, devices


def summary(outages):
    return (
        f"an outage in {sum(map(bool, outages))} of {len(outages)}, "
        f"median {statistics.median(outages):.1f} ms, max {max(outages):.1f} ms"
    )


@both
def test_prevention_outlives_the_daemon(node):
    node.docker.start()
    older, devices = container_that_lost_its_gpu(node)

    node.reconciler.start()
    newer = node.docker.run_with(GPUS[1])
    entitled = {older: devices, newer: node.driver.devices_of(GPUS[1])}
    for container, own in entitled.items():
        container.wait_until_prevented(own)
    node.reconciler.stop()

    def update_both():
        for container in entitled:
            node.docker.update(container)

    for trigger in (update_both, node.reload_systemd, node.reexec_systemd):
        trigger()
        for container, own in entitled.items():
            container.assert_has_only(own)


@pytest.mark.parametrize("cgroups", ["v1"])
def test_protecting_a_container_denies_it_nothing(node, record):
    node.docker.start()
    container, devices = node.docker.run_with(GPU), node.driver.devices_of(GPU)
    commands = itertools.cycle(
        [("once",), ("release", container.name), ("release", container.name, "--undo")]
    )

    def change_its_unit():
        before = container.unit_devices()
        assert node.reconciler(*next(commands)).returncode == 0
        assert container.unit_devices() != before

    assert not any(container.outages("/dev/null", change_its_unit, times=3))
    container.assert_has_only(devices)
    # The same probe does see systemd's own denial, so nothing of ours is left to stand in its way.
    # It lasts a few milliseconds, so the probe misses some when two guests share the host's CPUs.
    outages = container.outages("/dev/null", node.reload_systemd, times=10)
    record(f"/dev/null at a reload: {summary(outages)}")
    assert any(outages)


@both
def test_a_gpu_that_is_taken_on_purpose_stays_taken(node, cgroups):
    node.docker.start()
    containers = [node.docker.run(TWO_GPUS) for _ in range(2)]
    kept, taken = node.driver.devices_of(GPUS[0]), GPUS[1].number
    node.reconciler.start()
    for container in containers:
        container.wait_until_prevented({*kept, taken})

    entries = [
        f"'DeviceAllow={e}'" for e in containers[0].unit_property("DeviceAllow") if f"/{taken} " not in e
    ]
    node.run(f"systemctl set-property --runtime {containers[0].unit} DeviceAllow= {' '.join(entries)}")
    if cgroups == "v1":
        node.run(f"echo c {taken} rwm >{containers[1].directory}/devices.deny")
    else:
        node.reconciler("release", containers[1].name, GPUS[1].uuid)
    node.reconciler.wait_for("findings", 2, code="released")
    wait_for(lambda: taken not in containers[1].unit_devices(), "our entry to go", 60)
    # A filter that is lifted for a while ends no release.
    set_property = f"systemctl set-property --runtime {containers[0].unit}"
    node.run(f"{set_property} DevicePolicy=auto DeviceAllow=")
    wait_for(lambda: containers[0].allowed([taken]), "the filter to go", 60)
    node.reconciler.once()
    node.run(f"{set_property} DevicePolicy=strict {' '.join(entries)}")
    node.reload_systemd()
    node.reconciler.stop()
    node.reconciler.start()
    node.reload_systemd()
    for container in containers:
        container.wait_until_has_only(kept)


@pytest.mark.parametrize("cgroups", ["v1"])
def test_an_edit_of_the_unit_counts_although_a_repair_hid_it(node):
    node.docker.start()
    container = node.docker.run(TWO_GPUS)
    taken = GPUS[1].number
    node.reconciler.once()
    entries = [f"'DeviceAllow={e}'" for e in container.unit_property("DeviceAllow") if f"/{taken} " not in e]
    node.run(f"systemctl set-property --runtime {container.unit} DeviceAllow= {' '.join(entries)}")
    # As a repair in the middle of systemd's writes leaves it.
    node.run(f"echo c {taken} rwm >{container.directory}/devices.allow")
    assert node.reconciler.once().of(container)["released"] == [taken]
    container.assert_has_only(node.driver.devices_of(GPUS[0]))
    assert taken not in container.unit_devices()


@pytest.mark.parametrize("cgroups", ["v1"])
def test_an_open_gpu_is_proof_after_the_toolkits_config_has_changed(node):
    node.docker.start()
    busy, idle = node.docker.run_with(GPU), node.docker.run_with(GPUS[1])
    assert int(node.machine.call("ask", busy.pid, f"hold {GPU.path}")) == 0
    node.run("mkdir -p /etc/nvidia-container-runtime; touch /etc/nvidia-container-runtime/config.toml")
    node.reload_systemd()
    report = node.reconciler.once()
    assert (report.state(busy), report.state(idle)) == ("repaired", "unknown")
    busy.assert_has_only(node.driver.devices_of(GPU))
    idle.assert_has_only(set())
    assert f"held by PID {busy.pid} " in node.reconciler("release", busy.name).stdout


@both
def test_outage_with_and_without_prevention(node, cgroups, record):
    node.docker.start()
    container, devices = container_that_lost_its_gpu(node)
    triggers = {"update": lambda: node.docker.update(container), "reload": node.reload_systemd}

    for prevent in (False, True):
        node.reconciler.start(prevent=prevent)
        if prevent:
            container.wait_until_prevented(devices)
        container.wait_until_has_only(devices)
        for name, trigger in triggers.items():
            outages = container.outages(GPU.path, trigger, times=10)
            record(f"prevent {'on' if prevent else 'off'}, {name}: {summary(outages)}")
            container.assert_has_only(devices)
            if prevent and cgroups == "v2":
                assert not any(outages)
            # On v1 runc freezes the container, probe and all, while systemd applies an update.
            elif not prevent and (cgroups, name) != ("v1", "update"):
                assert any(outages), "the probe sees no outage even without prevention"
        node.reconciler.stop()


@pytest.mark.parametrize("cgroups", ["v1"])
@pytest.mark.parametrize("prevent", [False, True], ids=["repair", "prevent"])
def test_rc93_is_not_disturbed(node, prevent, record):
    """It fails an update if the list that it reads back differs, and it resets the unit's list."""
    node.docker.start(runc="rc93")
    container, devices = container_that_lost_its_gpu(node)
    node.reconciler.start(prevent=prevent)
    container.wait_until_has_only(devices)
    if prevent:
        container.wait_until_prevented(devices)
        node.docker.update(container)
        wait_for(lambda: node.reconciler.metric("prevention_resets_total"), "the reset to be noticed", 60)
        container.wait_until_prevented(devices)

    errors = []

    def update():
        try:
            node.docker.update(container)
        except AssertionError as error:
            errors.append(str(error))

    # Unpinned first, so that the daemon and runc really run side by side.
    for _ in range(36):
        update()
        container.wait_until_has_only(devices)
    outages = container.outages(GPU.path, update, times=8)
    container.assert_has_only(devices)
    record(f"{len(errors)} of 44 updates failed; {summary(outages)}")
    assert not errors
    assert "cannot lock" not in node.reconciler.log, "the unit's sandbox refuses fanotify"
    node.docker.run_with(GPUS[1]).wait_until_has_only(node.driver.devices_of(GPUS[1]))
    assert node.reconciler.metric("fights_total") == 0
    assert (
        node.reconciler.metric(f'container_at_risk{{container="{container.name}",namespace="",pod=""}}') == 1
    )


@both
def test_privileged_container_never_gets_a_filter(node):
    node.docker.start()
    ordinary, devices = container_that_lost_its_gpu(node)
    privileged = node.docker.run_with(GPU, "--privileged")
    everything = {*devices, *(gpu.number for gpu in GPUS), "1:11", "240:7"}
    assert privileged.allowed(everything) == everything

    def unit():
        return privileged.unit_property("DevicePolicy,DeviceAllow")

    before = unit()
    node.reconciler.start()
    ordinary.wait_until_prevented(devices)
    for trigger in (lambda: node.docker.update(privileged), node.reload_systemd):
        trigger()
        assert privileged.allowed(everything) == everything
    node.reconciler.stop()

    listed = node.reconciler.once().of(privileged)
    assert (listed["state"], listed["at_risk"]) == ("ok", False)
    assert unit() == before
    node.reload_systemd()
    assert privileged.allowed(everything) == everything
