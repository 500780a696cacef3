"""The observer's instructions, and the layout of what it shares with the daemon. Pure.

The kernel runs a cgroup's own device programs before its ancestors', and runs them all even after a denial
(bpf_prog_run_array_cg in kernel/bpf/cgroup.c). So a program at the top can read the verdict. It returns 1,
which leaves that verdict as it is. It notes each change in the verdict that a process gets for a GPU device:

    if it is not a read or a write of a character device with a major in `majors`: return 1
    last = verdicts[process, device]
    if it is allowed, and there is no `last`: return 1
    watch = watches[the innermost of the process's cgroups that has one], or return 1
    stamp = 0 if it is allowed, and otherwise the watch's epoch and the minute
    if last == stamp: return 1
    if watch.noted++ >= ALLOWANCE: watch.dropped++, and return 1
    verdicts[process, device] = stamp
    send a note, or watch.dropped++ if the ring is full
    return 1

The instructions do not depend on the node, so the kernel's hash of them tells any observer from an impostor.
"""

import hashlib
import struct
from functools import cache
from typing import NamedTuple

from reconciler.cgroup.interpreter import (
    ADD,
    ALU64,
    AND,
    DOUBLE_WORD,
    EXIT,
    FROM_REGISTER,
    INSN,
    JEQ,
    JGE,
    JMP,
    JMP32,
    JNE,
    LD_IMM64,
    LDX,
    MEM,
    MOV,
    OR,
    RSH,
    STX,
    WORD,
)
from reconciler.core.devices import CHAR, RW

NAME = "gpu_cgroup_see"
ALLOWANCE = 256  # notes for one container, until the daemon renews its watch
DEPTH = 32  # a container's own cgroup is at most this far below the kernel's root

# The epoch is in the high half of its word. Then come the PID namespace's device and inode.
WATCH = struct.Struct("=QQ4xIQQ")  # noted dropped epoch dev ino
# The cgroups are the container's and the process's own. Each PID is the high half of a thread's ids.
NOTE = struct.Struct("=4xIII4xIQQQQ16s")  # pid major minor inner_pid time watched cgroup stamp comm
VERDICT_KEY, STAMP = struct.Struct("=III"), struct.Struct("=Q")  # pid major minor

# Offsets in struct bpf_cgroup_dev_ctx, and in a watch. The note is built on the stack.
_ACCESS_TYPE, _CTX_MAJOR, _CTX_MINOR = 0, 4, 8
_NOTED, _DROPPED, _EPOCH, _DEV, _INO = range(0, WATCH.size, 8)
_IDS, _NUMBER, _INNER_IDS, _TIME, _WATCHED, _CGROUP, _STAMP, _COMM = range(-NOTE.size, -8, 8)
_VERDICT_KEY = _IDS + 4  # the PID, the major and the minor
_MINUTE_BITS = 36  # 2**36 ns; after that a PID may be another process's

# The kernel's BPF_FUNC_* numbers. Device programs have had them all since 6.1 (commit bed89185af0d), but for
# bpf_get_ns_current_pid_tgid, which came in 6.10 (commit eb166e522c77).
_MAP_LOOKUP_ELEM, _MAP_UPDATE_ELEM = 1, 2
_GET_CURRENT_PID_TGID, _GET_CURRENT_COMM, _GET_CURRENT_CGROUP_ID = 14, 16, 80
_GET_NS_CURRENT_PID_TGID, _GET_CURRENT_ANCESTOR_CGROUP_ID = 120, 123
_KTIME_GET_BOOT_NS, _RINGBUF_OUTPUT, _GET_RETVAL = 125, 130, 186

_CALL, _ATOMIC, _FETCH, _PSEUDO_MAP_FD = JMP | 0x80, 0xC0, 0x01, 1
# Registers. The first four outlive a call.
_LEVEL, _WATCH, _LAST, _REFUSAL, _FRAME = 6, 7, 8, 9, 10


class Maps(NamedTuple):
    """Their descriptors."""

    majors: int = 0
    verdicts: int = 0
    watches: int = 0
    notes: int = 0


class _Insn(NamedTuple):
    opcode: int
    dst: int = 0
    src: int = 0
    offset: int | str = 0  # a jump's is a label
    immediate: int = 0


def code(maps: Maps, *, has_inner_pids: bool) -> bytes:
    """With `has_inner_pids`, a note also has the process's PID in its container's namespace."""
    inner_ids = [
        _load(1, _WATCH, _DEV),
        _load(2, _WATCH, _INO),
        *_on_stack(3, _INNER_IDS),
        _alu(MOV, 4, 8),
        _call(_GET_NS_CURRENT_PID_TGID),
    ]
    return _assemble(
        _load(2, 1, _CTX_MAJOR, WORD),
        _store(_NUMBER, 2, WORD),
        _load(2, 1, _CTX_MINOR, WORD),
        _store(_NUMBER + 4, 2, WORD),
        _load(_LEVEL, 1, _ACCESS_TYPE, WORD),
        *_lookup(maps.majors, _NUMBER),
        _jump(JEQ, 0, 0, "allow"),
        _load(0, 0, 0, WORD),
        _jump(JEQ, 0, 0, "allow"),
        _alu(AND, _LEVEL, RW << 16 | CHAR),
        _jump(JEQ, _LEVEL, CHAR, "allow"),  # mknod, or a test that the node exists
        _alu(AND, _LEVEL, CHAR),
        _jump(JEQ, _LEVEL, 0, "allow"),
        #
        _call(_GET_RETVAL),
        _copy(_REFUSAL, 0),
        _call(_GET_CURRENT_PID_TGID),
        _store(_IDS, 0),
        *_lookup(maps.verdicts, _VERDICT_KEY),
        _copy(_LAST, 0),
        _Insn(JMP32 | JNE, _REFUSAL, offset="find"),
        _jump(JEQ, _LAST, 0, "allow"),
        "find",
        _alu(MOV, _LEVEL, DEPTH + 1),
        "parent",
        _alu(ADD, _LEVEL, -1),
        _jump(JEQ, _LEVEL, 0, "allow"),
        _copy(1, _LEVEL),
        _call(_GET_CURRENT_ANCESTOR_CGROUP_ID),
        _store(_WATCHED, 0),
        *_lookup(maps.watches, _WATCHED),
        _jump(JEQ, 0, 0, "parent"),
        _copy(_WATCH, 0),
        #
        _call(_KTIME_GET_BOOT_NS),
        _store(_TIME, 0),
        _alu(RSH, 0, _MINUTE_BITS),
        _load(1, _WATCH, _EPOCH),
        _Insn(ALU64 | OR | FROM_REGISTER, 0, 1),
        _Insn(JMP32 | JNE, _REFUSAL, offset="stamped"),
        _alu(MOV, 0, 0),
        "stamped",
        _store(_STAMP, 0),
        _jump(JEQ, _LAST, 0, "new"),
        _load(1, _LAST, 0),
        _Insn(JMP | JEQ | FROM_REGISTER, 0, 1, "allow"),
        "new",
        *_count(_NOTED),
        _jump(JGE, 1, ALLOWANCE, "drop"),
        *_map(1, maps.verdicts),
        *_on_stack(2, _VERDICT_KEY),
        *_on_stack(3, _STAMP),
        _alu(MOV, 4, 0),
        _call(_MAP_UPDATE_ELEM),
        #
        _call(_GET_CURRENT_CGROUP_ID),
        _store(_CGROUP, 0),
        *(inner_ids if has_inner_pids else [_alu(MOV, 0, 0), _store(_INNER_IDS, 0)]),
        *_on_stack(1, _COMM),
        _alu(MOV, 2, -_COMM),
        _call(_GET_CURRENT_COMM),
        *_map(1, maps.notes),
        *_on_stack(2, _IDS),
        _alu(MOV, 3, NOTE.size),
        _alu(MOV, 4, 0),
        _call(_RINGBUF_OUTPUT),
        _jump(JEQ, 0, 0, "allow"),
        "drop",
        *_count(_DROPPED),
        "allow",
        _alu(MOV, 0, 1),
        _Insn(EXIT),
    )


@cache
def tags() -> frozenset[bytes]:
    """The kernel hashes a program without its maps (bpf_prog_calc_tag), with SHA-256 from 6.18."""
    return frozenset(
        hashlib.new(name, code(Maps(), has_inner_pids=variant), usedforsecurity=False).digest()[:8]
        for name in ("sha1", "sha256")
        for variant in (False, True)
    )


def _assemble(*lines: _Insn | str) -> bytes:
    insns: list[_Insn] = []
    labels: dict[str, int] = {}
    for line in lines:
        if isinstance(line, str):
            labels[line] = len(insns)
        else:
            insns.append(line)
    return b"".join(
        INSN.pack(opcode, src << 4 | dst, labels[to] - index - 1 if isinstance(to, str) else to, immediate)
        for index, (opcode, dst, src, to, immediate) in enumerate(insns)
    )


def _alu(operation: int, dst: int, value: int) -> _Insn:
    return _Insn(ALU64 | operation, dst, immediate=value)


def _copy(dst: int, src: int) -> _Insn:
    return _Insn(ALU64 | MOV | FROM_REGISTER, dst, src)


def _jump(test: int, register: int, value: int, label: str) -> _Insn:
    return _Insn(JMP | test, register, offset=label, immediate=value)


def _load(dst: int, pointer: int, offset: int, size: int = DOUBLE_WORD) -> _Insn:
    return _Insn(LDX | MEM | size, dst, pointer, offset)


def _store(offset: int, src: int, size: int = DOUBLE_WORD) -> _Insn:
    return _Insn(STX | MEM | size, _FRAME, src, offset)


def _call(helper: int) -> _Insn:
    return _Insn(_CALL, immediate=helper)


def _on_stack(dst: int, offset: int) -> list[_Insn]:
    return [_copy(dst, _FRAME), _alu(ADD, dst, offset)]


def _map(dst: int, descriptor: int) -> list[_Insn]:
    return [_Insn(LD_IMM64, dst, _PSEUDO_MAP_FD, immediate=descriptor), _Insn(0)]


def _lookup(descriptor: int, key: int) -> list[_Insn]:
    return [*_map(1, descriptor), *_on_stack(2, key), _call(_MAP_LOOKUP_ELEM)]


def _count(offset: int) -> list[_Insn]:
    """Adds 1 to a field of the watch, and leaves its old value in r1."""
    return [_alu(MOV, 1, 1), _Insn(STX | _ATOMIC | DOUBLE_WORD, _WATCH, 1, offset, ADD | _FETCH)]
