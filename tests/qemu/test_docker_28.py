"""`docker update` under Docker 28, runc 1.3 and systemd 262. It needs controllers, which the rig lacks."""

import pytest

from tests.qemu.checks import triggers_of
from tests.qemu.engines import SID_RUNC
from tests.rig.standins.driver import GPUS

pytestmark = [pytest.mark.debian("sid"), pytest.mark.parametrize("cgroups", ["v2"])]

GPU = GPUS[0]


def test_an_update_takes_the_hooks_gpus_but_not_the_specs(node):
    docker, reconciler, devices = node.docker, node.reconciler, node.driver.devices_of(GPU)
    docker.start(runc=SID_RUNC)
    hooked, in_spec = docker.run_with(GPU), docker.run(f"--device={GPUS[1].path}")
    hooked.assert_has_only(devices)

    docker.update(hooked)
    docker.update(in_spec)
    hooked.assert_has_only(set())
    in_spec.assert_has_only({GPUS[1].number})
    report = reconciler.audit()
    assert (report.state(hooked), set(report.of(hooked)["missing"])) == ("drifted", devices)
    assert (report.state(in_spec), report.of(in_spec)["at_risk"]) == ("ok", False)

    reconciler.start(prevent=False)
    hooked.wait_until_has_only(devices)
    docker.update(hooked)
    hooked.wait_until_has_only(devices)
    assert triggers_of(node, hooked, 2) == ["runtime-update"] * 2
    reconciler.stop()

    reconciler.configure()
    assert reconciler.once().of(hooked)["at_risk"] is False
    hooked.wait_until_prevented(devices)
    assert not any(hooked.outages(GPU.path, lambda: docker.update(hooked), times=3))
    node.reload_systemd()
    hooked.assert_has_only(devices)
    in_spec.assert_has_only({GPUS[1].number})
