"""Device programs as values, and the copies that we make of them.

A copy is named `gpu_cgroup_fix` and has three parts:

    mark     `w0 = N` instructions, which do nothing but carry data
    prefix   returns 1 for each granted character device, and leaves r1 alone
    body     the original's instructions, unchanged

Mark format 1, one word each: MAGIC, the format, the Owner, the original's id, its load time (low, high),
the number of grants, then driver, major and minor for each grant. `w0 = MAGIC` also ends the prefix.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

from reconciler.base.errors import UnreadableError
from reconciler.cgroup.interpreter import EXIT, INSN, JA, Logic, logic_of
from reconciler.core.devices import ANY, CHAR, Driver, Grant

COPY_NAME = "gpu_cgroup_fix"
MAGIC = 0x47435247
FORMAT = 1

_MOV32, _MOV64, _AND32, _LDXW, _JEQ, _JNE = 0xB4, 0xB7, 0x54, 0x61, 0x15, 0x55
_TYPE, _MAJOR, _MINOR = 0, 4, 8  # in struct bpf_cgroup_dev_ctx
_FIXED_WORDS = 7
_WORD = struct.Struct("<B3xI")


def _insn(opcode: int, dst: int = 0, src: int = 0, offset: int = 0, immediate: int = 0) -> bytes:
    return INSN.pack(opcode, src << 4 | dst, offset, (immediate + 2**31) % 2**32 - 2**31)


def _word(value: int) -> bytes:
    return _WORD.pack(_MOV32, value & 0xFFFFFFFF)


_START = _word(MAGIC) + _word(FORMAT)
_ACCEPT = _insn(_MOV64, immediate=1) + _insn(EXIT)
DENY_ALL = _insn(_MOV64) + _insn(EXIT)
SYSTEMD_TAIL = _insn(_MOV64) + _insn(JA, offset=1) + _ACCEPT


class Owner(IntEnum):
    """Who attached the original. The values are stored in marks."""

    OTHER = 0
    SYSTEMD = 1  # 251 and later name their program
    NAMELESS_SYSTEMD = 2


@dataclass(frozen=True, slots=True)
class Program:
    id: int
    name: str
    logic: Logic
    body: bytes
    owner: Owner
    origin: int  # the original's id; a program that is no copy is its own original
    born: int  # the original's load time
    grants: tuple[Grant, ...] = ()

    @property
    def is_copy(self) -> bool:
        return self.origin != self.id

    def __str__(self) -> str:
        if self.owner != Owner.OTHER:
            whose = "systemd's"
        else:
            whose = f"named {self.name}" if self.name and not self.is_copy else "the runtime's or the hook's"
        return f"program {self.id} ({'our copy of ' if self.is_copy else ''}{whose})"


def recognise(program_id: int, name: str, load_time: int, code: bytes) -> Program:
    if name == COPY_NAME:
        return _read_copy(program_id, code)
    owner = Owner.NAMELESS_SYSTEMD if not name and has_systemds_shape(code) else Owner.OTHER
    owner = Owner.SYSTEMD if name == "sd_devices" else owner
    logic = logic_of(code)
    return Program(program_id, name, logic, logic.code, owner, program_id, load_time)


def has_systemds_shape(code: bytes) -> bool:
    """Runtimes and the hook exit from each rule; only systemd's rules share one exit.

    For an empty list systemd leaves out even the loads with which a runtime's program begins.
    """
    return code == DENY_ALL or (code.endswith(SYSTEMD_TAIL) and code[:: INSN.size].count(EXIT) == 1)


def copy_of(source: Program, grants: Sequence[Grant]) -> bytes:
    """The instructions of `source` behind allow rules. A copy of a copy does not grow."""
    words = (source.owner, source.origin, source.born, source.born >> 32)
    return b"".join([_START, *map(_word, words), _granting(tuple(grants)), source.body])


@lru_cache(maxsize=64)
def _granting(grants: tuple[Grant, ...]) -> bytes:
    """The rest of the mark, and the prefix. A container needs the same ones at each repair."""
    parts = [_word(word) for word in (len(grants), *(number for grant in grants for number in grant))]
    return b"".join([*parts, _prefix(grants), _word(MAGIC)])


def _prefix(grants: Sequence[Grant]) -> bytes:
    """The allow rules. They are kept short, because the kernel's verifier takes most of a repair's time.

    The minor is tested last. With hundreds of grants, any other order is slow to interpret.
    """
    tests = b""
    for major in sorted({grant.major for grant in grants}):
        minors = sorted({grant.minor for grant in grants if grant.major == major})
        block = _ACCEPT
        if ANY not in minors:
            # Each minor but the last jumps to the accept, and the last one skips it unless it matches.
            jumps = [
                _insn(_JEQ, 2, offset=len(minors) - 1 - i, immediate=m) for i, m in enumerate(minors[:-1])
            ]
            block = b"".join(jumps) + _unless(minors[-1], _ACCEPT)
        # A fresh load tells the verifier nothing, so it removes no later test as dead code.
        tests += _insn(_LDXW, 2, 1, _MAJOR) + _unless(major, _insn(_LDXW, 2, 1, _MINOR) + block)
    load_type = _insn(_LDXW, 2, 1, _TYPE) + _insn(_AND32, 2, immediate=0xFFFF)
    return load_type + _unless(CHAR, tests) if tests else b""


def _unless(value: int, block: bytes) -> bytes:
    """Skips the block unless r2 holds that value."""
    return _insn(_JNE, 2, offset=len(block) // INSN.size, immediate=value) + block


def _read_copy(program_id: int, code: bytes) -> Program:
    def words(start: int, count: int) -> list[int]:
        insns = list(INSN.iter_unpack(code[start * INSN.size : (start + count) * INSN.size]))
        if len(insns) != count or any(insn[:3] != (_MOV32, 0, 0) for insn in insns):
            raise ValueError("cut short")
        return [insn[3] for insn in insns]

    unknown = UnreadableError(
        "the program has the reconciler's name, but a mark that this release cannot read"
    )
    if len(code) % INSN.size:
        raise unknown
    try:
        magic, version, owner, origin, low, high, count = words(0, _FIXED_WORDS)
        if (magic, version) != (MAGIC, FORMAT):
            raise unknown
        rows = words(_FIXED_WORDS, 3 * count)
        grants = tuple(Grant(Driver(rows[i]), rows[i + 1], rows[i + 2]) for i in range(0, len(rows), 3))
        rest = code[(_FIXED_WORDS + len(rows)) * INSN.size :]
        body = rest[rest.index(_word(MAGIC)) + INSN.size :]
        born = high << 32 | low % 2**32
        return Program(program_id, COPY_NAME, logic_of(rest), body, Owner(owner), origin, born, grants)
    except ValueError as error:
        raise unknown from error
