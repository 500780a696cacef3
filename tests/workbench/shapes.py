"""Device programs in the shape that each owner gives them."""

import struct
from typing import NamedTuple

BITS = {"m": 1, "r": 2, "w": 4}
KINDS = {"b": 1, "c": 2}


class Rule(NamedTuple):
    kind: str = "c"  # or "b", or "a" for both
    major: int | None = None
    minor: int | None = None
    access: str = "rwm"
    allow: bool = True

    def __str__(self):
        major, minor = ("*" if number is None else number for number in (self.major, self.minor))
        return f"{self.kind} {major}:{minor} {self.access}"


def allow(*numbers, access="rwm"):
    """From "MAJOR:MINOR" strings."""
    pairs = (number.split(":") for number in numbers)
    return [Rule("c", int(major), None if minor == "*" else int(minor), access) for major, minor in pairs]


def op(code, dst=0, src=0, offset=0, value=0):
    return struct.pack("<BBhi", code, src << 4 | dst, offset, value)


EXIT = op(0x95)
ALLOW_ALL = op(0xB7, value=1) + EXIT


def _prologue(half_word=False):
    kind = [op(0x69, 2, 1)] if half_word else [op(0x61, 2, 1), op(0x54, 2, value=0xFFFF)]
    return b"".join([*kind, op(0x61, 3, 1), op(0x74, 3, value=16), op(0x61, 4, 1, 4), op(0x61, 5, 1, 8)])


def _block(rule, ending, scratch=1, narrow=False):
    """Each test skips the rest of the block when it fails."""
    wide = 0x01 if narrow else 0x00
    code = ending
    for register, value in ((5, rule.minor), (4, rule.major)):
        if value is not None:
            code = op(0x55 + wide, register, offset=len(code) // 8, value=value) + code
    mask = sum(BITS[letter] for letter in rule.access)
    if mask != 7:
        test = op(0xBC, scratch, 3) + op(0x54, scratch, value=mask)
        code = test + op(0x5D + wide, scratch, 3, offset=len(code) // 8) + code
    if rule.kind != "a":
        code = op(0x55 + wide, 2, offset=len(code) // 8, value=KINDS[rule.kind]) + code
    return code


def _blocks(rules, move, **options):
    """Stops at a rule that matches everything: the verifier refuses unreachable code."""
    code = b""
    for rule in rules:
        ending = op(move, value=int(rule.allow)) + EXIT
        block = _block(rule, ending, **options)
        code += block
        if block == ending:
            return code, True
    return code, False


def _exit_per_rule(rules, default, move, half_word=False, **options):
    code, is_final = _blocks(rules, move, **options)
    return _prologue(half_word) + code + (b"" if is_final else op(move, value=int(default)) + EXIT)


def runc(rules, default=False):
    return _exit_per_rule(rules, default, 0xB4)


def crun(rules, default=False):
    return _exit_per_rule(rules, default, 0xB7)


def lxc(rules, default=False):
    return _exit_per_rule(rules, default, 0xB7, half_word=True, scratch=6, narrow=True)


def systemd(rules, default=False):
    """Allow rules only, which all jump to one exit."""
    code = op(0xB7) + op(0x05, offset=1)
    for rule in rules:
        for kind in KINDS if rule.kind == "a" else rule.kind:
            if rule.allow:
                code = _block(rule._replace(kind=kind), op(0x05, offset=len(code) // 8)) + code
    if len(code) == 16:
        code = _block(Rule("c", 0, 0), op(0x05, offset=2)) + code
    return _prologue() + code + op(0xB7, value=1) + EXIT


def hooked(rules, original):
    """As NVIDIA's hook leaves a program."""
    return _prologue(half_word=True) + _blocks(rules, 0xB4, scratch=6, narrow=True)[0] + original


SHAPES = {
    "runc": runc,
    "crun": crun,
    "lxc": lxc,
    "systemd": systemd,
    "hook": lambda rules, default=False: hooked(allow("195:1", access="rw"), runc(rules, default)),
}
