"""A real kubelet with the static CPU policy, whose updates take the GPU from a running pod."""

import itertools
import time
from collections import Counter

import pytest

from tests.qemu.container import Container
from tests.qemu.engines import use_runc
from tests.qemu.kubelet import RECONCILE_PERIOD, Kubelet, container

numbers = itertools.count(1)


def idle(kubelet):
    """Up to 1.21 the kubelet updates every container on each reconcile period."""
    time.sleep(3 * RECONCILE_PERIOD)


def run_an_exclusive_pod(kubelet):
    """Later ones update only when the shared pool changes."""
    name = f"exclusive-{next(numbers)}"
    kubelet.create(name, container(name, cpu="1"))
    Container(kubelet.machine, name)
    time.sleep(2 * RECONCILE_PERIOD)
    kubelet.delete(name)
    kubelet.wait_for(f"! grep -q {name} /var/lib/kubelet/cpu_manager_state")
    time.sleep(2 * RECONCILE_PERIOD)


@pytest.mark.own_boot
@pytest.mark.parametrize(
    ("version", "cgroups", "cgroup_driver", "runc", "trigger"),
    [
        ("1.18.8", "v1", "cgroupfs", "rc93", idle),
        ("1.21.2", "v1", "systemd", "1.1.5", idle),
        ("1.34.3", "v2", "systemd", "1.4.1", run_an_exclusive_pod),
    ],
)
def test_pod_keeps_its_gpu(node, version, cgroup_driver, runc, trigger, record):
    use_runc(node.machine, runc)
    kubelet = Kubelet(node.machine, version, cgroup_driver)
    reconciler = node.reconciler

    def started(name):
        running = Container(node.machine, name)
        return running, node.driver.devices_of(running.requested_gpu())

    kubelet.create("train", container("main", gpus=1), init=(container("init", gpus=1),))
    init, devices = started("init")
    assert "/dev/nvidiactl" in init.proc("mountinfo"), "the hook did not run"
    trigger(kubelet)
    init.wait_until_has_only(set())
    listed = reconciler.audit().of(init)
    assert (listed["state"], set(listed["missing"])) == ("drifted", devices)
    assert listed["evidence"].startswith("checkpoint")
    assert (listed["namespace"], listed["pod"], listed["container"]) == ("default", "train-rig", "init")

    # Repair alone: the older damage, then a container that starts later.
    reconciler.start(prevent=False)
    init.wait_until_has_only(devices)
    init.exit(0)
    main, devices = started("main")
    before = reconciler.repairs()
    trigger(kubelet)
    main.wait_until_has_only(devices)
    assert reconciler.repairs() > before
    assert reconciler.repairs("failed") == 0
    record(f"{reconciler.repairs():.0f} repairs with prevention off")
    reconciler.stop()
    kinds = [incident["trigger"]["kind"] for incident in reconciler.history(main.id)]
    record(f"triggers: {dict(Counter(kinds))}")
    assert "runtime-update" in kinds and set(kinds) <= {"runtime-update", "unknown"}

    # The defaults: a restarted container, beside a new pod with another GPU.
    reconciler.start()
    main.exit(1)
    kubelet.create("serve", container("neighbour", gpus=1))
    entitled = dict([started("main"), started("neighbour")])
    assert len({running.requested_gpu() for running in entitled}) == 2
    assert main.id not in {running.id for running in entitled}
    trigger(kubelet)
    for running, own in entitled.items():
        running.wait_until_has_only(own)
    assert reconciler.repairs("failed") == 0

    if cgroup_driver == "systemd":
        for running, own in entitled.items():
            running.wait_until_prevented(own)
        reconciler.stop()
        trigger(kubelet)
        node.reload_systemd()
        for running, own in entitled.items():
            running.wait_until_has_only(own)

    # runc's words when the list that it reads back is not the one that it wrote.
    complaints = node.run("journalctl -q -o cat -u kubelet -u containerd")
    assert "resulting devices cgroup doesn't" not in complaints
