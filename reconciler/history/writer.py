"""Stores incidents. If the daemon and `once` both report a loss, it is stored as one incident."""

import logging
import os
import sqlite3
from collections.abc import Sequence

from reconciler.base.errors import UnreadableError, reason
from reconciler.base.text import encodable
from reconciler.config import Config
from reconciler.core.incident import Ending, Incident, is_same_loss, merged
from reconciler.history import bounds, file, schema
from reconciler.history.schema import DamagedError
from reconciler.sources.suspects import boot_id

log = logging.getLogger(__name__)


def save(config: Config, incidents: Sequence[Incident], *, verify: bool = False) -> list[Incident]:
    """Returns the incidents as stored. Saving one twice is harmless. Raises UnreadableError.

    `verify` first reads the whole file for damage.
    """
    directory = config.paths.history
    try:
        file.make_directory(directory)
        file.create(directory)
        try:
            return _save(config, incidents, verify=verify)
        except DamagedError as error:
            aside, count = file.set_aside(directory)
            log.error(
                "the history was damaged (%s); a new one begins with the %d incidents that could be read",
                error,
                count,
                extra={"hint": f"The old file is kept as {aside}."},
            )
            return _save(config, incidents, verify=False)
    except (OSError, sqlite3.Error, DamagedError, UnreadableError) as error:
        raise UnreadableError(f"cannot write {directory}/{file.NAME}: {reason(error)}") from error


def _save(config: Config, incidents: Sequence[Incident], *, verify: bool) -> list[Incident]:
    path = f"{config.paths.history}/{file.NAME}"
    written_at = os.stat(path).st_mtime
    with file.opened(path, "rw") as database:
        if verify:
            _verify(database)
        with database:
            database.execute("BEGIN IMMEDIATE")
            stored = [_add(database, incident) for incident in incidents]
            for container_id in {incident.subject.id for incident in stored}:
                bounds.fold(database, container_id)
            expired, oldest = bounds.expire(database, boot_id(), written_at, config.history_days * 86400)
            evicted = bounds.shrink(database, int(config.history_megabytes * 2**20))
    os.utime(path)  # even if nothing changed, since the next boot counts ages from here
    if expired:
        log.info("removed %d incidents that are older than history_days", expired)
    if evicted:
        log.warning("removed the oldest %d incidents, to keep the history within history_megabytes", evicted)
    file.remove_old_damaged(config.paths.history, oldest)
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
            if update.seen_at <= known.ended_at:
                return schema.put(database, merged(known, update))
            update = update.lost_again(after=known.ended_at)
        elif known.is_open and known.found_at < update.good_at:
            is_same_run = known.subject.init_started_at == subject.init_started_at
            schema.put(
                database, known.ended(Ending.RECOVERED if is_same_run else Ending.EXITED, update.good_at)
            )
    return schema.put(database, update)
