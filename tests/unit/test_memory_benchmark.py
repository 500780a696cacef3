"""The memory benchmark's verdict."""

from tests.bench.cases.memory import LIMIT, judge


def test_reclaimed_file_pages_hide_neither_a_leak_nor_a_missed_limit():
    first = {"resident": LIMIT - 1, "peak": LIMIT - 1, "anonymous": 45, "descriptors": 78, "watches": 262}
    last = first | {"resident": LIMIT - 6, "peak": LIMIT + 1, "anonymous": 47}
    missed = [figure.name for figure in judge("wipes", [first, last], first) if not figure.met]
    assert missed == ["wipes: resident, highest so far", "wipes: anonymous, growth"]
