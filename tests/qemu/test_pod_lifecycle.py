"""What Kubernetes 1.34 does to a running pod: resizes, restarts, and a kubelet that loses its checkpoint."""

import json

import pytest

from tests.qemu.cluster import one_node_cluster
from tests.qemu.container import Container
from tests.qemu.kubelet import container
from tests.qemu.machine import wait_for
from tests.qemu.pods import Pods
from tests.rig.standins.driver import GPUS
from tests.support.checkpoint import CHECKPOINT

PODS = "/api/v1/namespaces/default/pods"


@pytest.fixture
def world(guests, cgroups, tmp_path):
    guests.stop()
    with one_node_cluster(guests.image(), cgroups, tmp_path, {}) as world:
        yield world


def create(cluster, name, *containers, init=()):
    spec = {"hostNetwork": True, "automountServiceAccountToken": False}
    spec |= {"initContainers": init, "containers": containers}
    cluster.create(PODS, {"metadata": {"name": name}, "spec": spec})


def status_of(cluster, pod, name):
    status = cluster.get(f"{PODS}/{pod}")["status"]
    statuses = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    return next((each for each in statuses if each["name"] == name), {})


def resize(cluster, pod, running, resource, amount, kind="containers"):
    """Returns once the kubelet reports the new size, for the same run of the container."""
    resources = {"requests": {resource: amount}, "limits": {resource: amount}}
    patch = {"spec": {kind: [{"name": running.name, "resources": resources}]}}
    cluster.kubectl("patch", "pod", pod, "--subresource=resize", f"--patch={json.dumps(patch)}")

    def is_resized():
        status = status_of(cluster, pod, running.name)
        return status.get("resources", {}).get("limits", {}).get(resource) == amount and status

    assert wait_for(is_resized, f"the resize of {running.name}")["containerID"].endswith(running.id)


def allocations(node):
    """The UUIDs in the kubelet's checkpoint, by container name."""
    entries = json.loads(node.machine.read(CHECKPOINT))["Data"]["PodDeviceEntries"] or ()
    return {
        entry["ContainerName"]: [uuid for group in entry["DeviceIDs"].values() for uuid in group]
        for entry in entries
    }


def allocated_gpu(node, name):
    uuids = allocations(node)[name]
    [gpu] = [gpu for gpu in GPUS if [gpu.uuid] == uuids]
    return gpu


@pytest.mark.own_boot
@pytest.mark.parametrize("cgroups", ["v2"])
def test_pods_keep_their_gpus_through_their_lives(world, record):
    cluster, node, kubelet = world
    reconciler, pods = node.reconciler, Pods(node)
    create(cluster, "train", container("main", gpus=1), init=[container("init", gpus=1)])
    # Its own variable overrides the device plugin's, so the hook gives it every GPU.
    every_gpu = {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]}
    sidecars = [container("sidecar", gpus=1) | {"restartPolicy": "Always"}]
    create(cluster, "serve", container("greedy", gpus=1) | every_gpu, container("logger"), init=sidecars)
    sidecar, init = pods.add("sidecar"), pods.add("init")
    pods.add("logger", has_gpu=False)
    greedy = Container(node.machine, "greedy")
    assert greedy.allowed() >= {gpu.number for gpu in GPUS}
    allocated = allocated_gpu(node, "greedy")
    assert len({allocated, sidecar.requested_gpu(), init.requested_gpu()}) == 3
    pods.devices[greedy] = node.driver.devices_of(allocated)

    # An init container and a sidecar, harmed before the daemon starts.
    node.reload_systemd()
    pods.wait_until_lost()
    pods.assert_audit_finds("drifted", "containerd")
    reconciler.start(prevent=False)
    pods.wait_until_each_has_only_its_own()

    # The init container hands its GPU on. Each resize takes the GPU from the resized container.
    pods.end(init, 0)
    main = pods.add("main")
    cluster.kubectl("wait", "--for=condition=Ready", "pod/train", "pod/serve", "--timeout=10m")
    pods.assert_is_repaired_after(lambda: resize(cluster, "train", main, "cpu", "200m"), main)
    pods.assert_is_repaired_after(
        lambda: resize(cluster, "serve", sidecar, "memory", "256Mi", "initContainers"), sidecar
    )
    reconciler.stop()
    triggers = {running.name: pods.triggers_in_history(running) for running in (main, sidecar)}
    record(f"triggers: { {name: dict(kinds) for name, kinds in triggers.items()} }")

    # A restarted kubelet may reject a pod whose finished init container had a GPU, so that pod goes first.
    del pods.devices[main]
    cluster.kubectl("delete", "pod", "train", "--timeout=10m")

    # The kubelet finds its checkpoint empty, as after a full disk, and writes one without the running pods.
    kubelet.stop()
    node.run(f": > {CHECKPOINT}")
    kubelet.start()
    assert allocations(node) == {}
    node.reload_systemd()
    pods.wait_until_lost()
    reconciler.start()
    pods.wait_until_each_has_only_its_own()

    # A restarted container gets a new allocation, and prevention carries it through a resize.
    pods.end(sidecar, 1)
    restarted = pods.add("sidecar")
    assert restarted.id != sidecar.id
    assert allocations(node) == {"sidecar": [restarted.requested_gpu().uuid]}
    pods.wait_until_prevented()
    reconciler.stop()
    resize(cluster, "serve", restarted, "cpu", "300m", "initContainers")
    node.reload_systemd()
    pods.wait_until_each_has_only_its_own()

    # The resize made the kubelet admit the pod again, and book any free GPU for the container without an
    # entry. It never hands that GPU over, so the container keeps its first, and the report says so.
    booked = allocated_gpu(node, "greedy")
    report = reconciler.audit()
    assert (report.state(restarted), report.of(restarted)["at_risk"]) == ("ok", False)
    assert (report.state(greedy), set(report.of(greedy)["expected"])) == ("ok", pods.devices[greedy])
    assert ("allocation-changed" in report.codes(greedy)) == (booked != allocated)

    assert triggers["main"].keys() == {"runtime-update"}
    assert triggers["sidecar"].keys() == {"daemon-reload", "runtime-update"}
