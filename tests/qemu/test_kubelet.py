"""A real kubelet with the static CPU policy, whose updates take the GPU from a running pod."""

import pytest

from tests.qemu.engines import use_runc
from tests.qemu.kubelet import FEW_STATISTICS, Kubelet, container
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


@pytest.mark.own_boot
@pytest.mark.parametrize(
    ("cgroups", "cgroup_driver", "crun"),
    [
        ("v2", "systemd", "1.8"),
        # This crun attaches through O_PATH, which raises no event. With systemd it would pin its program.
        pytest.param("v2", "cgroupfs", "1.2", marks=pytest.mark.debian("sid")),
    ],
)
def test_containerd_has_crun_take_the_gpu_in_each_update(node, cgroup_driver, crun, record):
    # NVIDIA's runtime then wraps crun, so that nothing in the bundle names it.
    version = node.run("ln -sf /usr/bin/crun /usr/local/sbin/runc; runc --version").splitlines()[0]
    assert version.startswith(f"crun version {crun}")
    kubelet = Kubelet(node.machine, "1.34.3", cgroup_driver, FEW_STATISTICS)
    reconciler, pods = node.reconciler, Pods(node)

    def update():
        kubelet.change_shared_pool(*pods.devices)

    kubelet.create("train", container("train", gpus=1))
    train = pods.add("train")
    assert "/dev/nvidiactl" in train.proc("mountinfo"), "the hook did not run"
    # The kubelet's first update follows the start.
    pods.wait_until_lost()
    entry = pods.assert_audit_finds("drifted", "containerd").of(train)
    assert (entry["at_risk"], entry["needs_reconciler"], "crun" in entry["risk"]) == (True, True, True)

    reconciler.start(sweep_interval=3600)
    pods.wait_until_each_has_only_its_own()
    for _ in range(2):
        pods.assert_is_repaired_after(update)
    assert reconciler.metric("containers_at_risk") == 1
    reconciler.stop()
    incidents = reconciler.history(train.id)
    record(f"{version}: outages of {[each['outage_seconds'] for each in incidents[1:]]} s")
