"""Interprets a device program, because the kernel's BPF_PROG_TEST_RUN does not support them.

A device program is a pure function from `struct bpf_cgroup_dev_ctx` (three 32-bit words: access << 16 |
type, major, minor) to 0 or 1. The interpreter knows the arithmetic, jumps, context loads and stack
accesses that such a function can use. Anything else (a helper call, a map, a blinded constant) makes the
whole program unreadable, even on a path that no request takes: we neither judge nor copy a program that we
do not understand in full.
"""

import operator
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from reconciler.base.errors import UnreadableError
from reconciler.core.devices import ANY, BLOCK, CHAR, MKNOD, OTHER_MAJOR, OTHER_MINOR, READ, WRITE, Request

INSN = struct.Struct("<BBhi")  # opcode, src << 4 | dst, offset, immediate

# The kernel's BPF_* names. An opcode is a class in its low three bits, and the fields below.
LD, LDX, ST, STX, ALU, JMP, JMP32, ALU64 = range(8)
ADD, SUB, MUL, DIV, OR, AND, LSH, RSH, NEG, MOD, XOR, MOV, ARSH = range(0x00, 0xD0, 0x10)
JEQ, JGT, JGE, JSET, JNE, JSGT, JSGE = range(0x10, 0x80, 0x10)
JLT, JLE, JSLT, JSLE = range(0xA0, 0xE0, 0x10)
WORD, HALF_WORD, BYTE, DOUBLE_WORD = range(0x00, 0x20, 0x08)
FROM_REGISTER = 0x08
MEM = 0x60
LD_IMM64, JA, EXIT = LD | DOUBLE_WORD, JMP, JMP | 0x90

MAX_STEPS = 100_000
LONG_PROGRAM = 512 * INSN.size

_CONTEXT, _FRAME, _STACK_SIZE = 0x7A5 << 48, 0x7B5 << 48, 512
_MINOR_OFFSET = 8
_U64, _U32 = (1 << 64) - 1, (1 << 32) - 1
_SIZES = {WORD: 4, HALF_WORD: 2, BYTE: 1, DOUBLE_WORD: 8}

_ARITHMETIC: dict[int, Callable[[int, int], int]] = {
    ADD: operator.add,
    SUB: operator.sub,
    MUL: operator.mul,
    DIV: lambda a, b: a // b if b else 0,
    OR: operator.or_,
    AND: operator.and_,
    LSH: operator.lshift,
    RSH: operator.rshift,
    NEG: lambda a, _: -a,
    MOD: lambda a, b: a % b if b else a,
    XOR: operator.xor,
    MOV: lambda _, b: b,
    ARSH: operator.rshift,
}
_SHIFTS = (LSH, RSH, ARSH)

_COMPARISONS: dict[int, Callable[[int, int], int]] = {
    JEQ: operator.eq,
    JGT: operator.gt,
    JGE: operator.ge,
    JSET: operator.and_,
    JNE: operator.ne,
    JSGT: operator.gt,
    JSGE: operator.ge,
    JLT: operator.lt,
    JLE: operator.le,
    JSLT: operator.lt,
    JSLE: operator.le,
}
_EQUALITIES = (JEQ, JNE)
_SIGNED = (JSGT, JSGE, JSLT, JSLE)


class _Minor(int):
    """A register that holds the request's minor, unchanged."""


class _State(NamedTuple):
    pc: int
    registers: list[int]
    stack: bytes


@dataclass(slots=True)
class _Forks:
    """For each minor that a program tests for, the state of the interpreter at that test.

    A program that only tests the minor for equality treats all minors alike up to such a test. So a
    verdict can resume from there, and hundreds of them cost little more than one.
    """

    states: dict[int, _State] = field(default_factory=dict)
    is_exact: bool = True  # the program did nothing else with the minor


class Logic:
    """A checked program, with the verdicts asked of it so far."""

    __slots__ = ("_tables", "_verdicts", "_witnesses", "code")

    def __init__(self, code: bytes) -> None:
        _check(code)
        self.code = code
        self._verdicts: dict[Request, bool] = {}
        self._tables: dict[Request, dict[int, bool] | None] = {}
        self._witnesses: frozenset[Request] | None = None

    def allows(self, request: Request) -> bool:
        verdict = self._verdicts.get(request)
        if verdict is None:
            table = self.by_minor(request) if len(self.code) > LONG_PROGRAM else None
            verdict = (
                table.get(request.minor, table[OTHER_MINOR]) if table else _run(self.code, request, None)
            )
            self._verdicts[request] = verdict
        return verdict

    def by_minor(self, request: Request) -> dict[int, bool] | None:
        """The verdict on that request with each minor that the program names, and with OTHER_MINOR.

        None for a program that computes with the minor, or compares it with a range.
        """
        request = Request(request.kind, request.major, OTHER_MINOR, request.access)
        if request not in self._tables:
            forks = _Forks()
            table = {OTHER_MINOR: _run(self.code, request, None, forks=forks)}
            for minor, state in forks.states.items() if forks.is_exact else ():
                table[minor] = _run(self.code, request._replace(minor=minor), None, resume=state)
            self._tables[request] = table if forks.is_exact else None
        return self._tables[request]

    def verdicts_on(self, major: int) -> dict[int, bool]:
        """Whether it allows rw on each character device that it names on that major, and on OTHER_MINOR."""
        request = Request(CHAR, major, OTHER_MINOR)
        return self.by_minor(request) or {
            minor: self.allows(request._replace(minor=minor))
            for minor in self._compared(CHAR, major, OTHER_MINOR)
        }

    def allowed_numbers(self, majors: Iterable[int]) -> frozenset[tuple[int, int]]:
        """The character devices on these majors that its rules allow for rw. ANY is a whole major."""
        numbers = set()
        for major in majors:
            table = self.verdicts_on(major)
            if table[OTHER_MINOR]:
                numbers.add((major, ANY))
            else:
                numbers |= {(major, minor) for minor, is_allowed in table.items() if is_allowed}
        return frozenset(numbers)

    def witnesses(self) -> frozenset[Request]:
        """One request for each group of devices, from the constants that it compares numbers with."""
        if self._witnesses is None:
            self._witnesses = frozenset(
                Request(kind, major, minor)
                for kind in (BLOCK, CHAR)
                for major in self._compared(kind, OTHER_MAJOR, OTHER_MAJOR)
                for minor in self._compared(kind, major, OTHER_MINOR)
            )
        return self._witnesses

    def _compared(self, kind: int, major: int, unknown: int) -> set[int]:
        pairs: set[tuple[int, int]] = set()
        for access in (READ, WRITE, MKNOD):
            _run(self.code, Request(kind, major, OTHER_MINOR, access), pairs)
        return {unknown} | {constant for value, constant in pairs if value == unknown}


@lru_cache(maxsize=256)
def logic_of(code: bytes) -> Logic:
    """Shared, because every reload brings the same instructions back under a new id."""
    return Logic(code)


def _check(code: bytes) -> None:
    if not code or len(code) % INSN.size:
        raise UnreadableError("the program is not a whole number of instructions")
    second_half = False
    for index, (opcode, registers, offset, _) in enumerate(INSN.iter_unpack(code)):
        group = opcode & 7
        if second_half:
            known = opcode == 0
        elif group in (ALU, ALU64):
            known = opcode & 0xF0 in _ARITHMETIC and offset == 0
        elif group in (JMP, JMP32):
            known = opcode in (JA, EXIT) or opcode & 0xF0 in _COMPARISONS
        elif group == LD:
            known = opcode == LD_IMM64 and registers >> 4 == 0
        else:
            known = opcode & 0xE0 == MEM
        if not known or registers & 15 > 10 or registers >> 4 > 10:
            raise UnreadableError(f"instruction {index} (opcode {opcode:#04x}) is not understood")
        second_half = opcode == LD_IMM64


def _signed(value: int, mask: int) -> int:
    return value - mask - 1 if value > mask >> 1 else value


def _run(
    code: bytes,
    request: Request,
    compared: set[tuple[int, int]] | None,
    *,
    forks: _Forks | None = None,
    resume: _State | None = None,
) -> bool:
    context = struct.pack("<III", request.access << 16 | request.kind, request.major, request.minor)
    pc, r, stack = 0, [0, _CONTEXT, 0, 0, 0, 0, 0, 0, 0, 0, _FRAME], bytearray(_STACK_SIZE)
    if resume:
        pc, stack = resume.pc, bytearray(resume.stack)
        r = [request.minor if type(value) is _Minor else value for value in resume.registers]
    count = len(code) // INSN.size
    for _ in range(MAX_STEPS):
        if not 0 <= pc < count:
            raise UnreadableError("the program jumps outside its own instructions")
        opcode, registers, offset, immediate = INSN.unpack_from(code, pc * INSN.size)
        pc += 1
        group, operation, dst, src = opcode & 7, opcode & 0xF0, registers & 15, registers >> 4
        if forks and (type(r[dst]) is _Minor or type(r[src]) is _Minor or type(r[0]) is _Minor):
            _note_use(forks, opcode, dst, src, immediate, _State(pc - 1, r, bytes(stack)))
        if opcode == EXIT:
            return bool(r[0] & 1)
        if opcode == JA:
            pc += offset
        elif group >= ALU:
            mask = _U64 if group in (JMP, ALU64) else _U32
            a, b = r[dst] & mask, (r[src] if opcode & FROM_REGISTER else immediate) & mask
            if group in (ALU, ALU64):
                if operation in _SHIFTS:
                    b &= mask.bit_length() - 1
                r[dst] = _ARITHMETIC[operation](_signed(a, mask) if operation == ARSH else a, b) & mask
                continue
            if compared is not None:
                near = (0,) if operation in _EQUALITIES else (-1, 0, 1)
                compared.update((x, (y + step) & _U32) for x, y in ((a, b), (b, a)) for step in near)
            if operation in _SIGNED:
                a, b = _signed(a, mask), _signed(b, mask)
            if _COMPARISONS[operation](a, b):
                pc += offset
        elif group == LD:
            if opcode != LD_IMM64 or pc == count:
                raise UnreadableError("the program has half of a 64-bit load")
            r[dst] = (INSN.unpack_from(code, pc * INSN.size)[3] & _U32) << 32 | immediate & _U32
            pc += 1
        else:
            size = _SIZES[opcode & 0x18]
            address = r[src if group == LDX else dst] + offset
            in_context, in_stack = address - _CONTEXT, address - _FRAME + _STACK_SIZE
            if group == LDX and 0 <= in_context <= len(context) - size:
                r[dst] = int.from_bytes(context[in_context : in_context + size], "little")
                if forks and in_context + size > _MINOR_OFFSET:
                    forks.is_exact &= (in_context, size) == (_MINOR_OFFSET, 4)
                    r[dst] = _Minor(r[dst])
            elif not 0 <= in_stack <= _STACK_SIZE - size:
                raise UnreadableError(f"instruction {pc - 1} reaches outside the context and the stack")
            elif group == LDX:
                r[dst] = int.from_bytes(stack[in_stack : in_stack + size], "little")
            else:
                value = (immediate if group == ST else r[src]) & _U64
                stack[in_stack : in_stack + size] = value.to_bytes(8, "little")[:size]
    raise UnreadableError(f"the program runs for more than {MAX_STEPS} steps")


def _note_use(forks: _Forks, opcode: int, dst: int, src: int, immediate: int, state: _State) -> None:
    """Notes what an instruction is about to do with the minor, if it reads it at all."""
    group, operation = opcode & 7, opcode & 0xF0
    if opcode in (EXIT, JA):
        reads = [0] if opcode == EXIT else []
    elif group >= ALU:
        is_move = group in (ALU, ALU64) and operation == MOV
        reads = ([] if is_move else [dst]) + ([src] if opcode & FROM_REGISTER else [])
    else:
        reads = {LD: [], LDX: [src], ST: [dst], STX: [dst, src]}[group]
    if not any(type(state.registers[register]) is _Minor for register in reads):
        return
    is_test = group in (JMP, JMP32) and operation in _EQUALITIES and not opcode & FROM_REGISTER
    if not is_test or immediate == OTHER_MINOR:
        forks.is_exact = False
    elif immediate >= 0 and immediate not in forks.states:
        forks.states[immediate] = state._replace(registers=list(state.registers))
