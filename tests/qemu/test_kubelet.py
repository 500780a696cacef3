"""A real kubelet with the static CPU policy, whose updates take the GPU from a running pod."""

import pytest

from tests.qemu.engines import use_runc
from tests.qemu.kubelet import Kubelet, container
from tests.qemu.pods import Pods


@pytest.mark.own_boot
@pytest.mark.parametrize(
    ("version", "cgroups", "cgroup_driver", "runc", "trigger"),
    [
        ("1.18.8", "v1", "cgroupfs", "rc93", Kubelet.wait_for_periodic_update),
        pytest.param(
            "1.21.2", "v1", "systemd", "1.1.5", Kubelet.wait_for_periodic_update, marks=pytest.mark.one_thread
        ),
        ("1.34.3", "v2", "systemd", "1.4.1", Kubelet.change_shared_pool),
    ],
)
def test_pod_keeps_its_gpu(node, version, cgroup_driver, runc, trigger, record):
    use_runc(node.machine, runc)
    kubelet = Kubelet(node.machine, version, cgroup_driver)
    reconciler, pods = node.reconciler, Pods(node)

    def update():
        trigger(kubelet, *pods.devices)

    kubelet.create("train", container("main", gpus=1), init=(container("init", gpus=1),))
    init = pods.add("init")
    assert "/dev/nvidiactl" in init.proc("mountinfo"), "the hook did not run"
    update()
    pods.wait_until_lost()
    assert pods.assert_audit_finds("drifted", "containerd").of(init)["pod"] == "train-rig"

    # Repair alone: the older damage, then a container that starts later.
    reconciler.start(prevent=False)
    pods.wait_until_each_has_only_its_own()
    pods.end(init, 0)
    main = pods.add("main")
    pods.assert_is_repaired_after(update)
    record(f"{reconciler.repairs():.0f} repairs with prevention off")
    reconciler.stop()
    triggers = pods.triggers_in_history(main)
    record(f"triggers: {dict(triggers)}")

    # The defaults: a restarted container, beside a new pod with another GPU.
    reconciler.start()
    pods.end(main, 1)
    kubelet.create("serve", container("neighbour", gpus=1))
    restarted, neighbour = pods.add("main"), pods.add("neighbour")
    assert restarted.id != main.id
    assert restarted.requested_gpu() != neighbour.requested_gpu()
    update()
    pods.wait_until_each_has_only_its_own()
    assert reconciler.repairs("failed") == 0

    if cgroup_driver == "systemd":
        pods.wait_until_prevented()
        reconciler.stop()
        update()
        node.reload_systemd()
        pods.wait_until_each_has_only_its_own()

    kubelet.assert_no_update_was_disturbed()
    assert triggers.keys() - {"unknown"} == {"runtime-update"}
