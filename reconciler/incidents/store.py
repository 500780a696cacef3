"""Reads and writes the history, and keeps it within its bounds. Every call may block.

A node without a history has no incidents. If the daemon and `once` both report a loss, it is stored as one.
"""

import logging
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from math import inf

from reconciler.base import clock
from reconciler.base.errors import UnreadableError, reason
from reconciler.base.text import encodable
from reconciler.config import Config
from reconciler.incidents import historyfile, schema
from reconciler.incidents.incident import ContainerRef, Ending, Incident, is_same_loss, merged
from reconciler.incidents.processes import boot_id
from reconciler.incidents.schema import DamagedError

_NAMES_COMPARED = 1000  # suggestions for a name come from this many of the newest incidents

PER_CONTAINER = 500
MERGED_AT_ONCE = 50
NEWEST = 100  # this many of a container's latest incidents are never merged
LONG_OUTAGE = 1.0

log = logging.getLogger(__name__)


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

    def of_run(self, container_id: str, inode: int, boot: str, since: float) -> Iterator[Incident]:
        """The incidents that had not ended by `since`, in seconds since boot. The oldest comes first."""
        clause = "WHERE id = ? AND ended_at >= ? AND boot = ? AND inode = ? ORDER BY ended_at"
        return self._select(clause, encodable(container_id), since, boot, inode)

    def last_restored(self, subject: ContainerRef, before: float) -> float:
        """When that run of the container last got its devices back, or 0."""
        clause = "WHERE id = ? AND ended_at < ? AND boot = ? AND inode = ? AND ending IN (?, ?)"
        values = encodable(subject.id), before, subject.boot, subject.inode, Ending.REPAIRED, Ending.RECOVERED
        last = next(self._select(f"{clause} ORDER BY ended_at DESC LIMIT 1", *values), None)
        return last.ended_at if last else 0.0

    def still_open(self) -> list[Incident]:
        return list(self._select("WHERE until = ?", inf))

    def with_processes(self, boot: str) -> Iterator[Incident]:
        return self._select("WHERE boot = ? AND processes IS NOT NULL", boot)

    def signalled_at(self, subject: ContainerRef, name: str) -> set[float]:
        """When that signal was sent in this boot, to any run of the container."""
        clause = "WHERE name = ? AND boot = ? AND processes IS NOT NULL"
        found = self._select(clause, encodable(subject.name), subject.boot)
        own = (
            each
            for incident in found
            if incident.subject.label == subject.label
            for each in incident.processes
        )
        return {sent.at for each in own for sent in each.signals if sent.name == name}

    def labels(self) -> set[str]:
        return {each.subject.label for each in self._select("ORDER BY number DESC LIMIT ?", _NAMES_COMPARED)}


def exists(directory: str) -> bool:
    """Raises OSError if we cannot tell."""
    try:
        os.stat(f"{directory}/{historyfile.NAME}")
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


@contextmanager
def reading(directory: str, *, may_recover: bool = False) -> Iterator[Reader]:
    """Raises UnreadableError. It writes only with `may_recover`, to roll back an interrupted write."""
    path = f"{directory}/{historyfile.NAME}"
    try:
        if not exists(directory):
            yield Reader(None)
            return
        with historyfile.opened(path, "rw" if may_recover else "ro") as database:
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


def save(config: Config, incidents: Sequence[Incident], *, verify: bool = False) -> list[Incident]:
    """Returns the incidents as stored. Saving one twice is harmless. Raises UnreadableError.

    `verify` first reads the whole file for damage.
    """
    directory = config.paths.history
    try:
        historyfile.make_directory(directory)
        historyfile.create(directory)
        try:
            return _save(config, incidents, verify=verify)
        except DamagedError as error:
            aside, count = historyfile.set_aside(directory)
            log.error(
                "the history was damaged (%s); a new one begins with the %d incidents that could be read",
                error,
                count,
                extra={"hint": f"The old file is kept as {aside}."},
            )
            return _save(config, incidents, verify=False)
    except (OSError, sqlite3.Error, DamagedError, UnreadableError) as error:
        raise UnreadableError(f"cannot write {directory}/{historyfile.NAME}: {reason(error)}") from error


def _save(config: Config, incidents: Sequence[Incident], *, verify: bool) -> list[Incident]:
    path = f"{config.paths.history}/{historyfile.NAME}"
    written_at = os.stat(path).st_mtime
    with historyfile.opened(path, "rw") as database:
        if verify:
            _verify(database)
        with database:
            database.execute("BEGIN IMMEDIATE")
            schema.migrate(database)
            stored = [_add(database, incident) for incident in incidents]
            for container_id in {incident.subject.id for incident in stored}:
                fold(database, container_id)
            expired, oldest = expire(database, boot_id(), written_at, config.history_days * 86400)
            evicted = shrink(database, int(config.history_megabytes * 2**20))
    os.utime(path)  # even if nothing changed, since the next boot counts ages from here
    if expired:
        log.info("removed %d incidents that are older than history_days", expired)
    if evicted:
        log.warning("removed the oldest %d incidents, to keep the history within history_megabytes", evicted)
    historyfile.remove_old_damaged(config.paths.history, oldest)
    return stored


def _verify(database: sqlite3.Connection) -> None:
    if (problem := database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
        raise DamagedError(" ".join(problem.split()))
    for _ in schema.select(database, ""):
        pass  # a row can pass SQLite's check and still be malformed


def _add(database: sqlite3.Connection, update: Incident) -> Incident:
    subject = update.subject._replace(id=encodable(update.subject.id))
    update = update._replace(subject=subject, number=0)
    clause = "WHERE id = ? AND ended_at >= ? AND boot = ? AND inode = ? ORDER BY ended_at"
    for known in list(
        schema.select(database, clause, subject.id, update.found_at, subject.boot, subject.inode)
    ):
        if is_same_loss(known, update):
            if known.ending == Ending.EXITED and update.seen_at > known.ended_at:
                # Another process found the container gone, and knew only when it was last stored.
                known = known._replace(ending=Ending.ONGOING, ended_at=inf, is_end_exact=False)
            if update.seen_at <= known.ended_at:
                return schema.put(database, merged(known, update))
            update = update.lost_again(after=known.ended_at)
        elif known.is_open and known.found_at < update.good_at:
            is_same_run = known.subject.init_started_at == subject.init_started_at
            schema.put(
                database, known.ended(Ending.RECOVERED if is_same_run else Ending.EXITED, update.good_at)
            )
    return schema.put(database, update)


def fold(database: sqlite3.Connection, container_id: str) -> None:
    """Merges a container's incidents once it has more than PER_CONTAINER.

    Short incidents that closely follow another go first. Each becomes a repeat of the incident before it.
    """
    count = database.execute("SELECT count(*) FROM incidents WHERE id = ?", (container_id,)).fetchone()[0]
    if count <= PER_CONTAINER:
        return
    incidents = list(schema.select(database, "WHERE id = ? ORDER BY number", container_id))[:-NEWEST]

    def importance(pair: tuple[Incident, Incident]) -> tuple[bool, bool, bool, float]:
        before, incident = pair
        has_affected = any(map(incident.is_certain, incident.processes))
        gap = incident.booted_at + incident.lost_at - before.booted_at - before.lost_at
        return incident.is_open, incident.shortest >= LONG_OUTAGE, has_affected, gap

    least = sorted(pairwise(incidents), key=importance)[: count - PER_CONTAINER + MERGED_AT_ONCE]
    folded, kept = {incident.number for _, incident in least}, incidents[0]
    for incident in incidents:
        if incident.number not in folded:
            kept = incident
            continue
        database.execute("DELETE FROM incidents WHERE number = ?", (incident.number,))
        more = 1 + incident.repeats
        database.execute("UPDATE incidents SET repeats = repeats + ? WHERE number = ?", (more, kept.number))


def expire(database: sqlite3.Connection, boot: str, written_at: float, seconds: float) -> tuple[int, float]:
    """Removes the incidents that ended that long ago. Returns their number, and that Unix time.

    The wall clock may be wrong, so a second clock must agree. It starts from `written_at`, the file's last
    change before we first wrote it in this boot, and runs with the boot clock.
    """
    database.execute("CREATE TABLE IF NOT EXISTS clock (boot TEXT NOT NULL, booted_at REAL NOT NULL)")
    if not (row := database.execute("SELECT booted_at FROM clock WHERE boot = ?", (boot,)).fetchone()):
        row = (written_at - clock.since_boot(),)
        database.execute("DELETE FROM clock")
        database.execute("INSERT INTO clock VALUES (?, ?)", (boot, *row))
    booted_at, uptime = clock.booted_at(), clock.since_boot()
    # An incident of this boot may look old only because the clock was behind when it was stored.
    database.execute(
        "UPDATE incidents SET until = ? + ended_at WHERE until < ? AND boot = ? AND ended_at > ?",
        (booted_at, booted_at + uptime - seconds, boot, uptime - seconds),
    )
    before = min(booted_at, row[0]) + uptime - seconds
    return database.execute("DELETE FROM incidents WHERE until < ?", (before,)).rowcount, before


def shrink(database: sqlite3.Connection, limit: int) -> int:
    """Removes the oldest incidents. It frees some extra room, so that the next write need not do the same."""
    removed = 0
    if _size(database) > limit:
        oldest = (
            "DELETE FROM incidents WHERE number IN (SELECT number FROM incidents ORDER BY until LIMIT 32)"
        )
        while _size(database) > 0.95 * limit and (count := database.execute(oldest).rowcount):
            removed += count
    return removed


def _size(database: sqlite3.Connection) -> int:
    pages, free, size = (
        database.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * size)
