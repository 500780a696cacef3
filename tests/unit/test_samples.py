"""Files from real nodes, read in place where a folder of them lies beside the checkout."""

import os
import re
from dataclasses import replace
from pathlib import Path

import pytest

from reconciler.cgroup import program
from reconciler.cgroup.directory import Hierarchy
from reconciler.core import nodes
from reconciler.core.container import Container, Injection
from reconciler.core.devices import BLOCK, CHAR, MKNOD, Driver, Grant, Request
from reconciler.core.inventory import Gpu, Inventory
from reconciler.entitlement.decision import decide
from reconciler.entitlement.model import Evidence
from reconciler.sources import bundle, checkpoint, driver, mountinfo, pods, process, tree

SAMPLES = Path(os.environ.get("RECONCILER_SAMPLES") or Path(__file__).parents[3] / "shared/samples")

pytestmark = pytest.mark.skipif(
    not SAMPLES.is_dir(), reason="no samples from real nodes; see RECONCILER_SAMPLES"
)


def read(name):
    return (SAMPLES / name).read_text()


@pytest.mark.parametrize(
    ("name", "listed", "paths"),
    [
        ("null-entries", [], 0),
        ("list-form-sriov", [], 0),
        ("no-numa", [["gpu-7d8429d5"]], 5),
        ("numa-two-gpus", [["gpu-9b341c59", "gpu-c1e9f249"]], 6),
        ("tegra", [["tegra"]], 0),
        ("vgpu-ids-differ", [["gpu-709fac35"], ["gpu-fcda056f"]], 0),
    ],
)
def test_checkpoints(name, listed, paths):
    found = [each for group in checkpoint.parse(read(f"checkpoints/{name}.json")).values() for each in group]
    assert [[device_id[:12] for device_id in each.listed] for each in found] == listed
    assert sum(len(each.paths) for each in found) == paths


@pytest.mark.parametrize(
    ("name", "majors"),
    [
        ("driver-530", {Driver.CAPS: 234, Driver.UVM: 509, Driver.NVSWITCH: 510, Driver.NVLINK: 511}),
        ("driver-575", {Driver.UVM: 236, Driver.CAPS: 239}),
        ("imex-prefix-trap-excerpt", {Driver.IMEX: 234, Driver.CAPS: 511}),
    ],
)
def test_majors(name, majors):
    inventory = Inventory(registered=driver.parse_devices(read(f"proc/devices-{name}.txt")))
    assert inventory.majors == {Driver.GPU: 195, Driver.DRM: 226} | majors


@pytest.mark.parametrize(
    ("name", "uuid"), [("l4", "gpu-3291dfa4"), ("k80-blacklisted-key", "gpu-c6398fd0"), ("uuid-unknown", "")]
)
def test_information(name, uuid):
    gpu = driver.parse_information("0000:00:04.0", read(f"proc/information-{name}.txt"))
    assert (gpu.minor, gpu.uuid[:12], gpu.excluded) == (0, uuid, False)


def test_capability_minors():
    table = driver.parse_mig_minors(read("proc/mig-minors-excerpts.txt"))
    assert (len(table), table["gpu3/gi3/ci4/access"], table["config"]) == (14, 440, nodes.MIG_CONFIG.minor)
    assert f"DeviceFileMinor: {nodes.MIG_MONITOR.minor}\n" in read("proc/capabilities-mig-monitor.txt")


@pytest.mark.parametrize(("name", "minors"), [("hook-four-gpus", [0, 1, 2, 3, 255, 0, 1]), ("cdi", [])])
def test_mounts(name, minors):
    """They are the output of `mount`, so each is first put in mountinfo's form."""
    mounts = re.findall(r"^(\S+) on (\S+) type (\S+) \((.*)\)$", read(f"mounts/{name}.txt"), re.M)
    text = "".join(
        f"1 1 0:5 /x {point} {options} - {kind} {source} rw\n" for source, point, kind, options in mounts
    )
    assert len(mounts) > 20
    assert [
        node.minor for node in sorted(nodes.node_at(m.point) for m in mountinfo.parse(text.encode()))
    ] == minors


@pytest.mark.parametrize("name", ["crun-1.8", "runc-1.1.5", "runc-1.4.1", "runc-rc93", "systemd-252"])
def test_programs(name):
    original = program.recognise(1, "", 0, bytes.fromhex(read(f"programs/{name}.hex")))
    assert (original.owner == program.Owner.NAMELESS_SYSTEMD) == name.startswith("systemd")
    copy = program.recognise(2, program.COPY_NAME, 0, program.copy_of(original, [Grant(Driver.GPU, 195, 0)]))
    requests = [
        (CHAR, 1, 3),
        (CHAR, 136, 4),
        (CHAR, 195, 1, MKNOD),
        (CHAR, 195, 1),
        (BLOCK, 195, 0),
        (CHAR, 195, 0),
    ]
    assert [original.logic.allows(Request(*each)) for each in requests] == [
        True,
        True,
        True,
        False,
        False,
        False,
    ]
    assert [copy.logic.allows(Request(*each)) for each in requests] == [True, True, True, False, False, True]


@pytest.mark.parametrize(
    ("name", "minor"),
    [("v1-kubelet1.18.8-cgroupfs", 0), ("v1-kubelet1.21.2-systemd", 1), ("v2-kubelet1.34.3-systemd", 0)],
)
def test_whole_nodes(name, minor, tmp_path):
    (tmp_path / "1").symlink_to(SAMPLES / "nodes" / name)
    cgroup = process.cgroup_of(str(tmp_path), 1, Hierarchy(int(name[1]), ""))
    site = tree.cgroup_at(cgroup, 0, (), nested=False, bundles={})
    spec = bundle.read(str(tmp_path / "1")).spec
    pod = pods.claimed("containerd", spec.annotations)
    assert bundle.places(spec.cgroups_path, cgroup, exactly=True)
    assert (pod.uid, pod.name) == (pods.uid_in(cgroup), "gpu-lab")

    allocations = checkpoint.parse(read(f"nodes/{name}/kubelet_internal_checkpoint"))[pod.uid, pod.container]
    gpus = tuple(Gpu(str(n), n, f"gpu-00000000-1111-2222-3333-44444444444{n}") for n in (0, 1))
    # The samples have no hook and no mounts. With every GPU mounted, the allocation alone decides.
    mounted = Injection(nodes=frozenset({nodes.CONTROL, *(gpu.node for gpu in gpus)}))
    container = Container(site.id, cgroup, "containerd", "", replace(spec, hook="/hook"), mounted)
    found = decide(Evidence(container, Inventory(True, gpus), allocations)).entitlement
    assert [device.number for device in found.devices] == [f"195:{minor}", "195:255"]
