"""Containers that NVIDIA's real toolkit started, against what the kernel then let them open.

Each capture goes through the real readers of bundles, mounts, lists and programs.
"""

import json
import os
import re

import pytest

from reconciler.cgroup import program
from reconciler.cgroup.directory import Directory
from reconciler.cgroup.recordstore import RecordCache, RecordStore
from reconciler.cgroup.v1 import DeviceList, V1Layer, V1View
from reconciler.cgroup.v2 import Attachment, V2View
from reconciler.config import Paths
from reconciler.core import devices
from reconciler.core.container import Container, Toolkit
from reconciler.core.devices import CHAR
from reconciler.core.filters import ActualFilter, DesiredFilter
from reconciler.core.inventory import Gpu, Inventory, Registration
from reconciler.entitlement.decision import decide
from reconciler.entitlement.model import Evidence
from reconciler.sources import bundle, checkpoint, mountinfo

from .test_samples import SAMPLES, pytestmark  # noqa: F401

MAJORS = {"gdrdrv": 505, "nvidia-fs": 506, "nvidia-uvm": 507, "nvidia-nvswitch": 508}
MAJORS |= {"nvidia-caps-imex-channels": 509, "nvidia-caps": 510}
INVENTORY = Inventory(
    True,
    tuple(
        Gpu(f"0000:{i + 1}0:00.0", m, f"gpu-0000000{m}-1111-2222-3333-444444444444")
        for i, m in enumerate((2, 3, 0, 1))
    ),
    tuple(Registration(CHAR, major, name) for name, major in MAJORS.items()),
)
FILES = sorted((SAMPLES / "toolkit").glob("*.jsonl"))
STARTED = 100


@pytest.fixture(scope="module")
def captures():
    found = {path.stem: [json.loads(line) for line in path.read_text().splitlines()] for path in FILES}
    assert sum(map(len, found.values())) == 306
    return found


@pytest.fixture(scope="module")
def probed(captures):
    return {number for each in captures.values() for capture in each for number in capture["granted"]}


def container_of(capture, setup, root):
    """The file system of the hook's mounts becomes that of an empty /dev that we make."""
    paths = Paths(root=str(root), proc=str(root))
    os.makedirs(paths.dev, exist_ok=True)
    os.makedirs(root / "1", exist_ok=True)
    table = "\n".join(capture["mountinfo"])
    if hosts := re.search(r" (\d+:\d+) \S+ /dev/nvidiactl ", table):
        ours = os.stat(paths.dev).st_dev
        table = table.replace(f" {hosts[1]} ", f" {os.major(ours)}:{os.minor(ours)} ")
    (root / "1/mountinfo").write_text(table)
    spec = bundle.parse(json.dumps(capture["spec"]))
    toolkit = Toolkit("nocgroups" in setup, "-mounts-" not in setup, "-mounts-" in setup or "plugin" in setup)
    return Container("id", "/c", "docker", "c", spec, mountinfo.read_injection(paths, 1, spec, toolkit))


def filter_of(capture, lost):
    """`lost` are the "MAJOR:MINOR" that a loss takes, or None while it is healthy."""
    nowhere = Directory("/c", -1)
    if "programs" in capture:
        programs = [program.recognise(1, "", STARTED, bytes.fromhex(code)) for code in capture["programs"]]
        if lost:
            code = bytes.fromhex((SAMPLES / "programs/systemd-252.hex").read_text())
            programs.append(program.recognise(2, "sd_devices", STARTED + 1, code))
        return ActualFilter([V2View(DesiredFilter(), (), [Attachment(nowhere, 0, programs)], [], nowhere)])
    lines = [line for line in capture["devices.list"] if not lost or line.split()[1] not in lost]
    lines = [line for line in lines if not (lost and line.startswith("c 510:"))]
    own = DeviceList(nowhere, ".", devices.parse_list("\n".join(lines).encode()))
    return ActualFilter(
        [
            V1View(
                V1Layer([nowhere], RecordStore(nowhere, RecordCache(), lambda run: run), ()),
                DesiredFilter(),
                [own],
                [],
            )
        ]
    )


def judge(capture, setup, root, lost=None, recorded=None):
    entries = [capture["checkpoint_entry"]] if "checkpoint_entry" in capture else []
    listed = checkpoint.parse(json.dumps({"Data": {"PodDeviceEntries": entries}}))
    rules = filter_of(capture, lost).rule_sets(set(INVENTORY.majors.values()), STARTED)
    container = container_of(capture, setup, root)
    return decide(Evidence(container, INVENTORY, next(iter(listed.values()), ()), None, rules, recorded))


@pytest.mark.parametrize("setup", [path.stem for path in FILES])
def test_what_is_expected_is_what_was_granted(setup, captures, probed, tmp_path):
    def numbers(decision):
        return {device.number for device in decision.entitlement.devices} & probed

    assert len(probed) == 30
    for capture in captures[setup]:
        case, granted = capture["case"], set(capture["granted"])
        healthy = judge(capture, setup, tmp_path)
        remembered = judge(capture, setup, tmp_path, probed, healthy.observation)
        for decision in (healthy, remembered):
            assert numbers(decision) == granted, case
            assert not (decision.entitlement.doubt or decision.entitlement.partial_doubts), case

        late = judge(capture, setup, tmp_path, probed)
        if "-v1-" in setup and case in ("config", "monitor"):
            assert numbers(late) < granted, case
            assert [doubt.code for doubt in late.entitlement.partial_doubts] == ["unproven-devices"]
        else:
            assert (numbers(late), late.entitlement.partial_doubts) == (granted, ()), case
