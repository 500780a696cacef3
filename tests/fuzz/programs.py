"""Device programs, and the interpreter's shortcuts."""

import struct

from reconciler.cgroup.interpreter import LONG_PROGRAM, Logic
from reconciler.core.devices import ANY, BLOCK, CHAR, OTHER_MINOR, Request
from tests.workbench import shapes
from tests.workbench.shapes import op

from . import mutate

MAJORS, MINORS = [1, 195, 508], [0, 1, 3, 255]
CONSTANTS = [*MAJORS, *MINORS, -1, 2, 16, 32, 0xFFFF, 2**31 - 1, -(2**31), OTHER_MINOR]
REQUESTS = [
    Request(kind, major, minor, access)
    for kind, access in ((CHAR, 6), (CHAR, 1), (BLOCK, 2))
    for major in MAJORS
    for minor in (*MINORS, 77)
]
ARITHMETIC = range(0x00, 0xD0, 0x10)
COMPARISONS = [0x10, 0x50] * 8 + [0x20, 0x30, 0x40, 0x60, 0x70, 0xA0, 0xB0, 0xC0, 0xD0]
SIZES = [0x00, 0x08, 0x10, 0x18]


def _instruction(random):
    """Most work on r5, where every shape keeps the minor. Jumps go forwards, as the verifier demands."""
    dst, src = (random.choice((0, 2, 3, 4, 5, 5, 5, 6)) for _ in range(2))
    value, from_register = random.choice(CONSTANTS), random.choice((0, 0, 8))
    slot, skip = random.choice((-4, -8, -16, -512)), random.randint(0, 4)
    return random.choice(
        (
            op(random.choice(ARITHMETIC) | from_register | random.choice((4, 7)), dst, src, 0, value),
            op(random.choice(COMPARISONS) | from_register | random.choice((5, 6)), dst, src, skip, value),
            op(random.choice((0xBC, 0xBF)), dst, src),
            op(0x61 | random.choice(SIZES), dst, 1, random.choice((0, 2, 4, 8, 8, 9, 10))),
            op(0x61 | random.choice(SIZES), dst, 10, slot),
            op(random.choice((0x62, 0x63)) | random.choice(SIZES), 10, src, slot, value),
            op(0x18, dst, value=value) + op(0, value=random.choice((0, -1))),
        )
    )


def of_instructions(random, code):
    parts = [code[start : start + 8] for start in range(0, len(code), 8)]
    for _ in range(random.choice((1, 2, 4, 8))):
        place, how = random.randrange(len(parts)), random.random()
        if how < 0.6:
            parts[place] = _instruction(random)
        elif how < 0.75:
            parts.insert(place, _instruction(random))
        elif how < 0.95:
            parts[place] = parts[place][:4] + struct.pack("<i", random.choice(CONSTANTS)) + parts[place][8:]
        else:
            parts[place] = random.choice(parts)
    return b"".join(parts)


def valid(random):
    """A program in some owner's shape, and the rules in it. The first rule that matches decides."""
    shape = random.choice((shapes.runc, shapes.crun, shapes.lxc, shapes.systemd))
    rules = [
        shapes.Rule(
            random.choice("abccc"),
            random.choice([None, *MAJORS, *MAJORS]),
            random.choice([None, *MINORS]),
            random.choice(("rwm", "rwm", "rw", "r", "m")),
            shape is shapes.systemd or random.random() < 0.8,
        )
        for _ in range(random.randint(0, 6))
    ]
    if random.random() < 0.2:
        by_hook = shapes.allow("195:1", "508:0", access="rw")
        return shapes.hooked(by_hook, shape(rules)), by_hook + rules
    return shape(rules), rules


def make(random):
    return mutate.sometimes(random, *valid(random), *[of_instructions] * 4, mutate.of_bytes)


def _by_rules(rules, request):
    for rule in rules:
        if (
            (rule.kind == "a" or shapes.KINDS[rule.kind] == request.kind)
            and rule.major in (None, request.major)
            and rule.minor in (None, request.minor)
            and not request.access & ~sum(shapes.BITS[letter] for letter in rule.access)
        ):
            return rule.allow
    return False


def plain_verdicts(code):
    """A short program is run afresh for each request."""
    assert len(code) <= LONG_PROGRAM
    logic = Logic(code)
    return {request: logic.allows(request) for request in REQUESTS}


def check(code, rules):
    verdicts = plain_verdicts(code)
    assert rules is None or verdicts == {request: _by_rules(rules, request) for request in REQUESTS}

    plain, logic = Logic(code), Logic(code)
    for request, verdict in verdicts.items():
        if table := logic.by_minor(request):
            assert table.get(request.minor, table[OTHER_MINOR]) == verdict, request
            # The kernel's minors have 20 bits.
            for minor in (minor for minor in table if minor < 1 << 20):
                assert table[minor] == plain.allows(request._replace(minor=minor)), (request, minor)

    # The same program is answered from its tables once it is long.
    filler = LONG_PROGRAM // 8
    lengthened = Logic(op(0x05, offset=filler) + op(0xB7) * filler + code)
    assert {request: lengthened.allows(request) for request in REQUESTS} == verdicts

    numbers, witnesses = logic.allowed_numbers(MAJORS), logic.witnesses()
    for major, minor in numbers:
        assert plain.allows(Request(CHAR, major, OTHER_MINOR if minor == ANY else minor)), (major, minor)
    if rules is not None:
        opened = [r for r in REQUESTS if verdicts[r] and (r.kind, r.access) == (CHAR, 6)]
        assert all({(r.major, r.minor), (r.major, ANY)} & numbers for r in opened)
        assert not opened or any(map(plain.allows, witnesses))
