"""Kubernetes pods, under dockershim and under containerd's CRI plugin."""

import pytest

from tests.rig import GPUS, Pod, devices_of

from .steps import repair_once, see_daemon_repair, start_daemon, wait_for_metric, wipe

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("runtime", ["dockershim", "cri"])
def test_each_pod_gets_its_own_allocation_back(any_rig, runtime):
    rig = any_rig
    pods = [Pod("train", GPUS[:2], namespace="research"), Pod("serve", GPUS[2:3], container="model")]
    deleted = Pod("deleted", GPUS[3:])
    containers = [getattr(rig.kubelet, f"run_{runtime}")(pod) for pod in pods]

    for form in ("list", "map"):
        rig.kubelet.allocate(deleted, *pods, form=form)
        wipe(rig, *containers)
        report = repair_once(rig)

        assert (report.status, len(report.containers)) == (0, 2)
        for pod, container in zip(pods, containers, strict=True):
            assert container.allowed() == devices_of(*pod.gpus)
            entry = report.of(container)
            assert entry["evidence"].startswith("checkpoint")
            assert (entry["namespace"], entry["pod"]) == (pod.namespace, pod.name)
            assert (entry["container"], entry["state"]) == (pod.container, "repaired")


def test_the_daemon_follows_a_checkpoint_that_appears_after_it(any_rig):
    rig = any_rig
    daemon = start_daemon(rig)
    pod = Pod("late", GPUS[1:2])
    rig.kubelet.allocate(pod)
    # It asks the hook for more, so only the checkpoint can give the right answer.
    container = rig.kubelet.run_cri(pod, "--env=NVIDIA_VISIBLE_DEVICES=all")
    wait_for_metric(rig, "container_excess_devices", 3, pod="late")
    see_daemon_repair(rig, daemon, container, devices_of(GPUS[1]))


def test_a_sandbox_and_a_sidecar_get_nothing_from_their_pod(rig):
    pod = Pod("train", GPUS[:1])
    rig.kubelet.allocate(pod)
    sandbox = rig.kubelet.run_cri(pod, kind="sandbox")
    sidecar = rig.kubelet.run_cri(Pod("train", uid=pod.uid, container="logs"))
    main = rig.kubelet.run_cri(pod)
    wipe(rig, main)
    report = repair_once(rig)
    assert [entry["id"] for entry in report.containers] == [main.id]
    assert (main.allowed(), sandbox.allowed(), sidecar.allowed()) == (devices_of(GPUS[0]), set(), set())


def test_a_monitoring_pod_without_an_allocation_is_repaired_on_the_hooks_evidence(rig):
    rig.kubelet.allocate()
    exporter = rig.kubelet.run_cri(Pod("dcgm-exporter"), "--env=NVIDIA_VISIBLE_DEVICES=all")
    wipe(rig, exporter)
    assert repair_once(rig).of(exporter)["evidence"].startswith("hook")
    assert exporter.allowed() == devices_of(*GPUS)
