"""Which CDI specs `doctor` calls stale."""

import json

import pytest

from tests.support.report import Report
from tests.workbench import files
from tests.workbench.files import UUIDS

pytestmark = pytest.mark.kernel

LIBRARY, HOOK = "/usr/lib64/libnvidia-egl-wayland.so.1.1.13", "/usr/bin/nvidia-cdi-hook"


def spec(*nodes, kind="nvidia.com/gpu", name="0", mounts=(), hooks=()):
    """A node is a name in /dev, or its whole entry."""
    listed = [node if isinstance(node, dict) else {"path": f"/dev/{node}"} for node in nodes]
    common = {
        "mounts": [{"hostPath": path, "containerPath": "/anywhere"} for path in mounts],
        "hooks": [{"hookName": "createContainer", "path": path} for path in hooks],
    }
    devices = [{"name": name, "containerEdits": {"deviceNodes": listed}}]
    return json.dumps({"cdiVersion": "0.5.0", "kind": kind, "devices": devices, "containerEdits": common})


def stale(bench, specs):
    """By file name, what is wrong and the hint."""
    for name, text in specs.items():
        files.write(bench.root / "run/cdi" / f"{name}.yaml", text)
    report = Report.printed_by(bench.cli("doctor", "-o", "json"))
    found = [
        (f["message"].partition("/cdi/")[2], f) for f in report.findings if f["code"] == "stale-cdi-spec"
    ]
    return {text.partition(".yaml ")[0]: (text.partition(" ")[2], f["hint"]) for text, f in found}


def test_a_library_that_an_update_removed(v2):
    for path in (LIBRARY, HOOK):
        files.write(v2.root / path[1:], "")
    specs = {"nvidia": spec("nvidia0", "nvidiactl", "nvidia-uvm", mounts=[LIBRARY], hooks=[HOOK])}
    assert stale(v2, specs) == {}
    (v2.root / LIBRARY[1:]).unlink()
    problem, hint = stale(v2, specs)["nvidia"]
    assert problem == f"mounts the missing {LIBRARY}"
    assert "`nvidia-ctk cdi generate --output=/run/cdi/nvidia.yaml`" in hint


def test_all_that_a_spec_names_is_compared_with_the_host(v2):
    files.make_node(v2.dev / "infiniband/uverbs0", "231:192")
    files.set_mig_instances(v2.proc, 1, (7, 1))
    files.write(v2.root / "usr/lib64/real.so", "")
    (v2.root / "usr/lib64/linked.so").symlink_to("/usr/lib64/real.so")
    (v2.root / "usr/lib64/dangling.so").symlink_to("/usr/lib64/removed.so")
    kept, destroyed = (f"nvidia-caps/nvidia-cap{files.INSTANCES[i]}" for i in (0, 2))
    channel = {"path": "/dev/nvidia-caps-imex-channels/channel9", "type": "c", "major": 234, "minor": 9}
    sound = {
        "by-index": spec("nvidia0", "nvidiactl", "nvidia-uvm", kept, name="gpu-0"),
        "by-uuid": spec({"path": "/dev/nvidia0", "major": 195}, name=UUIDS[0]),
        "needs-no-host-node": spec(channel),
        "linked": spec(mounts=["/usr/lib64/linked.so", "tmpfs"]),
        "unseen-from-a-pod": spec(mounts=["/lib/firmware/nvidia/gsp_ga10x.bin"]),
        "other-vendor": spec("nvidia7", kind="notnvidia.com/gpu"),
    }
    faulty = {
        "damaged": ("kind: 'nvidia.com/gpu'\ndevices: [", "cannot be read"),
        "replaced": (spec(name="GPU-12345678-0000-4000-8000-000000000000"), "names GPU-12345678"),
        "swapped": (spec("nvidia0", name=UUIDS[1]), "the wrong device node (now /dev/nvidia1)"),
        "no-uvm": (spec("nvidia0", "nvidiactl"), "lacks /dev/nvidia-uvm"),
        "no-gpu": (spec("nvidia7"), "/dev/nvidia7 (not a GPU of this node)"),
        "mig": (spec(destroyed), "its MIG instance is gone"),
        "card": (spec("dri/card1"), "lists the missing /dev/dri/card1"),
        "hook": (spec(hooks=[HOOK]), f"runs the missing {HOOK}"),
        "dangling": (spec(mounts=["/usr/lib64/dangling.so"]), "mounts the missing"),
        "host-path": (
            spec({"path": "/dev/nvidia0", "hostPath": "/run/nvidia/driver/dev/nvidia0"}),
            "the missing /run/nvidia/driver/dev/nvidia0",
        ),
        "minor": (spec({"path": "/dev/nvidia1", "major": 195, "minor": 2}), "195:2 (now 195:1)"),
        "not-a-gpu": (spec({"path": "/dev/infiniband/uverbs0", "major": 230}), "230:0 (now 231:192)"),
        "many": (spec(mounts=[f"/usr/lib64/{number}.so" for number in range(50)]), "2.so and 47 more"),
    }

    found = stale(v2, sound | {name: text for name, (text, _) in faulty.items()})

    assert found.keys() == faulty.keys()
    for name, (_, problem) in faulty.items():
        assert problem in found[name][0]


def test_the_advice_names_what_wrote_the_spec(v2):
    advice = {
        "k8s.device-plugin.nvidia.com/gpu": "Restart the device plugin's pod",
        "management.nvidia.com/gpu": "Restart the container toolkit's pod",
        "k8s.gpu.nvidia.com/device": "Restart the DRA driver's",
        "k8s.gpu.nvidia.com/claim": "the pods that use the claim",
        "nvidia.com/gds": "the command or program that made it",
    }
    found = stale(v2, {kind.replace("/", "-"): spec(kind=kind, mounts=[LIBRARY]) for kind in advice})
    for kind, words in advice.items():
        _, hint = found[kind.replace("/", "-")]
        assert (words in hint, "cdi generate" in hint) == (True, False)


def test_a_driver_store_that_a_windows_update_replaced(v2):
    files.unload_driver(v2.proc)
    files.make_node(v2.dev / "dxg", "10:127")
    library = "/usr/lib/wsl/drivers/nvmdi.inf_amd64_5f1c/libcuda.so.1.1"
    assert stale(v2, {"wsl": spec("dxg", mounts=[library])})["wsl"][0] == f"mounts the missing {library}"
