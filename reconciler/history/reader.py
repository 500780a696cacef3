"""Reads the history. A node without one has no incidents."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf

from reconciler.base.errors import UnreadableError, reason
from reconciler.base.text import encodable
from reconciler.core.incident import ContainerRun, Ending, Incident
from reconciler.history import file, schema
from reconciler.history.schema import DamagedError

_NAMES_COMPARED = 1000  # suggestions for a name come from this many of the newest incidents


class Reader:
    def __init__(self, database: sqlite3.Connection | None) -> None:
        self._database = database

    def _select(self, clause: str, *values: object) -> Iterator[Incident]:
        return schema.select(self._database, clause, *values) if self._database else iter(())

    def since(self, unix_time: float) -> list[Incident]:
        """The incidents that were still ongoing at that time, or began later."""
        return list(self._select("WHERE until >= ?", unix_time))

    def of(self, target: str) -> list[Incident]:
        """The incidents that match a name, NAMESPACE/POD or NAMESPACE/POD/CONTAINER, an id or its prefix."""
        target = encodable(target)
        namespace, _, rest = target.partition("/")
        pod, _, container = rest.partition("/")
        in_pod = self._select("WHERE namespace = ? AND pod = ?", namespace, pod)
        found = [incident for incident in in_pod if container in ("", incident.subject.container)]
        found = found or list(self._select("WHERE name IN (?, ?)", target, target.removeprefix("/")))
        found = found or list(self._select("WHERE id = ?", target))
        start = target.lower().rpartition("://")[2]
        if found or not (start.isascii() and start.isalnum()):
            return found
        return list(self._select("WHERE id >= ? AND id < ?", start, f"{start}~"))

    def last_of(self, container_id: str, count: int) -> list[Incident]:
        clause = "WHERE id = ? ORDER BY number DESC LIMIT ?"
        return list(self._select(clause, encodable(container_id), count))[::-1]

    def last_restored(self, subject: ContainerRun, before: float) -> float:
        """When that run of the container last got its devices back, or 0."""
        clause = "WHERE id = ? AND ended_at < ? AND boot = ? AND inode = ? AND ending IN (?, ?)"
        values = encodable(subject.id), before, subject.boot, subject.inode, Ending.REPAIRED, Ending.RECOVERED
        last = next(self._select(f"{clause} ORDER BY ended_at DESC LIMIT 1", *values), None)
        return last.ended_at if last else 0.0

    def still_open(self) -> list[Incident]:
        return list(self._select("WHERE until = ?", inf))

    def with_processes(self, boot: str) -> Iterator[Incident]:
        return self._select("WHERE boot = ? AND processes IS NOT NULL", boot)

    def labels(self) -> set[str]:
        return {each.subject.label for each in self._select("ORDER BY number DESC LIMIT ?", _NAMES_COMPARED)}


def exists(directory: str) -> bool:
    """Raises OSError if we cannot tell."""
    try:
        os.stat(f"{directory}/{file.NAME}")
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


@contextmanager
def reading(directory: str, *, may_recover: bool = False) -> Iterator[Reader]:
    """Raises UnreadableError. It writes only with `may_recover`, to roll back an interrupted write."""
    path = f"{directory}/{file.NAME}"
    try:
        if not exists(directory):
            yield Reader(None)
            return
        with file.opened(path, "rw" if may_recover else "ro") as database:
            yield Reader(database)
    except (OSError, sqlite3.Error, DamagedError, UnreadableError) as error:
        cause, hint = _explained(error)
        raise UnreadableError(f"cannot read {path}: {cause}", hint) from error


def _explained(error: Exception) -> tuple[str, str]:
    code = getattr(error, "sqlite_errorcode", None)
    if isinstance(error, DamagedError):
        hint = (
            "Start or restart the daemon. The daemon renames the damaged file, and keeps the incidents "
            "that can still be read."
        )
        return f"the file is damaged ({error})", hint
    if isinstance(error, UnreadableError):
        return str(error), error.hint
    if isinstance(error, PermissionError):
        return reason(error), "Only root can read the history. Run the command with sudo."
    if code == sqlite3.SQLITE_READONLY_ROLLBACK:
        return (
            "a write to the file was interrupted",
            "Run `reconciler history` while the disk is writable, to roll the write back.",
        )
    if code == sqlite3.SQLITE_BUSY:
        return (
            "another program keeps the file locked",
            "Find that program with `fuser`, close it, and try again.",
        )
    return reason(error), "Check the disk that holds the file."
