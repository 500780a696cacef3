"""Notes each repair on the container's cgroup, just before it is made, until the history has its incident.

A repair erases the evidence of the loss, and the history is written a second later. If we are killed in
between, the next daemon or `once` finishes the incident from the note. This is apart from the record because
it is written during the outage, so it must cost no more than two system calls.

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

ATTRIBUTE = "trusted.gpu-cgroup-reconciler.repairs"
MAX_BYTES = 32768

_HEADER = b"1 "  # the format, followed by the time until which the history has the repairs


class Repair(NamedTuple):
    """The times are seconds since boot."""

    at: float
    good_at: float  # when the container was last seen with its devices, or 0
    was_protected: bool  # its unit had entries of ours
    devices: Sequence[Number]
    programs: Sequence[ProgramLoad]


_Line = RootModel[Repair]


class RepairNotes:
    def __init__(self, path: str) -> None:
        self._path = path

    def add(self, repair: Repair) -> bytes:
        """Returns what `restore` needs if the repair then fails."""
        earlier = self._get()
        data = earlier + json.dumps(repair).encode() + b"\n"
        if len(data) > MAX_BYTES:
            data = data[: data.index(b"\n")] + data[data.index(b"\n", len(data) // 2) :]
        self.restore(data)
        return earlier

    def restore(self, data: bytes) -> None:
        with suppress(OSError):
            os.setxattr(self._path, ATTRIBUTE, data)

    def last(self) -> Repair | None:
        return next(reversed(self._read()[1]), None)

    def unstored(self) -> list[Repair]:
        stored_until, repairs = self._read()
        return [repair for repair in repairs if repair.at > stored_until]

    def mark_stored(self, until: float) -> None:
        """The last note stays, so that a daemon that only observes can tell who ended an outage."""
        stored_until, repairs = self._read()
        if repairs and until > stored_until:
            kept = [repair for repair in repairs if repair.at > until] or repairs[-1:]
            self.restore(_HEADER + "".join(f"{json.dumps(each)}\n" for each in (until, *kept)).encode())

    def _get(self) -> bytes:
        with suppress(OSError):
            if (data := os.getxattr(self._path, ATTRIBUTE)).startswith(_HEADER) and data.endswith(b"\n"):
                return data
        return _HEADER + b"0\n"

    def _read(self) -> tuple[float, list[Repair]]:
        first, *lines = self._get().removeprefix(_HEADER).splitlines()
        try:
            return float(first), [_Line.model_validate_json(line).root for line in lines]
        except ValueError:
            return 0.0, []
