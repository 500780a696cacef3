"""The tables of the history, and an incident as a row. docs/architecture.md describes the format."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

from reconciler.base.text import encodable
from reconciler.core.processes import AffectedProcess, SentSignal
from reconciler.incidents.incident import (
    ContainerRef,
    Ending,
    Incident,
    Trigger,
    TriggerKind,
)

VERSION = 2  # SQLite's user_version

_OBSERVED_UNTIL = "observed_until REAL NOT NULL DEFAULT 0"  # new in format 2

CREATE = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE incidents (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL, name TEXT NOT NULL, namespace TEXT, pod TEXT, container TEXT,
    cgroup BLOB NOT NULL, boot TEXT NOT NULL, inode INTEGER NOT NULL,
    init_pid INTEGER NOT NULL, init_started_at REAL NOT NULL,
    booted_at REAL NOT NULL, devices TEXT NOT NULL,
    good_at REAL NOT NULL, lost_at REAL NOT NULL, is_exact INTEGER NOT NULL,
    found_at REAL NOT NULL, seen_at REAL NOT NULL,
    ending TEXT NOT NULL, ended_at REAL NOT NULL, is_end_exact INTEGER NOT NULL, repair_seconds REAL,
    trigger_kind TEXT NOT NULL, trigger_detail TEXT NOT NULL, trigger_at REAL, trigger_caller TEXT,
    processes TEXT, unlisted INTEGER NOT NULL, repeats INTEGER NOT NULL,
    until REAL NOT NULL, {_OBSERVED_UNTIL}
);
CREATE INDEX by_id ON incidents (id, ended_at);
CREATE INDEX by_name ON incidents (name);
CREATE INDEX by_pod ON incidents (namespace, pod) WHERE pod IS NOT NULL;
CREATE INDEX by_end ON incidents (until);
CREATE INDEX with_processes ON incidents (boot) WHERE processes IS NOT NULL;
PRAGMA user_version = {VERSION};
COMMIT;
"""
_PUT = f"INSERT OR REPLACE INTO incidents VALUES ({', '.join('?' * 31)})"


class DamagedError(Exception):
    """The file is not a valid history database."""


def migrate(database: sqlite3.Connection) -> None:
    """Brings a file of format 1 up to date. Call it in a write transaction. Readers take either format."""
    if database.execute("PRAGMA user_version").fetchone()[0] == 1:
        database.execute(f"ALTER TABLE incidents ADD COLUMN {_OBSERVED_UNTIL}")
        database.execute(f"PRAGMA user_version = {VERSION}")


def put(database: sqlite3.Connection, incident: Incident) -> Incident:
    """Inserts the incident, or replaces the row that has its number."""
    subject, trigger = incident.subject, incident.trigger
    names = subject.id, subject.name, subject.namespace, subject.pod, subject.container
    row = (
        incident.number or None,
        *(text and encodable(text) for text in names),
        subject.cgroup.encode(errors="surrogateescape"),
        subject.boot,
        subject.inode,
        subject.init_pid,
        subject.init_started_at,
        incident.booted_at,
        " ".join(incident.devices),
        incident.good_at,
        incident.lost_at,
        incident.is_exact,
        incident.found_at,
        incident.seen_at,
        incident.ending.value,
        incident.ended_at,
        incident.is_end_exact,
        incident.repair_seconds,
        trigger.kind.value,
        encodable(trigger.detail),
        trigger.at,
        trigger.caller,
        json.dumps([each[:8] for each in incident.processes], separators=(",", ":"))
        if incident.processes
        else None,
        incident.unlisted,
        incident.repeats,
        incident.booted_at + incident.ended_at,
        incident.observed_until,
    )
    return incident._replace(number=database.execute(_PUT, row).lastrowid or 0)


def select(database: sqlite3.Connection, clause: str, *values: object) -> Iterator[Incident]:
    return map(_incident, database.execute(f"SELECT * FROM incidents {clause}", values))


def _process(fields: Sequence[Any]) -> AffectedProcess:
    process = AffectedProcess(*fields)
    return process._replace(signals=tuple(SentSignal(*each) for each in process.signals))


def _incident(row: Sequence[Any]) -> Incident:
    try:
        number, container_id, name, namespace, pod, container, cgroup, boot, inode, pid, started_at = row[:11]
        booted_at, devices, good_at, lost_at, is_exact, found_at, seen_at = row[11:18]
        ending, ended_at, is_end_exact, repair_seconds, kind, detail, at, caller = row[18:26]
        processes, unlisted, repeats = row[26:29]
        place = cgroup.decode(errors="surrogateescape"), boot, inode, pid, started_at
        return Incident(
            subject=ContainerRef(container_id, name, namespace, pod, container, *place),
            booted_at=float(booted_at),
            devices=tuple(devices.split()),
            good_at=float(good_at),
            lost_at=float(lost_at),
            is_exact=bool(is_exact),
            found_at=float(found_at),
            seen_at=float(seen_at),
            ending=Ending(ending),
            ended_at=float(ended_at),
            is_end_exact=bool(is_end_exact),
            repair_seconds=repair_seconds,
            trigger=Trigger(TriggerKind(kind), detail, at, caller),
            processes=tuple(map(_process, json.loads(processes))) if processes else (),
            unlisted=int(unlisted),
            repeats=int(repeats),
            observed_until=float(row[30]) if row[30:] else 0.0,
            number=number,
        )
    except (ValueError, TypeError, AttributeError) as error:
        raise DamagedError(f"incident {row[0]} is malformed") from error
