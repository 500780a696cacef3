"""Device programs as values: the copies that we make of them, and which to replace or drop. Pure.

A copy is named `gpu_cgroup_fix` and has three parts:

    mark     `w0 = N` instructions, which do nothing but carry data
    prefix   returns 1 for each granted character device, and leaves r1 alone
    body     the original's instructions, unchanged

Mark format 1, one word each: MAGIC, the format, the Owner, the original's id, its load time (low, high),
the number of grants, then driver, major and minor for each grant. `w0 = MAGIC` also ends the prefix.

Every attached program must allow a device, so we replace each program that denies the GPU with a copy that
allows it. The original's owner cannot detach our copy, so we detach it when the owner would have detached
the original:

- systemd keeps one program per unit (bpf_devices_apply_policy in src/core/bpf-devices.c). We drop our copy
  when systemd attaches a newer program, or when the unit no longer has a device policy.
- A runtime that stacks programs never detaches them, so our copies stay too. Copies with the same body
  give the same verdicts, so only the latest is kept.

Drops come after replacements, so the cgroup never allows more than the owner's policy plus our grants.
Ties are broken by id, so two reconcilers never each drop what the other one keeps.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain
from typing import NamedTuple

from reconciler.base.errors import UnreadableError
from reconciler.cgroup.bpf import BPF_CGROUP_MAX_PROGS
from reconciler.cgroup.interpreter import EXIT, INSN, JA, Logic, logic_of
from reconciler.core.devices import ANY, CHAR, Driver, Grant, Request
from reconciler.core.filters import DesiredFilter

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
    mark = (source.owner, source.origin, source.born, source.born >> 32, len(grants), *chain(*grants))
    return b"".join([_START, *map(_word, mark), _prefix(grants), _word(MAGIC), source.body])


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


class Replace(NamedTuple):
    old: Program
    source: Program
    grants: tuple[Grant, ...]
    is_presumed: bool = False  # it has no name, and only its instructions suggest that it is systemd's


class Drop(NamedTuple):
    old: Program


class Plan(NamedTuple):
    changes: list[Replace | Drop]
    unsettled: bool


def plan_changes(
    programs: Sequence[Program],
    required: Sequence[Request],
    desired: DesiredFilter,
    is_loaded: Callable[[int], bool],
) -> Plan:
    """`is_loaded` tells whether anybody still holds the program with that id."""
    ended, unsettled = _ended(programs, desired, is_loaded)
    ended_ids = {program.id for program in ended}
    staying = [program for program in programs if program.id not in ended_ids]

    replacements: list[Replace] = []
    duplicates = []
    bodies = set()
    has_nameless_copy = any(p.is_copy and p.owner == Owner.NAMELESS_SYSTEMD for p in programs)
    for program in sorted(staying, key=_age, reverse=True):
        denies = not all(map(program.logic.allows, required))
        if not denies and not program.is_copy:
            continue
        if (program.owner, program.body) in bodies:
            duplicates.append(program)
        elif (outlived := desired.ended(program.grants)) or denies:
            grants = desired.grants
            if program.grants:
                kept = [each for grant in program.grants for each in outlived.get(grant, (grant,))]
                grants = tuple(sorted({grant.number: grant for grant in (*kept, *grants)}.values()))
            replacements.append(
                Replace(program, program, grants, _is_nameless_original(program) and not has_nameless_copy)
            )
        bodies.add((program.owner, program.body))

    if ended and not replacements and len(staying) == 1 and _is_nameless_original(staying[0]):
        # Up to 249 systemd detaches its program during a reload, so a copy of it has to stay attached.
        replacements.append(Replace(ended.pop(), staying[0], desired.grants))

    drops = [Drop(program) for program in ended + duplicates]
    # At the limit of 64 programs even a replacement is refused, so one drop has to go first.
    early = int(len(programs) >= BPF_CGROUP_MAX_PROGS)
    return Plan([*drops[:early], *replacements, *drops[early:]], unsettled)


def current_programs(programs: Sequence[Program]) -> list[Program]:
    """The programs without those of systemd that a newer one has superseded."""
    latest = _latest_of_systemd(programs)
    return [program for program in programs if program.owner == Owner.OTHER or program is latest]


def _latest_of_systemd(programs: Sequence[Program]) -> Program | None:
    return max((program for program in programs if program.owner != Owner.OTHER), key=_age, default=None)


def _age(program: Program) -> tuple[int, bool, int]:
    # An original beside its own copy counts as newer: systemd attaches a pinned program again on each reload.
    return program.born, not program.is_copy, program.id


def _is_nameless_original(program: Program) -> bool:
    return program.owner == Owner.NAMELESS_SYSTEMD and not program.is_copy


def _ended(
    programs: Sequence[Program], desired: DesiredFilter, is_loaded: Callable[[int], bool]
) -> tuple[list[Program], bool]:
    """Our copies of programs that systemd no longer uses, and whether it is about to close another."""
    latest = _latest_of_systemd(programs)
    ended = []
    unsettled = False
    for program in programs:
        if not latest or not program.is_copy or program.owner == Owner.OTHER:
            continue
        if latest.born > program.born:
            # A nameless program may not be systemd's, so wait until the original has been closed.
            if latest.owner == Owner.SYSTEMD or latest.body == program.body or not is_loaded(program.origin):
                ended.append(program)
            else:
                unsettled = True
        elif desired.systemd_lifted and not is_loaded(program.origin):
            ended.append(program)
    return ended, unsettled
