"""Podman with crun and NVIDIA's OCI hook. On v2 the processes run in a child of the scope."""

import pytest

from tests.rig.standins.driver import GPUS
from tests.support.container import NULL

GPU = GPUS[3]


@pytest.mark.parametrize("cgroups", ["v1", "v2"])
def test_crun_is_not_at_risk_by_itself(node):
    devices = node.driver.devices_of(GPU)
    container = node.podman.run_with(GPU)
    node.podman.update(container)
    node.reload_systemd()
    container.assert_has_only(devices)

    listed = node.reconciler.once().of(container)
    assert (listed["state"], listed["at_risk"], set(listed["expected"])) == ("ok", False, devices)
    assert listed["evidence"].startswith("hook")
    # One entry would switch on a filter that knows nothing of the container's other devices.
    assert container.unit_property("DeviceAllow") == []
    node.reload_systemd()
    container.assert_has_only(devices)


@pytest.mark.parametrize("cgroups", ["v2"])
def test_denying_program_on_the_parent_scope(node):
    devices = node.driver.devices_of(GPU)
    container = node.podman.run_with(GPU)
    assert container.cgroup.endswith(f"/{container.unit}/container")
    container.assert_has_only(devices)

    # As crun 1.18 to 1.22 do by themselves.
    node.run(
        f"systemctl set-property {container.unit} DevicePolicy=strict 'DeviceAllow=/dev/char/{NULL} rwm'"
    )
    container.assert_has_only(set())
    listed = node.reconciler.audit().of(container)
    assert (listed["state"], set(listed["missing"])) == ("drifted", devices)

    node.reconciler.start(prevent=False)
    container.wait_until_has_only(devices)
    before = node.reconciler.repairs()
    node.reload_systemd()
    container.wait_until_has_only(devices)
    assert node.reconciler.repairs() > before
    assert node.reconciler.audit().of(container)["at_risk"] is True
    node.reconciler.stop()

    node.reconciler.start()
    container.wait_until_prevented(devices)
    node.reconciler.stop()
    node.reload_systemd()
    container.assert_has_only(devices)
    assert not container.allowed({"1:5"}), "the scope's owner took /dev/zero away"
