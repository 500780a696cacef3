"""CRI-O under a kubelet with the static CPU policy, and NVIDIA's hook in hooks.d, as on OpenShift."""

import pytest

from tests.qemu.cri import CriO
from tests.qemu.engines import use_runc
from tests.qemu.image import NEW_RUNC
from tests.qemu.kubelet import FEW_STATISTICS, Kubelet
from tests.qemu.own_node import own_node
from tests.qemu.pods import Pods
from tests.support.report import Report

KUBELET = "1.34.3"


@pytest.fixture
def node(request, guests, cgroups, tmp_path):
    """In place of the usual guest, one that has CRI-O."""
    files = CriO.files()
    guests.stop()
    [release] = request.node.get_closest_marker("debian").args
    with own_node(guests.image(release), cgroups, tmp_path, files) as node:
        yield node


def on(debian, cgroups, *others):
    name = "-".join((f"debian-{debian}", cgroups, *others[:2]))
    return pytest.param(cgroups, *others, marks=pytest.mark.debian(debian), id=name)


def start(node, oci_runtime, version):
    if oci_runtime == "runc":
        use_runc(node.machine, version)
    assert f" version {version}" in node.run(f"{oci_runtime} --version")
    kubelet = Kubelet(node.machine, KUBELET, "systemd", FEW_STATISTICS, runtime=CriO(oci_runtime))
    pods = Pods.three_tenants(node, kubelet)
    for running in pods.with_gpus:
        assert "/dev/nvidiactl" in running.proc("mountinfo"), "the hook did not run"
        assert running.unit == f"crio-{running.id}.scope"
    return kubelet, pods


@pytest.mark.own_boot
@pytest.mark.parametrize(
    ("cgroups", "oci_runtime", "version", "kind_of_update"),
    [
        on(12, "v2", "runc", NEW_RUNC, "runtime-update"),
        # crun leaves no trace of an update, other than the properties that it sets on the unit.
        on(13, "v2", "crun", "1.21", "unit-change"),
    ],
)
def test_pods_keep_their_gpus(node, oci_runtime, version, kind_of_update, record):
    kubelet, pods = start(node, oci_runtime, version)
    reconciler, train = node.reconciler, pods.with_gpus[0]

    def update():
        kubelet.change_shared_pool(*pods.devices)

    def reload():
        node.reload_systemd()
        # systemd 257 applies a reload only when another unit in the same slice starts.
        for running in pods.with_gpus:
            pod_slice = running.cgroup.partition(f"/{running.unit}")[0].rpartition("/")[2]
            node.run(f"systemd-run --wait --slice={pod_slice} true")

    update()
    pods.wait_until_lost()
    pods.assert_audit_finds("drifted", "cri-o")

    reconciler.start(prevent=False)
    pods.wait_until_each_has_only_its_own()
    pods.assert_is_repaired_after(update)
    pods.assert_is_repaired_after(reload)
    reconciler.stop()
    triggers = pods.triggers_in_history(train)
    record(f"{node.run('crio --version').splitlines()[0]}, triggers: {dict(triggers)}")

    # With the defaults, a container that the kubelet restarts is protected too.
    reconciler.start()
    pods.end(train, 1)
    assert pods.add("train").id != train.id
    pods.wait_until_prevented()
    reconciler.wait_for("cdi_ready", 1)
    cdi = Report.printed_by(reconciler("doctor", "--output=json"))["cdi"]
    assert cdi == {"ready": True, "blockers": [], "unknown_because": None}
    reconciler.stop()
    update()
    reload()
    pods.wait_until_each_has_only_its_own()
    assert triggers.keys() - {"unknown"} == {kind_of_update, "daemon-reload"}
