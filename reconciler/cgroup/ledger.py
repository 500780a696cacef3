"""Notes that must outlive the daemon, kept in an extended attribute of the container's cgroup.

They go away with the cgroup, and only CAP_SYS_ADMIN can read or write them. Format 1 is a JSON object:
`v`; `filter` and `unit`, the grants on dynamic majors that we put in the v1 list and in the systemd
unit, each as [driver, major, minor]; and `held`, the PCI addresses of the GPUs that a configured
cgroup has been seen to hold.
"""

import json
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from reconciler.cgroup.directory import Directory
from reconciler.devices import DYNAMIC_DRIVERS, Driver, Grant
from reconciler.errors import reason

ATTRIBUTE = "trusted.gpu-cgroup-reconciler"
VERSION = 1

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Notes:
    filter: frozenset[Grant] = frozenset()
    unit: frozenset[Grant] = frozenset()
    held: frozenset[str] = frozenset()

    def encode(self) -> bytes:
        fields = {"filter": sorted(self.filter), "unit": sorted(self.unit), "held": sorted(self.held)}
        return json.dumps({"v": VERSION, **fields}, separators=(",", ":")).encode()

    @staticmethod
    @lru_cache(maxsize=64)
    def decode(data: bytes) -> "Notes | None":
        """None for a format that this release does not know."""

        def grants(rows: list[list[int]]) -> frozenset[Grant]:
            return frozenset(Grant(Driver(driver), int(major), int(minor)) for driver, major, minor in rows)

        try:
            fields = json.loads(data)
            if fields["v"] == VERSION:
                return Notes(grants(fields["filter"]), grants(fields["unit"]), frozenset(fields["held"]))
        except (ValueError, TypeError, KeyError):
            pass
        return None


class Ledger:
    def __init__(self, directory: Directory) -> None:
        self._path = f"/proc/self/fd/{directory.fd}"
        self.last = Notes()
        self._unsaved = False

    def load(self) -> Notes:
        """Read each time, since `once` may have written beside the daemon."""
        try:
            stored = Notes.decode(os.getxattr(self._path, ATTRIBUTE))
        except OSError:
            stored = None
        if stored and not self._unsaved:
            self.last = stored
        return self.last

    def note(self, field: str, *, add: Iterable[Grant] = (), drop: Iterable[Grant] = ()) -> None:
        notes = self.load()
        dynamic = {grant for grant in add if grant.driver in DYNAMIC_DRIVERS}
        self._store(replace(notes, **{field: (getattr(notes, field) | dynamic) - set(drop)}))

    def note_held(self, addresses: frozenset[str]) -> None:
        self._store(replace(self.load(), held=addresses))

    def _store(self, notes: Notes) -> None:
        if notes == self.last:
            return
        self.last = notes
        try:
            os.setxattr(self._path, ATTRIBUTE, notes.encode())
            self._unsaved = False
        except OSError as error:
            # Memory serves until the next restart, and the repair matters more.
            self._unsaved = True
            log.debug("cannot store notes on a cgroup: %s", reason(error))
