"""Real module loads and unloads. No sweep falls within a test, so only a uevent can tell the daemon."""

import time

import pytest

from tests.qemu.machine import wait_for
from tests.rig.standins.driver import GPUS

GPU = GPUS[1]

pytestmark = pytest.mark.parametrize("cgroups", ["v1", "v2"])


@pytest.mark.parametrize("prevent", [False, True], ids=["repair", "prevent"])
def test_uvm_major_moves(node, prevent, record):
    node.docker.start()
    container = node.docker.run_with(GPU)
    old = node.driver.uvm()
    # Wipe the hook's grants first: only our own may be withdrawn.
    node.docker.update(container)
    container.assert_has_only(set())
    node.reconciler.start(prevent=prevent)
    container.wait_until_has_only(node.driver.devices_of(GPU))
    if prevent:
        container.wait_until_prevented(node.driver.devices_of(GPU))

    node.driver.move_uvm()
    moved = time.monotonic()
    new, devices = node.driver.uvm(), node.driver.devices_of(GPU)
    assert f"{node.driver.major('bystander')}:0" in old - new
    container.wait_until_has_only(devices)
    record(f"the new major was seen to be open {time.monotonic() - moved:.1f} s after insmod")

    wait_for(lambda: not container.allowed(old), "the old major, now another driver's, to be withdrawn", 60)
    if prevent:
        wait_for(lambda: container.unit_devices() & (old | new) == new, "the scope to follow the major", 60)
        node.reconciler.stop()
    node.reload_systemd()
    container.wait_until_has_only(devices)
    assert not container.allowed(old)


def test_stale_nodes_are_reported(node):
    node.docker.start()
    container = node.docker.run_with(GPU)
    old = node.driver.uvm()
    node.reconciler.once()  # the record must show that it had the real uvm
    node.driver.move_uvm()
    assert not container.allowed(node.driver.uvm())

    def stale(report):
        """Whose nodes are reported: a container's id, or None for the host."""
        return {finding["container"] for finding in report["findings"] if "stale" in finding["code"]}

    report = node.reconciler.once()
    assert stale(report) == {None, container.id}
    # The filter allows both new numbers, but CUDA cannot use a uvm node that has the old one.
    entry, (uvm, tools) = report.of(container), sorted(node.driver.uvm())
    assert (entry["state"], entry["missing"], entry["restored"]) == ("failed", [uvm], [tools])
    assert not old & container.unit_devices()
    container.assert_has_only(node.driver.devices_of(GPU))

    # The container's mounts still lead to the old nodes.
    node.driver.make_nodes()
    assert stale(node.reconciler.once("--dry-run")) == {container.id}


def test_daemon_starts_before_the_driver(node):
    node.docker.start()
    node.driver.unload()
    node.reconciler.start(prevent=False)
    assert node.reconciler.metric("gpus") == 0

    node.driver.load()
    wait_for(lambda: node.reconciler.metric("gpus") == len(GPUS), "the driver to be noticed", 60)
    devices = node.driver.devices_of(GPU)
    container = node.docker.run_with(GPU)
    node.docker.update(container)
    container.wait_until_has_only(devices)
    assert node.reconciler.repairs() > 0

    node.reconciler.stop()
    node.docker.update(container)
    container.assert_has_only(set())
