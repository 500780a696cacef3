"""Notes each repair on the container's cgroup, until the history has its incident.

A repair erases the evidence of the loss, and the history is written a second later. If we are killed in
between, the next daemon or `once` finishes the incident from the note.

A note is written in two steps, because the first falls in the outage and may cost only one system call.
`begin` stores the times, and `finish` the rest. A repair that was only begun counts unless the container
still lacks its devices. That is then the same loss, which its next repairer notes.

docs/architecture.md describes the format. Nothing here raises: the record reports a kernel that refuses.
"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from pydantic import RootModel

from reconciler.core.actual import ProgramLoad
from reconciler.core.devices import Number

BEGUN = "trusted.gpu-cgroup-reconciler.repairing"
FINISHED = "trusted.gpu-cgroup-reconciler.repairs"
MAX_BYTES = 32768

_FORMAT = b"1 "


class Repair(NamedTuple):
    """The times are seconds since boot."""

    at: float
    good_at: float  # when the container was last seen with its devices, or 0
    was_protected: bool  # its unit had entries of ours
    devices: Sequence[Number] = ()  # these two are empty if the repair was only begun
    programs: Sequence[ProgramLoad] = ()


class _Line(RootModel[Repair], defer_build=True):
    pass


class RepairNotes:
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
