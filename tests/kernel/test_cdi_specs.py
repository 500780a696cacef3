"""Which CDI specs `doctor` calls stale."""

import json

import pytest

from tests.support.report import Report
from tests.workbench import files

pytestmark = pytest.mark.kernel


def spec(kind, name, *paths, **more):
    edits = {"deviceNodes": [{"path": f"/dev/{path}"} for path in paths]}
    return json.dumps(
        {"cdiVersion": "0.5.0", "kind": kind, "devices": [{"name": name, "containerEdits": edits}]} | more
    )


def stale(bench, specs):
    for name, text in specs.items():
        files.write(bench.root / "run/cdi" / name, text)
    report = Report.printed_by(bench.cli("doctor", "-o", "json"))
    return [f["message"].rpartition("/cdi/")[2] for f in report.findings if f["code"] == "stale-cdi-spec"]


def test_specs_that_other_programs_keep_are_left_to_them(v2):
    specs = {
        "dra.yaml": "cdiVersion: 0.5.0\ndevices:\n- name: gpu-0\nkind: k8s.gpu.nvidia.com/device\n",
        "claim.json": spec("k8s.gpu.nvidia.com/claim", "5f1c-gpu-0", "nvidia7"),
        "plugin.json": spec("k8s.device-plugin.nvidia.com/gpu", "GPU-ffff", "nvidiactl"),
        "operator.json": spec("management.nvidia.com/gpu", "all", "nvidia7"),
        "passthrough.json": spec("nvidia.com/pgpu", "gpu-a", "vfio/1"),
        "other.json": spec("example.com/gpu", "gpu-a", annotations={"like": "nvidia.com/gpu"}),
        "damaged.yaml": "kind: k8s.gpu.nvidia.com/device\ndevices: [",
    }
    assert stale(v2, specs) == []


def test_a_generated_spec_is_judged_by_its_devices(v2):
    specs = {
        "by-index.json": spec("nvidia.com/gpu", "gpu-0", "nvidia0", "nvidiactl", "nvidia-uvm"),
        "damaged.yaml": "kind: 'nvidia.com/gpu'\ndevices: [",
        "moved.json": spec("nvidia.com/gpu", "GPU-12345678-0000-4000-8000-000000000000"),
        "no-uvm.json": spec("nvidia.com/gpu", "0", "nvidia0", "nvidiactl"),
    }
    damaged, moved, no_uvm = stale(v2, specs)
    assert damaged.startswith("damaged.yaml cannot be read")
    assert moved.startswith("moved.json names GPU-12345678")
    assert no_uvm.startswith("no-uvm.json lacks /dev/nvidia-uvm")
