"""Keeps a container's record in an extended attribute of its cgroup.

The attribute goes away with the cgroup, and only CAP_SYS_ADMIN in the host's user namespace can read or
write it. Release 0.1.0 stored less, under another name. That is merged in once, and never written.
"""

import errno
import os
import zlib
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote

from reconciler.base.errors import UnreadableError, reason
from reconciler.cgroup.directory import REMOVED, Directory
from reconciler.cgroup.repairnotes import RepairNotes
from reconciler.core import record as records
from reconciler.core.devices import Grant
from reconciler.core.model import Allocation
from reconciler.core.record import OtherVersionError, Record, Run

RECORD_ATTRIBUTE = "trusted.gpu-cgroup-reconciler.record"
ATTRIBUTE = "trusted.gpu-cgroup-reconciler"
WORKED_ATTRIBUTE = "trusted.gpu-cgroup-reconciler.worked"

_NOT_PERMITTED = "the reconciler lacks CAP_SYS_ADMIN, or a security module forbids it"
_REFUSALS = {
    errno.ENOTSUP: "this hierarchy has no extended attributes, as is usual before Linux 3.15",
    errno.EPERM: _NOT_PERMITTED,
    errno.EACCES: _NOT_PERMITTED,
}


@dataclass(slots=True)
class Memory:
    """The record in memory. It is kept apart from the Ledger, which exists only while the cgroup is open."""

    may_write: bool = True
    # Given the run that the attribute names, the run that is under way.
    current_run: Callable[[Run | None], Run | None] = lambda stored: stored
    record: Record = field(default_factory=Record)
    data: bytes | None = None  # the attribute as last read or written; None before the first read
    is_unsaved: bool = False
    is_foreign: bool = False  # a later release wrote the attribute
    error: str = ""


def _pod_attribute(container: str) -> str:
    return f"{ATTRIBUTE}.allocation.{quote(container, safe='', errors='replace')[:200]}"


class Ledger:
    def __init__(self, directory: Directory, memory: Memory | None = None) -> None:
        self._path = f"/proc/self/fd/{directory.fd}"
        self.memory = memory or Memory()
        self.repairs = RepairNotes(self._path)

    def read(self) -> Record:
        """Read each time. What another daemon or a command has stored outranks what we could not store."""
        memory = self.memory
        if (data := self._get(RECORD_ATTRIBUTE)) != memory.data:
            memory.record, memory.data = self._with_first_format(self._of_this_run(self._decode(data))), data
            memory.is_unsaved = False
        return memory.record

    def latest(self) -> Record:
        """The record as last read, for use later in the same check."""
        return self.read() if self.memory.data is None else self.memory.record

    def _get(self, name: str, place: str = "") -> bytes:
        try:
            return os.getxattr(self._path + place, name)
        except OSError as error:
            if error.errno in (errno.ENODATA, errno.ENOTSUP, errno.EPERM, errno.EACCES, *REMOVED):
                return b""
            raise

    def _decode(self, data: bytes) -> Record:
        memory = self.memory
        memory.is_foreign, memory.error = False, ""
        try:
            return records.decode(data) if data else memory.record
        except UnreadableError as error:
            memory.is_foreign = isinstance(error, OtherVersionError)
            memory.error = f"the record on the container's cgroup is not used, because {error}"
            return Record()

    def _of_this_run(self, record: Record) -> Record:
        """A container can start again in the same cgroup. Only our grants carry over, to be taken back."""
        run = self.memory.current_run(record.run)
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
        memory, record = self.memory, self.read()
        memory.record = replace(record, **changes)
        if memory.record == record and not memory.is_unsaved:
            return
        memory.is_unsaved = True
        if not memory.may_write or memory.is_foreign:
            return
        data = records.encode(memory.record)
        try:
            os.setxattr(self._path, RECORD_ATTRIBUTE, data)
        except OSError as error:
            if error.errno not in REMOVED:
                why = _REFUSALS.get(error.errno or 0, reason(error))
                memory.error = f"the kernel refuses to store the record on the cgroup: {why}"
        else:
            memory.data, memory.is_unsaved, memory.error = data, False, ""

    def pod_allocations(self, pod: str, container: str) -> tuple[Allocation, ...]:
        """`pod` is the relative path of the pod's cgroup, which outlives each run of its containers."""
        return records.decode_allocations(self._get(_pod_attribute(container), f"/{pod}"))

    def keep_for_pod(self, pod: str, container: str, allocations: tuple[Allocation, ...]) -> None:
        # The container's own record reports a kernel that refuses attributes.
        with suppress(OSError):
            if self.memory.may_write:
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
