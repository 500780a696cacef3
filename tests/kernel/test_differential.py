"""Our verdict against the kernel's, on random filters; and what a repair changes in them."""

import contextlib
import itertools
import os

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from reconciler.base.errors import UnreadableError
from reconciler.cgroup import directory, interpreter, probe
from reconciler.cgroup.filter import DeviceFilter
from reconciler.cgroup.recordstore import RecordCache, RecordStore
from reconciler.core.devices import BLOCK, CHAR, Device, Driver, Request, access_bits, grants_for
from reconciler.core.filters import DesiredFilter
from tests.support.guest import syscalls
from tests.workbench import shapes, size
from tests.workbench.shapes import EXIT, Rule, op

pytestmark = pytest.mark.kernel

MAJORS, MINORS = (1, 195, 508), (0, 1, 3, 255)
NUMBERS = list(itertools.product((*MAJORS, 77), (*MINORS, 9)))
QUESTIONS = [
    (kind, *number, access) for kind in "cb" for number in NUMBERS for access in ("r", "w", "rw", "m")
]
DEVICES = tuple(Device(Driver.GPU, *number, "/dev/any") for number in NUMBERS)

rules = st.builds(
    Rule,
    kind=st.sampled_from("cccba"),
    major=st.sampled_from((*MAJORS, None)),
    minor=st.sampled_from((*MINORS, None)),
    access=st.sampled_from(("rwm", "rwm", "rw", "r", "w", "m", "rm", "wm")),
    allow=st.sampled_from((True, True, False)),
)
programs = st.tuples(st.sampled_from(list(shapes.SHAPES)), st.lists(rules, max_size=8), st.booleans())
levels = st.sampled_from(("outer", "top", "leaf"))
needs = st.lists(
    st.sampled_from([d for d in DEVICES if d.major in (195, 508)]), min_size=1, max_size=4, unique=True
)


def examples(quick, long):
    checks = list(HealthCheck)
    return settings(
        max_examples=size(quick, long), derandomize=True, deadline=None, suppress_health_check=checks
    )


@contextlib.contextmanager
def nest(bench):
    """A cgroup that is not the container's, the container's own, and crun's child of that."""
    outer = bench.cgroup("/outer")
    try:
        yield outer
    finally:
        for cgroup in bench.cgroups:
            cgroup.stop()
        outer.remove()
        bench.cgroups.clear()


def our_filter(bench, top):
    found = directory.detect_hierarchies(str(bench.root / "sys/fs/cgroup"))
    opened = DeviceFilter(
        found,
        top.name,
        top.path.stat().st_ino,
        subgroup="container",
        elsewhere=lambda hierarchy: None,
        devs=(),
        open_store=lambda directory: RecordStore(directory, RecordCache(), lambda run: run),
        read_only=False,
        lxc_name="",
    )
    return contextlib.closing(opened)


def as_request(question):
    kind, major, minor, access = question
    return Request(CHAR if kind == "c" else BLOCK, major, minor, access_bits(access))


class Tally:
    """Prints how much was compared, for `pytest -s`."""

    def __init__(self):
        self.verdicts = self.allowed = self.writes = 0

    def compare(self, actual, kernel):
        assert {question: actual.allows(as_request(question)) for question in kernel} == kernel
        self.verdicts += len(kernel)
        self.allowed += sum(kernel.values())

    def check(self):
        print(f"\n{self.verdicts} verdicts agreed ({self.allowed} allowed), {self.writes} repair steps")
        assert 0.01 < self.allowed / self.verdicts < 0.99, "the filters were too one-sided to prove much"


def compare_and_repair(bench, top, leaf, needed, tally):
    """Returns whether all that was within reach has been restored."""
    goal = DesiredFilter(tuple(needed), grants_for(needed, whole_major=False), DEVICES)
    before = leaf.verdicts(QUESTIONS)
    # Behind `a *:* rwm` we judge only what we ask the kernel about: opening a character device for rw.
    is_open = leaf.version == 1 and leaf.filter() == ["a *:* rwm\n"]
    judged = [q for q in QUESTIONS if not is_open or (q[0], q[3]) == ("c", "rw")]
    with our_filter(bench, top) as ours:
        actual = ours.read(goal)
        tally.compare(actual, {question: before[question] for question in judged})
        with contextlib.suppress(PermissionError):  # a parent's hidden denial, or exclusive program
            for step in actual.plan():
                step.run()
                tally.writes += 1
        after, repaired = leaf.verdicts(QUESTIONS), ours.read(goal)
        tally.compare(repaired, {question: after[question] for question in judged})
        left = [d for d in needed if not after["c", d.major, d.minor, "rw"] and not repaired.beyond_reach(d)]
        is_done = not left and not repaired.plan()

    granted = {("c", device.major, device.minor) for device in needed}
    changed = [question for question in QUESTIONS if before[question] != after[question]]
    assert all(question[:3] in granted and after[question] for question in changed)
    return is_done


def test_v1_rule_sequences(v1):
    tally = Tally()

    @examples(40, 600)
    @given(
        st.lists(st.booleans(), min_size=3, max_size=3),
        st.lists(st.tuples(levels, rules), max_size=25),
        needs,
    )
    def run(closed, writes, needed):
        with nest(v1) as outer:
            cgroups = {}
            for level, name, is_closed in zip(
                ("outer", "top", "leaf"), ("", "top", "container"), closed, strict=True
            ):
                cgroup = cgroups[level] = [*cgroups.values()][-1].child(name) if name else outer
                if is_closed and (level != "outer" or len(writes) % 3 == 0):
                    cgroup.wipe([])
                apply(cgroups, [write for write in writes[:15] if write[0] == level])
            apply(cgroups, writes[15:])
            is_done = compare_and_repair(v1, cgroups["top"], cgroups["leaf"].start(), needed, tally)
            assert is_done or any(cgroup.filter() == ["a *:* rwm\n"] for cgroup in cgroups.values())

    def apply(cgroups, writes):
        for level, rule in writes:
            with contextlib.suppress(OSError):  # beyond the parent, or `a` with children
                cgroups[level].write("devices.allow" if rule.allow else "devices.deny", rule)

    run()
    tally.check()


@pytest.fixture(params=["as-short", "as-long"])
def either_way(request, monkeypatch):
    """A long program is run once for all minors, which these short ones must also bear."""
    interpreter.logic_of.cache_clear()
    if request.param == "as-long":
        monkeypatch.setattr(interpreter, "LONG_PROGRAM", 0)


def test_v2_programs_in_every_shape_nested_and_stacked(v2, either_way):
    tally = Tally()
    flags = st.sampled_from(
        (syscalls.MULTI, syscalls.MULTI, syscalls.MULTI, syscalls.OVERRIDE, syscalls.EXCLUSIVE)
    )

    @examples(50, 600)
    @given(st.lists(st.tuples(levels, programs, flags), min_size=1, max_size=4), needs)
    def run(attachments, needed):
        with nest(v2) as outer:
            top = outer.child("top")
            cgroups = {"outer": outer, "top": top, "leaf": top.child("container").start()}
            for level, (shape, listed, default), flag in attachments:
                with contextlib.suppress(PermissionError):  # the flags clash with what is there
                    cgroups[level].attach(shapes.SHAPES[shape](listed, default), flags=flag)
            inherited = outer.programs()
            # Below an exclusive program the kernel refuses every attach, ours included.
            is_locked = any(level != "leaf" and flag == syscalls.EXCLUSIVE for level, _, flag in attachments)
            assert compare_and_repair(v2, top, cgroups["leaf"], needed, tally) or is_locked
            assert outer.programs() == inherited

    run()
    tally.check()


registers = st.integers(2, 5)
values = st.sampled_from((0, 1, 2, 3, 7, 31, 195, 255, 508, -1, -200, 2**31 - 1, -(2**31)))
operations = st.sampled_from((0x00, 0x10, 0x20, 0x40, 0x50, 0x60, 0x70, 0x80, 0xA0, 0xB0, 0xC0, 0x30, 0x90))
comparisons = st.sampled_from((0x10, 0x20, 0x30, 0x40, 0x50, 0x60, 0x70, 0xA0, 0xB0, 0xC0, 0xD0))


@st.composite
def instructions(draw):
    dst, src, value, by_register = draw(registers), draw(registers), draw(values), draw(st.booleans())
    kind = draw(st.sampled_from(("alu", "alu", "alu", "jump", "jump", "stack", "wide")))
    if kind == "stack":
        return op(0x7B, 10, src, -8) + op(draw(st.sampled_from((0x79, 0x61, 0x69, 0x71))), dst, 10, -8)
    if kind == "wide":
        return op(0x18, dst, value=value) + op(0, value=draw(values))
    code = draw(comparisons) | draw(st.sampled_from((5, 6))) if kind == "jump" else draw(operations)
    if kind == "alu":
        if code in (0x60, 0x70, 0xC0):
            value %= 32
        elif code in (0x30, 0x90):
            value = value or 5
        elif code == 0x80:
            value, by_register = 0, False
        code |= draw(st.sampled_from((4, 7)))
    skip = int(kind == "jump")
    first = op(code | 8, dst, src, skip) if by_register else op(code, dst, 0, skip, value)
    return first + op(0xA7, 0, value=1) * skip


def test_v2_arithmetic_that_no_owner_uses_yet(v2, either_way):
    tally = Tally()
    start = op(0xB7) + op(0x61, 2, 1) + op(0x71, 3, 1, 2) + op(0x61, 4, 1, 4) + op(0x61, 5, 1, 8)

    @examples(40, 400)
    @given(
        st.lists(instructions(), min_size=3, max_size=12),
        registers,
        st.sampled_from((0, 1, 2, 31, 32, 63)),
        needs,
    )
    def run(body, result, bit, needed):
        code = (
            start
            + b"".join(body)
            + op(0x77, result, value=bit)
            + op(0xAF, 0, result)
            + op(0x57, value=1)
            + EXIT
        )
        try:
            os.close(syscalls.load(code))
        except OSError:
            assume(False)
        with nest(v2) as outer:
            top = outer.child("top")
            top.attach(code)
            try:
                assert compare_and_repair(v2, top, top.child("container").start(), needed, tally)
            except UnreadableError:
                # Some kernels rewrite a division with a register that cannot be loaded again.
                assert any(part[0] & 0xF6 in (0x34, 0x36, 0x94, 0x96) for part in body)

    run()
    tally.check()


def test_witnesses_show_every_device_that_a_program_allows(v2):
    """Prevention relies on them to find other parties' grants."""

    @examples(30, 300)
    @given(programs)
    def run(program):
        shape, listed, default = program
        with nest(v2) as outer, our_filter(v2, outer) as ours:
            outer.attach(shapes.SHAPES[shape](listed, default))
            actual = ours.read(DesiredFilter())
            points = {point[:3] for point in actual.witnesses()}
            for question, verdict in outer.start().verdicts(QUESTIONS).items():
                request = as_request(question)
                major = request.major if any(p[:2] == request[:2] for p in points) else 4093
                minor = request.minor if (request.kind, major, request.minor) in points else 1048571
                assert actual.allows(request._replace(major=major, minor=minor)) == verdict

    run()


def test_the_probe_agrees_with_a_process_inside(bench):
    cgroup = bench.cgroup("/job").wipe(shapes.allow("195:1")).start()
    with our_filter(bench, cgroup) as ours:
        denied = probe.denied(ours.own[0][1], [Request(CHAR, 195, 0), Request(CHAR, 195, 1)])
    assert denied == {Request(CHAR, 195, 0)}
    assert cgroup.allowed() == {"195:1"}
