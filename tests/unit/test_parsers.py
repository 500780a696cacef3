"""Whatever the input, only our own error comes out, and soon. Random input is in test_fuzz.py."""

import gc
import json
import os
import sys
import tracemalloc

import pytest

from reconciler.base.errors import UnreadableError
from reconciler.base.files import read_edited, read_text
from reconciler.cgroup import program
from reconciler.core import record
from reconciler.core.container import Allocation
from reconciler.core.devices import CHAR, Device, Driver, Grant, Request
from reconciler.core.inventory import Gpu
from reconciler.core.nodes import DeviceNode
from reconciler.sources import bundle, checkpoint, nodefiles
from tests.fuzz.documents import CHECKPOINT, SPEC
from tests.fuzz.mutate import places
from tests.workbench import files, shapes

ORIGINAL = shapes.runc(shapes.allow("1:3", "136:*", access="rw"))
GRANTS = (Grant(Driver.GPU, 195, 0), Grant(Driver.UVM, 508, -1))
COPY = program.copy_of(program.recognise(7, "", 2**40 + 2**31, ORIGINAL), GRANTS)
CAPS = frozenset(Device(Driver.CAPS, 511, n, f"/dev/nvidia-caps/nvidia-cap{n}") for n in range(3, 1083))
RECORD = record.Record(
    record.Run(7, 9),
    record.Observation(
        given=CAPS,
        unproven=frozenset({Device(Driver.CAPS, 511, -1, "/dev/nvidia-caps")}),
        gpus=frozenset({Gpu("0000:1a:00.0", 2, "gpu-a")}),
        allocations=(Allocation("nvidia.com/gpu", ("gpu-a",), ("0",), ("/dev/nvidia2",)),),
        allotted=frozenset({DeviceNode(Driver.GPU, 2)}),
        pinned=frozenset({("all", "0000:1a:00.0")}),
    ),
    filter=dict.fromkeys(GRANTS, 2),
    unit={Grant(*device[:3]): 0 for device in CAPS},
    children={4: None, 5: record.Child(frozenset({(195, 2)}), frozenset({(195, 255)}))},
    access=record.Access({(195, 2): record.Cause.CLOSED}, frozenset(device.pair for device in CAPS)),
)


def run_program(name, code):
    logic = program.recognise(1, name, 0, code).logic
    return logic.allows(Request(CHAR, 195, 0)), logic.witnesses()


@pytest.mark.parametrize(
    ("parse", "sample"), [(checkpoint.parse, CHECKPOINT), (bundle.parse, SPEC)], ids=["checkpoint", "spec"]
)
def test_any_value_in_any_place(parse, sample):
    tree, refused = json.loads(sample), 0
    for holder, key in list(places(tree)):
        original = holder[key]
        for holder[key] in (None, -1, 2**70, 1.5, "", "\u00b2", [], [None], {}, {"a": 1}, True):
            try:
                parse(json.dumps(tree))
            except UnreadableError:
                refused += 1
        holder[key] = original
    assert refused


def test_a_copy_gives_back_its_origin_and_never_grows():
    copy = program.recognise(9, program.COPY_NAME, 5, COPY)
    assert (copy.origin, copy.born, copy.grants, copy.body) == (7, 2**40 + 2**31, GRANTS, ORIGINAL)
    assert program.copy_of(copy, GRANTS) == COPY


def test_an_endless_program_is_given_up():
    with pytest.raises(UnreadableError, match="steps"):
        run_program("", shapes.op(0x05, offset=-1))


@pytest.mark.parametrize(
    "text",
    [
        "[" * 90_000,
        "[" + "0," * 3_000_000 + "0]",
        "[" + "[]," * 200_000 + "0]",
        '{"Data":{"PodDeviceEntries":[' + "0," * 500_000 + "0]}}",
    ],
    ids=["deep", "many values", "many arrays", "many errors"],
)
def test_excess_is_refused_in_bounded_memory(text):
    tracemalloc.start()
    try:
        with pytest.raises(UnreadableError):
            checkpoint.parse(text)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_only_regular_files_within_the_limit_are_read(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with open(tmp_path / "huge", "w") as file:
        file.truncate(1 << 34)
    for path in (tmp_path, tmp_path / "fifo", tmp_path / "huge", "/dev/zero"):
        with pytest.raises(UnreadableError):
            read_text(str(path), checkpoint.LIMIT)


@pytest.mark.parametrize(
    "text", ['{"Index": ["1"]}', '{"gpus": ["1"]}', '{"index": ["one"]}', '{"index": [1.5]}', "[]"]
)
def test_a_mistyped_isolation_list_does_not_pass_for_an_empty_one(text):
    with pytest.raises(UnreadableError):
        nodefiles.parse_isolation(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_file_that_a_person_saved_reads_as_a_clean_one(tmp_path, encoding, ending):
    text = '# café\n{"index": ["1"]}\n'
    (tmp_path / "file").write_bytes(text.replace("\n", ending).encode(encoding))
    assert read_edited(str(tmp_path / "file"), 1024) == text


def test_parsing_keeps_nothing_of_containers_that_are_gone():
    def churn(numbers):
        for number in numbers:
            uid = f"{number:032x}"
            bundle.parse(files.spec(f"/{uid}", annotations=files.cri_annotations(uid)))
            checkpoint.parse(files.checkpoint(files.entry(f"{uid}0", ["GPU-a"])))
        gc.collect()
        return sys.getallocatedblocks()

    before = churn(range(100))
    assert churn(range(100, 2100)) - before < 200


def test_a_record_with_a_thousand_capabilities_is_small_and_reads_back():
    data = record.encode(RECORD)
    assert record.decode(data) == RECORD
    assert len(data) < 1000


def test_a_copy_names_each_granted_minor_under_its_own_major_only():
    """Otherwise the work of reading one that manages MIG grows with the square of its grants."""
    grants = [Grant(*device[:3]) for device in CAPS]
    copy = program.recognise(
        8, program.COPY_NAME, 0, program.copy_of(program.recognise(7, "", 0, ORIGINAL), grants)
    )
    assert len(grants) < len(copy.logic.witnesses()) < len(grants) + 20
