"""The first report of the fault: Docker under the kubelet's dockershim, with the static CPU policy."""

import pytest

from tests.qemu.cri import Dockershim
from tests.qemu.engines import use_runc
from tests.qemu.kubelet import FEW_STATISTICS, Kubelet
from tests.qemu.pods import Pods


@pytest.mark.own_boot
@pytest.mark.parametrize("cgroups", ["v1"])
def test_idle_pods_keep_their_gpus(node, record):
    use_runc(node.machine, "rc93")
    kubelet = Kubelet(node.machine, "1.18.8", "cgroupfs", FEW_STATISTICS, runtime=Dockershim())
    reconciler = node.reconciler
    pods = Pods.three_tenants(node, kubelet)
    train = pods.with_gpus[0]

    def update():
        kubelet.wait_for_periodic_update(*pods.devices)

    # Nobody has to do anything for the GPUs to go.
    pods.wait_until_lost()
    pods.assert_audit_finds("drifted", "docker")

    reconciler.start(prevent=False)
    pods.wait_until_each_has_only_its_own()
    pods.assert_is_repaired_after(update)
    reconciler.stop()
    triggers = pods.triggers_in_history(train)
    record(f"triggers: {dict(triggers)}")

    # With the defaults, a container that the kubelet restarts is looked after too.
    reconciler.start()
    pods.end(train, 1)
    assert pods.add("train").id != train.id
    update()
    pods.wait_until_each_has_only_its_own()
    assert reconciler.repairs("failed") == 0

    # Only systemd can be told about the devices, so with cgroupfs the daemon has to stay.
    reconciler.stop()
    pods.wait_until_lost()
    kubelet.assert_no_update_was_disturbed()
    assert triggers.keys() - {"unknown"} == {"runtime-update"}
