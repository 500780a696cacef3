"""`at_risk` against what a real update and a real reload then do."""

import pytest

from tests.rig.standins.driver import GPUS

GPU = GPUS[2]


@pytest.mark.parametrize("runc", ["rc93", "1.1.5", "1.4.1"])
@pytest.mark.parametrize("cgroup_driver", ["systemd", "cgroupfs"])
@pytest.mark.parametrize("cgroups", ["v1", "v2"])
def test_at_risk_predicts_the_loss(node, cgroup_driver, runc, record):
    node.docker.start(runc, cgroup_driver)
    devices = node.driver.devices_of(GPU)
    container = node.docker.run_with(GPU)

    def loses_its_gpu():
        container.assert_has_only(devices)
        for name, trigger in (
            ("reload", node.reload_systemd),
            ("update", lambda: node.docker.update(container)),
        ):
            trigger()
            if container.allowed(devices) != devices:
                return name
        return None

    for phase in ("as started", "after `once`"):
        if phase == "after `once`":
            assert node.reconciler.once().of(container)["state"] in ("ok", "repaired")
        predicted = node.reconciler.audit().of(container)["at_risk"]
        cause = loses_its_gpu()
        record(f"{phase}: at_risk {predicted}, {f'lost to {cause}' if cause else 'kept'}")
        assert predicted is bool(cause), phase
