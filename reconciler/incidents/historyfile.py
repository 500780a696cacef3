"""The history's directory and file: making them, opening them, and setting a damaged file aside."""

import glob
import os
import sqlite3
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Literal
from urllib.parse import quote

from reconciler.base.errors import UnreadableError, reason
from reconciler.incidents import schema
from reconciler.incidents.schema import DamagedError

NAME = "history.db"
SOCKET = "status.sock"
POD_SOCKET = f"{SOCKET}.pod"  # a pod shares the directory with the host's service
LOCK_WAIT = 2.0
KEPT_DAMAGED = 2

_ROOM = 65536  # for the journal of one write
_DAMAGED = f"{NAME}.damaged-"
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def make_directory(directory: str) -> None:
    """Raises OSError or UnreadableError."""
    os.makedirs(os.path.dirname(directory), mode=0o755, exist_ok=True)
    with suppress(FileExistsError):
        os.mkdir(directory, 0o700)
    status = os.stat(directory)
    # The directory may be shared, such as /var/lib, so its mode is changed only if it holds just our files.
    if (
        all(name.startswith((NAME, SOCKET)) for name in os.listdir(directory))
        and status.st_uid == os.geteuid()
    ):
        if stat.S_IMODE(status.st_mode) != 0o700:
            os.chmod(directory, 0o700)
    elif status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise UnreadableError(
            "other users can write to the directory; set paths.history to a dedicated directory"
        )


def obstacle(directory: str) -> str:
    """Returns why the latest incidents may be missing from the file, or an empty string."""
    with suppress(OSError):
        disk = os.statvfs(directory)
        if disk.f_flag & os.ST_RDONLY or (disk.f_blocks and disk.f_bfree * disk.f_frsize < _ROOM):
            state = "read-only" if disk.f_flag & os.ST_RDONLY else "full"
            return f"{directory} is {state}, so the latest incidents may be only in the daemon's log"
    return ""


def create(directory: str) -> None:
    """Creates the file atomically, so that a file without our tables is known to be damaged."""
    path = f"{directory}/{NAME}"
    if os.path.lexists(path):
        return
    with tempfile.NamedTemporaryFile(dir=directory, prefix=f"{NAME}.new-") as draft:
        with closing(sqlite3.connect(draft.name, isolation_level=None)) as database:
            database.executescript(schema.CREATE)
        with suppress(FileExistsError):
            os.link(draft.name, path)


@contextmanager
def opened(path: str, mode: Literal["ro", "rw"]) -> Iterator[sqlite3.Connection]:
    """Raises DamagedError, UnreadableError or sqlite3.Error.

    It uses a rollback journal, because with a write-ahead log even a reader would create files.
    """
    uri = f"file:{quote(os.fsencode(path))}?mode={mode}"
    try:
        with closing(sqlite3.connect(uri, uri=True, timeout=LOCK_WAIT, isolation_level=None)) as database:
            version = database.execute("PRAGMA user_version").fetchone()[0]
            if version > schema.VERSION:
                raise UnreadableError(
                    f"a later release wrote the file in format {version}, and this release reads format "
                    f"{schema.VERSION}",
                    "Upgrade again, or move the file away to start a new history.",
                )
            if version < 1:
                raise DamagedError("the file is empty, or is another program's database")
            database.execute("PRAGMA cache_size = -256")  # KiB
            database.execute("PRAGMA temp_store = MEMORY")
            yield database
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", None)
        # Our SQL is valid, so a generic error means that a table or a column is missing.
        if code is None or code & 0xFF in (*_DAMAGE, sqlite3.SQLITE_ERROR):
            raise DamagedError(reason(error)) from error
        raise


def set_aside(directory: str) -> tuple[str, int]:
    """Renames a damaged file, and copies its readable incidents to a new one.

    Returns the old file's new path, and the number of incidents that were saved.
    """
    path = f"{directory}/{NAME}"
    aside = f"{directory}/{_DAMAGED}{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{os.urandom(2).hex()}"
    with suppress(FileNotFoundError):
        os.rename(f"{path}-journal", f"{aside}-journal")
    os.rename(path, aside)
    os.utime(aside)
    create(directory)
    with opened(path, "rw") as database, database:
        database.execute("BEGIN IMMEDIATE")
        # Read from each end of the table until the damage is reached.
        for order in ("ASC", "DESC"):
            with suppress(DamagedError, UnreadableError), opened(aside, "ro") as damaged:
                for incident in schema.select(damaged, f"ORDER BY number {order}"):
                    schema.put(database, incident)
        return aside, database.execute("SELECT count(*) FROM incidents").fetchone()[0]


def damaged_files(directory: str) -> list[str]:
    """Oldest first."""
    return sorted(
        path for path in glob.glob(f"{glob.escape(directory)}/{_DAMAGED}*") if not path.endswith("-journal")
    )


def remove_old_damaged(directory: str, before: float) -> None:
    found = damaged_files(directory)
    for path in found:
        if path not in found[-KEPT_DAMAGED:] or os.stat(path).st_mtime < before:
            for each in glob.glob(f"{glob.escape(path)}*"):
                os.unlink(each)


@contextmanager
def socket_path(directory: str, name: str) -> Iterator[str]:
    """A short name for the daemon's socket, since a socket's path may have only 107 bytes."""
    fd = os.open(directory, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/{name}"
    finally:
        os.close(fd)
