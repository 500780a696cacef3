"""The memory benchmark's verdict."""

from tests.bench.cases.memory import judge


def test_reclaimed_file_pages_hide_neither_a_leak_nor_a_missed_limit():
    first = {"resident": 63, "peak": 63, "anonymous": 45, "descriptors": 78, "watches": 262}
    last = first | {"resident": 58, "peak": 65, "anonymous": 47}
    missed = [figure.name for figure in judge("wipes", [first, last], first) if not figure.met]
    assert missed == ["wipes: resident, highest so far", "wipes: anonymous, growth"]
