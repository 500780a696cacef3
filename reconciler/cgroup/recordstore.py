"""Keeps a container's record, and a note of each repair, in extended attributes of its cgroup.

The attributes go away with the cgroup, and only CAP_SYS_ADMIN in the host's user namespace can read or write
them (xattr(7), "Trusted extended attributes"). docs/architecture.md describes their formats. The rules:

- What another daemon or a command has stored outranks what we hold in memory.
- A kernel that refuses to store the record stops no repair. The record is then kept in memory.
- A record in a later release's format is never overwritten.
- Release 0.1.0 stored less, under another name. That is merged in once, and never written.
"""

import errno
import json
import os
import zlib
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from urllib.parse import quote

from pydantic import RootModel

from reconciler.base.errors import UnreadableError, reason
from reconciler.cgroup.directory import REMOVED, Directory
from reconciler.core import record as records
from reconciler.core.container import Allocation
from reconciler.core.devices import Grant, Number
from reconciler.core.filters import ProgramLoad
from reconciler.core.record import OtherVersionError, Record, Run

BEGUN = "trusted.gpu-cgroup-reconciler.repairing"
FINISHED = "trusted.gpu-cgroup-reconciler.repairs"
MAX_BYTES = 32768

_FORMAT = b"1 "

RECORD_ATTRIBUTE = "trusted.gpu-cgroup-reconciler.record"
ATTRIBUTE = "trusted.gpu-cgroup-reconciler"
WORKED_ATTRIBUTE = "trusted.gpu-cgroup-reconciler.worked"

_NOT_PERMITTED = "the reconciler lacks CAP_SYS_ADMIN, or a security module forbids it"
_REFUSALS = {
    errno.ENOTSUP: "this hierarchy has no extended attributes, as is usual before Linux 3.15",
    errno.EPERM: _NOT_PERMITTED,
    errno.EACCES: _NOT_PERMITTED,
}


class Repair(NamedTuple):
    """The times are seconds since boot."""

    at: float
    good_at: float  # when the container was last seen with its devices, or 0
    was_protected: bool  # its unit had entries of ours
    devices: Sequence[Number] = ()  # these two are empty if the repair was only begun
    programs: Sequence[ProgramLoad] = ()


_Line = RootModel[Repair]


class RepairNotes:
    """Notes each repair, until the history has its incident. No method raises.

    A repair erases the evidence of the loss, and the history is written a second later. If we are killed in
    between, the next daemon or `once` finishes the incident from the note.

    A note is written in two steps, because the first falls in the outage and may cost only one system call.
    `begin` stores the times, and `finish` the rest. A repair that was only begun counts unless the container
    still lacks its devices. That is then the same loss, which its next repairer notes.
    """

    def __init__(self, path: str) -> None:
        self._path = path

    def begin(self, at: float, good_at: float, was_protected: bool) -> None:
        self._set(BEGUN, b"[%r,%r,%d]" % (at, good_at, was_protected))

    def abandon(self) -> None:
        self._set(BEGUN, b"")

    def finish(self, repair: Repair) -> None:
        data = (self._get(FINISHED) or b"0") + b"\n" + json.dumps(repair).encode()
        if len(data) > MAX_BYTES:
            lines = data.split(b"\n")
            data = b"\n".join([lines[0], *lines[len(lines) // 2 :]])
        self._set(FINISHED, data)

    def last(self) -> Repair | None:
        return next(iter(_repairs([self._get(BEGUN)])), None)

    def unstored(self, *, lacks_devices: bool) -> list[Repair]:
        stored_until, repairs = self._finished()
        if not lacks_devices and (last := self.last()) and all(each.at < last.at for each in repairs):
            repairs.append(last)
        return [repair for repair in repairs if repair.at > stored_until]

    def mark_stored(self, until: float) -> None:
        stored_until, repairs = self._finished()
        if until > stored_until and (repairs or self.last()):
            kept = (repair for repair in repairs if repair.at > until)
            self._set(FINISHED, "\n".join(map(json.dumps, (until, *kept))).encode())

    def _finished(self) -> tuple[float, list[Repair]]:
        first, *lines = self._get(FINISHED).split(b"\n")
        with suppress(ValueError):
            return float(first), _repairs(lines)
        return 0.0, []

    def _get(self, name: str) -> bytes:
        with suppress(OSError):
            if (data := os.getxattr(self._path, name)).startswith(_FORMAT):
                return data.removeprefix(_FORMAT)
        return b""

    def _set(self, name: str, data: bytes) -> None:
        try:
            os.setxattr(self._path, name, _FORMAT + data)
        except OSError:
            return


def _repairs(lines: Sequence[bytes]) -> list[Repair]:
    with suppress(ValueError):
        return [_Line.model_validate_json(line).root for line in lines if line]
    return []


@dataclass(slots=True)
class RecordCache:
    """The record in memory. It outlives the RecordStore, which exists only while the cgroup is open."""

    may_write: bool = True
    record: Record = field(default_factory=Record)
    data: bytes | None = None  # the attribute as last read or written; None before the first read
    is_unsaved: bool = False
    is_foreign: bool = False  # a later release wrote the attribute
    error: str = ""


def _pod_attribute(container: str) -> str:
    return f"{ATTRIBUTE}.allocation.{quote(container, safe='', errors='replace')[:200]}"


class RecordStore:
    def __init__(
        self, directory: Directory, cache: RecordCache, current_run: Callable[[Run | None], Run | None]
    ) -> None:
        """`current_run` takes the run that the attribute names, and returns the one that is under way."""
        self._path = f"/proc/self/fd/{directory.fd}"
        self.cache = cache
        self._current_run = current_run
        self.repairs = RepairNotes(self._path)

    def read(self) -> Record:
        """Read each time. What another daemon or a command has stored outranks what we could not store."""
        cache = self.cache
        if (data := self._get(RECORD_ATTRIBUTE)) != cache.data:
            cache.record, cache.data = self._with_first_format(self._of_this_run(self._decode(data))), data
            cache.is_unsaved = False
        return cache.record

    def latest(self) -> Record:
        """The record as last read, for use later in the same check."""
        return self.read() if self.cache.data is None else self.cache.record

    def _get(self, name: str, place: str = "") -> bytes:
        try:
            return os.getxattr(self._path + place, name)
        except OSError as error:
            if error.errno in (errno.ENODATA, errno.ENOTSUP, errno.EPERM, errno.EACCES, *REMOVED):
                return b""
            raise

    def _decode(self, data: bytes) -> Record:
        cache = self.cache
        cache.is_foreign, cache.error = False, ""
        try:
            return records.decode(data) if data else cache.record
        except UnreadableError as error:
            cache.is_foreign = isinstance(error, OtherVersionError)
            cache.error = f"the record on the container's cgroup is not used, because {error}"
            return Record()

    def _of_this_run(self, record: Record) -> Record:
        """A container can start again in the same cgroup. Only our grants carry over, to be taken back."""
        run = self._current_run(record.run)
        if run == record.run:
            return record
        return Record(run, filter=record.filter, unit=record.unit, imported=record.imported)

    def _with_first_format(self, record: Record) -> Record:
        data = self._get(ATTRIBUTE)
        first = records.decode_first_format(data) if data and zlib.crc32(data) != record.imported else None
        if not first:
            return record
        return replace(
            record,
            filter={**first.filter, **record.filter},
            unit={**first.unit, **record.unit},
            held=first.held or record.held,
            imported=zlib.crc32(data),
        )

    def update(self, **changes: Any) -> None:
        """Changes the record. If the kernel refuses, it is kept in memory and the repair goes on."""
        cache, record = self.cache, self.read()
        cache.record = replace(record, **changes)
        if cache.record == record and not cache.is_unsaved:
            return
        cache.is_unsaved = True
        if not cache.may_write or cache.is_foreign:
            return
        data = records.encode(cache.record)
        try:
            os.setxattr(self._path, RECORD_ATTRIBUTE, data)
        except OSError as error:
            if error.errno not in REMOVED:
                why = _REFUSALS.get(error.errno or 0, reason(error))
                cache.error = f"the kernel refuses to store the record on the cgroup: {why}"
        else:
            cache.data, cache.is_unsaved, cache.error = data, False, ""

    def pod_allocations(self, pod: str, container: str) -> tuple[Allocation, ...]:
        """`pod` is the relative path of the pod's cgroup, which outlives each run of its containers."""
        return records.decode_allocations(self._get(_pod_attribute(container), f"/{pod}"))

    def keep_for_pod(self, pod: str, container: str, allocations: tuple[Allocation, ...]) -> None:
        # The container's own record reports a kernel that refuses attributes.
        with suppress(OSError):
            if self.cache.may_write:
                data = records.encode_allocations(allocations)
                os.setxattr(f"{self._path}/{pod}", _pod_attribute(container), data)

    def has_worked(self, started: int) -> bool:
        """Whether a rootless container was seen with its devices. We keep nothing else about one."""
        return self._get(WORKED_ATTRIBUTE) == b"1 %d" % started

    def note_worked(self, started: int) -> None:
        with suppress(OSError):
            os.setxattr(self._path, WORKED_ATTRIBUTE, b"1 %d" % started)

    def change_grants(self, field: str, added: Mapping[Grant, int], gone: Set[Grant]) -> None:
        """`field` is "filter" or "unit". Each added grant comes with the access that it already had."""
        grants = {**getattr(self.read(), field), **added}
        self.update(**{field: {grant: prior for grant, prior in grants.items() if grant not in gone}})
