"""Notes each repair on the container's cgroup, just before it is made, until the history has its incident.

A repair erases the evidence of the loss, and the history is written a second later. If we are killed in
between, the next daemon or `once` finishes the incident from the note. This is apart from the record because
it is written during the outage, so it must cost no more than two system calls.

A note's line ends only once its repair has been read back. If we were killed before that, the note counts
unless the container still lacks its devices. That is then the same loss, which its next repairer notes.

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


class _Line(RootModel[Repair], defer_build=True):
    pass


class Begun(NamedTuple):
    """What to store once we know whether the repair has worked."""

    if_done: bytes
    if_failed: bytes


class RepairNotes:
    def __init__(self, path: str) -> None:
        self._path = path

    def begin(self, repair: Repair) -> Begun:
        earlier = self._get()
        earlier = earlier[: earlier.rindex(b"\n") + 1]
        data = earlier + json.dumps(repair).encode()
        if len(data) > MAX_BYTES:
            data = data[: data.index(b"\n")] + data[data.index(b"\n", len(earlier) // 2) :]
        self._set(data)
        return Begun(data + b"\n", earlier)

    def end(self, begun: Begun | None, *, is_done: bool) -> None:
        if begun:
            self._set(begun.if_done if is_done else begun.if_failed)

    def last(self) -> Repair | None:
        return next(reversed(_parsed(self._get())[1]), None)

    def unstored(self, *, lacks_devices: bool) -> list[Repair]:
        data = self._get()
        stored_until, repairs = _parsed(data.rpartition(b"\n")[0] if lacks_devices else data)
        return [repair for repair in repairs if repair.at > stored_until]

    def mark_stored(self, until: float) -> None:
        """The last note stays, so that a daemon that only observes can tell who ended an outage."""
        stored_until, repairs = _parsed(self._get())
        if repairs and until > stored_until:
            kept = [repair for repair in repairs if repair.at > until] or repairs[-1:]
            self._set(_HEADER + "".join(f"{json.dumps(each)}\n" for each in (until, *kept)).encode())

    def _get(self) -> bytes:
        with suppress(OSError):
            if (data := os.getxattr(self._path, ATTRIBUTE)).startswith(_HEADER) and b"\n" in data:
                return data
        return _HEADER + b"0\n"

    def _set(self, data: bytes) -> None:
        with suppress(OSError):
            os.setxattr(self._path, ATTRIBUTE, data)


def _parsed(data: bytes) -> tuple[float, list[Repair]]:
    try:
        first, *lines = data.removeprefix(_HEADER).splitlines()
        return float(first), [_Line.model_validate_json(line).root for line in lines]
    except ValueError:
        return 0.0, []
