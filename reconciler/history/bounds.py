"""Keeps the history within its age and size, and keeps one container from filling it."""

import sqlite3
from itertools import pairwise

from reconciler.base import clock
from reconciler.core.incident import Incident
from reconciler.history import schema

PER_CONTAINER = 500
MERGED_AT_ONCE = 50
NEWEST = 100  # this many of a container's latest incidents are never merged
LONG_OUTAGE = 1.0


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
        has_affected = any(map(incident.is_certain, incident.suspects))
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
