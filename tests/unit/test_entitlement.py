"""Each way of getting a GPU and of cheating, as judged on v1 at a first sight after a loss."""

import pytest

from reconciler.core import nodes
from reconciler.core.container import Container, DeviceRequest, Injection, Toolkit
from reconciler.core.devices import CHAR
from reconciler.core.inventory import Gpu, Inventory, MigDevice, NvmlFacts, Registration
from reconciler.entitlement.decision import decide
from reconciler.entitlement.model import Configured, Evidence
from reconciler.sources import bundle, checkpoint
from tests.workbench import files
from tests.workbench.files import BUSES, CONTROL, UUIDS, UVM, cap_minor, response, with_companions

MIG = "MIG-22222222-aaaa-5000-8000-000000000002"
MIG_CAPS = {f"511:{cap_minor(1, 7)}", f"511:{cap_minor(1, 7, 0)}"}
CAP_NAMES = [f"nvidia-caps/nvidia-cap{cap_minor(1, *place)}" for place in ((7,), (7, 0))]
OTHER_CAPS = [f"nvidia-caps/nvidia-cap{cap_minor(1, *place)}" for place in ((2,), (2, 0))]
GPU_NAMES = [f"nvidia{minor}" for minor in range(4)]
LIST = "/var/run/nvidia-container-devices"
PLUGIN = "k8s.device-plugin.nvidia.com/gpu"
COMPANIONS = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools")
INFINIBAND = {"/dev/infiniband/uverbs0": "231:192", "/dev/infiniband/rdma_cm": "10:58"}
UNKNOWN = "unknown"
NVML = NvmlFacts(
    tuple((i, m, UUIDS[m].lower()) for i, m in enumerate((2, 0, 3, 1))), (MigDevice(MIG.lower(), 1, 0, 7, 0),)
)


def inventory(nvml=None, uuids=UUIDS):
    gpus = sorted(Gpu(BUSES[minor], minor, uuids[minor].lower()) for minor in range(4))
    registered = tuple(
        Registration(CHAR, major, name) for name, major in (files.MAJORS | {"mei": 236}).items()
    )
    table = {"gpu1/gi7/access": cap_minor(1, 7), "gpu1/gi7/ci0/access": cap_minor(1, 7, 0)}
    return Inventory(True, tuple(gpus), registered, table, nvml)


def hook(visible, *names, **more):
    """A container that asked for `visible`, and into which the hook mounted `names`."""
    env = [f"NVIDIA_VISIBLE_DEVICES={visible}"] if visible is not None else []
    return {"hook": True, "mounted": (*COMPANIONS, *names)} | more | {"env": env + more.get("env", [])}


def greedy(**more):
    """A pod that got every GPU and instance, so that its allocation alone picks the expected ones."""
    return hook("all", *GPU_NAMES, *CAP_NAMES, *OTHER_CAPS, **more)


def pod(ids, answer=None, resource="nvidia.com/gpu", **more):
    return {"entries": [files.entry("u", ids, answer, resource=resource)]} | more


def judge(entries=(), mounted=(), toolkit=None, requests=(), nvml=None, uuids=UUIDS, all_caps=False, **spec):
    configured = spec.pop("configured", None)
    found = frozenset(nodes.node_at(f"/dev/{name}") for name in mounted)
    injection = Injection(Toolkit(**toolkit or {}), found, all_caps=all_caps)
    container = Container("id", "/c", "docker", "c", bundle.parse(files.spec(**spec)), injection, requests)
    allocations = checkpoint.parse(files.checkpoint(*entries)).get(("u", "main"), ())
    return decide(Evidence(container, inventory(nvml, uuids), allocations, configured)).entitlement


def rule(allow, major, minor=None, access="rwm"):
    return {"allow": allow, "type": "c", "major": major, "minor": minor, "access": access}


GIVEN = {
    # The checkpoint
    "variable": (pod([UUIDS[1]], **greedy()), with_companions(1)),
    "other letter case": (pod([UUIDS[1].upper()], **greedy()), with_companions(1)),
    "volume mounts": (
        pod(["x"], response(LIST, mounts=[f"{LIST}/{UUIDS[2]}"]), **greedy()),
        with_companions(2),
    ),
    "CDI by mount": (
        pod(["x"], response(LIST, mounts=[f"{LIST}/cdi/{PLUGIN}/{UUIDS[2]}"]), **greedy()),
        with_companions(2),
    ),
    "CDI annotation": (
        pod(
            ["x"],
            response("void", annotations={"cdi.k8s.io/nvidia_1": f"{PLUGIN}={UUIDS[3]},nvidia.com/gds=all"}),
            **greedy(),
        ),
        with_companions(3),
    ),
    "CDI device": (
        pod(
            ["0"],
            response("void", cdi=[f"{PLUGIN}=0"]),
            devices={"/dev/nvidia2": "195:2", "/dev/nvidiactl": CONTROL, "/dev/nvidia-uvm": UVM},
        ),
        {"195:2", CONTROL, UVM},
    ),
    "device specs": (
        pod(
            ["0"],
            response("0", devices=["/dev/nvidia2", "/dev/nvidia-modeset"]),
            **greedy(devices={"/dev/nvidia2": "195:2", "/dev/nvidia-modeset": "195:254"}),
        ),
        with_companions(2) | {"195:254"},
    ),
    "replicas": (
        pod([f"{UUIDS[0]}::3", f"{UUIDS[0]}::4"], "", "nvidia.com/gpu.shared", **greedy()),
        with_companions(0),
    ),
    "AllocResp outranks DeviceIDs": (
        pod([f"{UUIDS[0]}-2"], response(UUIDS[3]), **greedy()),
        with_companions(3),
    ),
    "gpushare": (
        pod([f"{UUIDS[0]}-_-9"], response("1"), "aliyun.com/gpu-mem", **hook("1", "nvidia0")),
        with_companions(0),
    ),
    "a shared id that the hook confirms": (
        pod([f"{UUIDS[0]}-2"], "", **hook(UUIDS[0], "nvidia0")),
        with_companions(0),
    ),
    "Volcano's other resources": (
        greedy(
            entries=[
                files.entry("u", [f"{UUIDS[0]}-memory-17"], "", resource="volcano.sh/vgpu-memory"),
                files.entry("u", [f"{UUIDS[3]}-core-4"], "", resource="volcano.sh/vgpu-cores"),
                files.entry("u", [f"{UUIDS[1]}-1"], response(UUIDS[2]), resource="volcano.sh/vgpu-number"),
            ]
        ),
        with_companions(2),
    ),
    "an index that the hook confirms": (pod(["0"], **hook("0", "nvidia2")), with_companions(2)),
    "an index that NVML confirms": (pod(["0"], **greedy(nvml=NVML)), with_companions(2)),
    "ACK, where the number was a minor": (pod(["0"], "", **hook("0", "nvidia0")), with_companions(0)),
    "ACK, where it was an index": (pod(["0"], "", **hook("0", "nvidia2")), with_companions(2)),
    "numbers that mean the same either way": (
        pod(["0", "1", "2", "3"], **greedy()),
        with_companions(0, 1, 2, 3),
    ),
    "GKE": (pod(["nvidia3/vgpu1"], "", **greedy()), with_companions(3)),
    "GKE MIG": (pod(["nvidia1/gi7"], "", **greedy()), with_companions(1) | MIG_CAPS),
    "MIG mixed": (
        pod([MIG], resource="nvidia.com/mig-1g.5gb", **greedy(nvml=NVML)),
        with_companions(1) | MIG_CAPS,
    ),
    "MIG, old form": (pod([f"MIG-{UUIDS[1]}/7/0"], **greedy()), with_companions(1) | MIG_CAPS),
    "MIG device specs need no NVML": (
        pod([MIG], response(MIG, devices=[f"/dev/{name}" for name in ("nvidia1", *CAP_NAMES)]), **greedy()),
        with_companions(1) | MIG_CAPS,
    ),
    "MIG without NVML, and one instance given": (
        pod([MIG], **hook(MIG, "nvidia1", *CAP_NAMES)),
        with_companions(1) | MIG_CAPS,
    ),
    "MIG under CDI, without NVML": (
        pod(
            [MIG],
            response("void", cdi=[f"{PLUGIN}={MIG}"]),
            devices={"/dev/nvidia1": "195:1"}
            | {f"/dev/{n}": f"511:{n.rpartition('cap')[2]}" for n in CAP_NAMES},
        ),
        {"195:1"} | MIG_CAPS,
    ),
    "an index that has shifted": (pod(["0"], **hook("0", "nvidia3")), with_companions(3)),
    "an unknown UUID, and one GPU given": (
        pod(["GPU-ffff"], **hook("GPU-ffff", "nvidia3")),
        with_companions(3),
    ),
    "Tegra": (
        pod(["tegra"], devices={"/dev/nvmap": "10:55", "/dev/nvhost-gpu": "506:0"}),
        {"10:55", "506:0"},
    ),
    # The runtime's record
    "--device": ({"devices": {"/dev/nvidia1": "195:1"}}, {"195:1"}),
    "--device under another name": ({"devices": {"/dev/nvidia0": "195:3"}}, {"195:3"}),
    "--device-cgroup-rule": ({"rules": [rule(True, 195, 2)]}, {"195:2"}),
    "a rule for a whole major": (
        {"rules": [rule(True, 195)]},
        {*with_companions(0, 1, 2, 3), "195:254"} - {UVM, "508:1"},
    ),
    "--gpus 2": (hook("0,1", "nvidia2", "nvidia0", requests=(DeviceRequest((), 2),)), with_companions(0, 2)),
    "--gpus all": (hook("all", *GPU_NAMES, requests=(DeviceRequest((), -1),)), with_companions(0, 1, 2, 3)),
    "a uvm major that has moved": (
        {"devices": {"/dev/nvidia1": "195:1", "/dev/nvidia-uvm": "236:0"}},
        {"195:1"},
    ),
    "DRA, with everything": (
        {
            "env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "devices": {
                "/dev/nvidia0": "195:0",
                "/dev/nvidiactl": CONTROL,
                "/dev/nvidia-modeset": "195:254",
                "/dev/dri/card1": "226:1",
                "/dev/dri/renderD128": "226:128",
                "/dev/nvidia-caps-imex-channels/channel7": "234:7",
                "/dev/nvidia-nvswitch0": "509:0",
                "/dev/nvidia-fs3": "240:3",
                "/dev/gdrdrv": "241:0",
                "/dev/fuse": "10:229",
            },
        },
        {"195:0", CONTROL, "195:254", "226:1", "226:128", "234:7", "509:0", "240:3", "241:0"},
    ),
    # The hook
    "all": (hook("all", "nvidia0", "nvidia1"), with_companions(0, 1)),
    "a PCI address": (hook("00000000:B2:00.0", "nvidia1"), with_companions(1)),
    "the start of a UUID": (hook(UUIDS[3][:9], "nvidia3"), with_companions(3)),
    "a variable that we do not read": (
        hook(None, "nvidia1", env=["DOCKER_RESOURCE_GPU=3"]),
        with_companions(1),
    ),
    "a hook by another name": (hook(None, "nvidia1", hook="/opt/site/gpu-hook"), with_companions(1)),
    "the hook and --device": (
        hook(UUIDS[1], "nvidia1", devices={"/dev/nvidia0": "195:0"}),
        with_companions(0, 1),
    ),
    "all, on a MIG node": (hook("all", "nvidia1", *CAP_NAMES), with_companions(1) | MIG_CAPS),
    "InfiniBand beside the hook": (
        hook("void", mounted=(), devices=INFINIBAND),
        {"231:192", "10:58"},
    ),
    "an old CUDA image": (hook(None, "nvidia0", env=["CUDA_VERSION=8.0"]), with_companions(0)),
    "none": (hook("none"), with_companions()),
    "utility only": (hook(UUIDS[0], mounted=("nvidiactl", "nvidia0")), {"195:0", CONTROL}),
    "display and IMEX": (
        hook(
            UUIDS[0],
            "nvidia0",
            "nvidia-modeset",
            "nvidia-caps-imex-channels/channel3",
            env=["NVIDIA_IMEX_CHANNELS=3"],
        ),
        with_companions(0) | {"195:254", "234:3"},
    ),
    "MIG monitoring": (
        hook("all", "nvidia1", env=["NVIDIA_MIG_MONITOR_DEVICES=all"], all_caps=True, caps=["CAP_SYS_ADMIN"]),
        with_companions(1) | {"511:2"},
    ),
    "a list of mounts": (
        hook(LIST, "nvidia2", mounts=[("/dev/null", f"{LIST}/{UUIDS[2]}")], toolkit={"accepts_mounts": True}),
        with_companions(2),
    ),
    # The config
    "listed": ({"configured": Configured("/m/*", ("nvidia3",))}, with_companions(3)),
}

CHEATS = {
    "a variable alone": ({"env": ["NVIDIA_VISIBLE_DEVICES=all"]}, set()),
    "mounts with no hook in the spec": (hook("all", "nvidia0", hook=False), set()),
    "a hook that mounted nothing": (hook("all", mounted=()), set()),
    "a wish that was not mounted": (hook(f"{UUIDS[0]},{UUIDS[1]}", "nvidia0"), with_companions(0)),
    "a variable that the toolkit refused": (
        hook("all", mounted=(), toolkit={"accepts_unprivileged_env": False}),
        set(),
    ),
    "--gpus that the toolkit refused": (
        hook(
            "all", mounted=(), toolkit={"accepts_unprivileged_env": False}, requests=(DeviceRequest((), -1),)
        ),
        set(),
    ),
    "an allocation that never arrived": (pod([UUIDS[1]]), set()),
    "device specs that never arrived": (pod(["0"], response("0", devices=["/dev/nvidia2"])), set()),
    "no-cgroups": (hook("all", "nvidia0", toolkit={"no_cgroups": True}), set()),
    "no-cgroups with --gpus": (
        hook("all", "nvidia0", toolkit={"no_cgroups": True}, requests=(DeviceRequest((), -1),)),
        set(),
    ),
    "a pod that overrides its variable": (
        pod([UUIDS[1]], **hook("all", "nvidia0", "nvidia1")),
        with_companions(1),
    ),
    "a pod that swings an index to a minor": (pod(["0"], **hook(UUIDS[0], "nvidia0")), UNKNOWN),
    "a pod that mounts another MIG instance": (
        pod([MIG], **hook("1:1", "nvidia1", *OTHER_CAPS, nvml=NVML)),
        with_companions(1),
    ),
    "a pod that mounts another GPU": (pod([UUIDS[0]], **hook(MIG, "nvidia1", *CAP_NAMES)), with_companions()),
    "a pod with a GPU in its spec too": (
        pod([UUIDS[1]], **hook(UUIDS[1], "nvidia1", devices={"/dev/nvidia0": "195:0"})),
        with_companions(1),
    ),
    "uvm under a capability's name": ({"devices": {"/dev/nvidia-caps/nvidia-cap1": "508:1"}}, {"508:1"}),
    "another of NVIDIA's under IMEX's name": (
        {"devices": {"/dev/nvidia-caps-imex-channels/channel0": "241:0"}},
        {"241:0"},
    ),
    "InfiniBand without a GPU": ({"devices": INFINIBAND}, set()),
    "fuse under InfiniBand's name": (
        hook("none", devices={"/dev/infiniband/rdma_cm": "10:229"}),
        with_companions(),
    ),
    "a rule for every major": ({"rules": [rule(True, None)]}, set()),
    "another device under a GPU's name": ({"devices": {"/dev/nvidia0": "1:3"}}, set()),
    "another driver under a capability's name": (
        {"devices": {"/dev/nvidia-caps/nvidia-cap1": "236:1"}},
        set(),
    ),
    "a read-only device": ({"devices": {"/dev/nvidia0": "195:0"}, "access": "r"}, set()),
    "a device that a later rule denies": (
        {"devices": {"/dev/nvidia0": "195:0"}, "rules": [rule(False, 195)]},
        set(),
    ),
    "the right to mknod": ({"rules": [rule(True, 195, access="m")]}, set()),
    "an old uvm major that is now the capabilities'": (
        {"devices": {"/dev/nvidia0": "195:0", "/dev/nvidia-uvm-tools": "511:1"}},
        {"195:0", "511:1"},
    ),
    "MIG config without privilege": (
        hook("all", "nvidia1", env=["NVIDIA_MIG_CONFIG_DEVICES=all"], all_caps=True),
        with_companions(1),
    ),
    "another vendor's DRI node": ({"devices": {"/dev/dri/card0": "226:0"}}, set()),
    "another plugin's numbers": (pod(["0"], "", "devices.kubevirt.io/kvm"), set()),
    "a GPU passed to a virtual machine": (pod(["1"], response(devices=["/dev/vfio/1"])), set()),
    # Never guess
    "a lost UUID": (pod(["GPU-ffffffff"]), UNKNOWN),
    "one good id and one lost": (pod([UUIDS[0], "GPU-ffffffff"]), UNKNOWN),
    "two GPUs with one UUID": (pod([UUIDS[0]], uuids=[UUIDS[0]] * 4), UNKNOWN),
    "an index that nothing confirms": (pod(["0"]), UNKNOWN),
    "an ACK number, even with NVML": (pod(["0"], "", nvml=NVML), UNKNOWN),
    "more GPUs than unknown ids": (pod(["GPU-ffff"], **hook("all", "nvidia0", "nvidia1")), UNKNOWN),
    "more instances than unknown ids": (
        pod([MIG], **hook("all", "nvidia1", *CAP_NAMES, *OTHER_CAPS)),
        UNKNOWN,
    ),
    "an instance for a whole GPU's id": (pod(["GPU-ffff"], **hook(MIG, "nvidia1", *CAP_NAMES)), UNKNOWN),
    "an index past the end": (pod(["9"], nvml=NVML), UNKNOWN),
    "a shared id alone": (pod([f"{UUIDS[0]}-2"], ""), UNKNOWN),
    "MIG without NVML": (pod([MIG]), UNKNOWN),
    "Tegra without its nodes": (pod(["tegra"]), UNKNOWN),
    "an AllocResp cut short": (pod([UUIDS[0]], response(UUIDS[0])[:-8]), UNKNOWN),
    "a device spec for a GPU that is gone": (pod(["nvidia7"], response(devices=["/dev/nvidia7"])), UNKNOWN),
}


@pytest.mark.parametrize("case", GIVEN | CHEATS)
def test_expected_devices(case):
    arguments, expected = (GIVEN | CHEATS)[case]
    found = judge(**arguments)
    assert {device.number for device in found.devices} == (set() if expected == UNKNOWN else expected)
    is_unknown = found.doubt or (found.partial_doubts and not found.devices)
    assert bool(is_unknown) == (expected == UNKNOWN)


def test_the_evidence_names_who_says_which_gpus_it_has():
    arguments = hook(UUIDS[2], "nvidia2") | pod([UUIDS[2]])
    arguments |= {
        "requests": (DeviceRequest((UUIDS[2].lower(),)),),
        "configured": Configured("/c", ("nvidia2",)),
    }
    for key, source in {
        "entries": "checkpoint",
        "requests": "runtime",
        "mounted": "hook",
        "hook": "config",
    }.items():
        found = judge(**arguments)
        assert (found.source, {device.number for device in found.devices}) == (source, with_companions(2))
        del arguments[key]
