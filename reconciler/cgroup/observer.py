"""Attaches the observer to the top of the cgroup tree, tells it what to watch, and reads its notes.

Only our descriptors hold the program and its maps, so the kernel removes them when this process ends.
"""

import errno
import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from typing import NamedTuple

from reconciler.base.errors import UnreadableError, reason
from reconciler.cgroup import bpf, observer_program
from reconciler.cgroup.directory import Directory, Hierarchy
from reconciler.cgroup.observer_program import NAME, NOTE, STAMP, VERDICT_KEY, WATCH, Maps
from reconciler.config import Config

MAX_WATCHES = 16384
MAX_VERDICTS = 16384
RING_SIZE = 1 << 18

_CHRDEV_MAJOR_MAX = 512
_INITIAL_PID_NAMESPACE = 0xEFFFFFFC  # PROC_PID_INIT_INO
_U32, _U64 = struct.Struct("=I"), struct.Struct("=Q")
_HEADER_SIZE, _BUSY = 8, 1 << 31  # of each record in the ring
RING_NOTES = RING_SIZE // (_HEADER_SIZE + NOTE.size)


class Note(NamedTuple):
    """A process was refused a device, or was allowed one that it had been refused."""

    is_refusal: bool
    at: float  # in seconds since boot
    watched: int  # the id of the container's cgroup
    cgroup: int  # and of the process's own
    major: int
    minor: int
    pid: int  # in our PID namespace, or 0 if the kernel cannot say
    container_pid: int  # likewise
    command: str  # the thread's name
    kernel_pid: int  # in the first PID namespace


class Observer:
    def __init__(self, config: Config, hierarchies: Sequence[Hierarchy]) -> None:
        """Loads it, and attaches nothing. Raises UnreadableError, with the reason why it cannot be used."""
        if not config.observer:
            raise UnreadableError("the config sets observer = false")
        if hierarchies[0].version == 1:
            raise UnreadableError("a device program cannot see what cgroup v1 refuses")
        self._held = ExitStack()
        try:
            self._load(hierarchies[0])
        except (OSError, UnreadableError) as error:
            self.close()
            raise UnreadableError(reason(error)) from error

    def _load(self, hierarchy: Hierarchy) -> None:
        hold = self._held.enter_context
        self._is_nested = os.stat("/proc/self/ns/pid").st_ino != _INITIAL_PID_NAMESPACE
        self._top = hold(closing(Directory.open("/", f"{hierarchy.root}/"))).fd
        own, flags = bpf.query(self._top)
        if own and not flags & bpf.BPF_F_ALLOW_MULTI:
            raise UnreadableError("the top cgroup has a device program that permits no other")
        # A first program on a cgroup displaces an inherited one that has BPF_F_ALLOW_OVERRIDE
        # (compute_effective_progs), and we cannot see the flags of a cgroup above the top.
        if not own and not all(map(is_observer, bpf.query(self._top, effective=True)[0])):
            raise UnreadableError("it could displace a device program that the top cgroup inherits")
        try:
            self._maps = Maps(*map(hold, _new_maps()))
            self._program = hold(self._loaded())
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            needs = "6.10 in a nested PID namespace" if self._is_nested else "6.1"
            raise UnreadableError(
                f"this kernel lacks the BPF helpers for it, which need Linux {needs}"
            ) from error
        if bpf.tag(self._program) not in observer_program.tags():
            raise UnreadableError("this kernel hashes BPF programs in a way that we do not know")
        # The page that says how far we have read, and then the kernel's page and the data.
        ring, page = self._maps.notes, mmap.PAGESIZE
        self._read = hold(mmap.mmap(ring, page))
        self._written = hold(mmap.mmap(ring, page + 2 * RING_SIZE, prot=mmap.PROT_READ, offset=page))

    def _loaded(self) -> AbstractContextManager[int]:
        def load(*, has_inner_pids: bool) -> AbstractContextManager[int]:
            code = observer_program.code(self._maps, has_inner_pids=has_inner_pids)
            return bpf.loaded(code, NAME, reads_verdict=True)

        if not self._is_nested:
            with suppress(OSError):
                return load(has_inner_pids=True)
        return load(has_inner_pids=self._is_nested)

    def attach(self) -> None:
        """Raises UnreadableError."""
        try:
            self._held.enter_context(bpf.linked(self._top, self._program))
        except OSError as error:
            raise UnreadableError(f"it cannot be attached to the top cgroup: {reason(error)}") from error

    def fileno(self) -> int:
        """It is readable while there are notes."""
        return self._maps.notes

    def set_major(self, major: int, *, is_gpus: bool) -> None:
        if major < _CHRDEV_MAJOR_MAX:
            bpf.update(self._maps.majors, _U32.pack(major), _U32.pack(is_gpus))

    def watch(self, cgroup: int, epoch: int, pid_namespace: tuple[int, int]) -> int:
        """Begins or renews a watch, with a full allowance. Returns how many notes the last one dropped.

        A process that is refused again is noted again only in a new epoch. Raises OSError.
        """
        dropped = self._dropped(cgroup)
        bpf.update(self._maps.watches, _U64.pack(cgroup), WATCH.pack(0, 0, epoch, *pid_namespace))
        return dropped

    def unwatch(self, cgroup: int) -> int:
        """Returns how many notes the watch dropped."""
        dropped = self._dropped(cgroup)
        with suppress(OSError):
            bpf.delete(self._maps.watches, _U64.pack(cgroup))
        return dropped

    def _dropped(self, cgroup: int) -> int:
        with suppress(OSError):
            return int(WATCH.unpack(bpf.lookup(self._maps.watches, _U64.pack(cgroup), WATCH.size))[1])
        return 0

    def await_open(self, kernel_pid: int, major: int, minor: int) -> None:
        """Stores a refusal anew, so that others do not push it out before the process tries again."""
        with suppress(OSError):
            bpf.update(self._maps.verdicts, VERDICT_KEY.pack(kernel_pid, major, minor), STAMP.pack(1))

    def notes(self) -> list[Note]:
        """Takes the notes that are complete. It makes no system call."""
        (read,), (written,), found = _U64.unpack_from(self._read), _U64.unpack_from(self._written), []
        while read < written:
            start = mmap.PAGESIZE + read % RING_SIZE
            if _U32.unpack_from(self._written, start)[0] & _BUSY:
                break
            pid, major, minor, inner, at, watched, cgroup, stamp, comm = NOTE.unpack_from(
                self._written, start + _HEADER_SIZE
            )
            ours, command = 0 if self._is_nested else pid, comm.partition(b"\0")[0].decode(errors="replace")
            found.append(
                Note(bool(stamp), at / 1e9, watched, cgroup, major, minor, ours, inner, command, pid)
            )
            read += _HEADER_SIZE + NOTE.size
        if found:
            self._read[: _U64.size] = _U64.pack(read)
        return found

    def close(self) -> None:
        self._held.close()


def _new_maps() -> Iterator[AbstractContextManager[int]]:
    yield bpf.new_map(bpf.BPF_MAP_TYPE_ARRAY, _U32.size, _U32.size, _CHRDEV_MAJOR_MAX)
    yield bpf.new_map(bpf.BPF_MAP_TYPE_LRU_HASH, VERDICT_KEY.size, STAMP.size, MAX_VERDICTS)
    yield bpf.new_map(bpf.BPF_MAP_TYPE_HASH, _U64.size, WATCH.size, MAX_WATCHES, bpf.BPF_F_NO_PREALLOC)
    yield bpf.new_map(bpf.BPF_MAP_TYPE_RINGBUF, 0, 0, RING_SIZE)


def is_observer(program_id: int) -> bool:
    """Whether the program is this or another daemon's observer. Raises OSError."""
    with bpf.opened(program_id) as program:
        return bpf.tag(program) in observer_program.tags()
