"""Log lines: `message key=value`, or JSON. Either way one record is one line, unless a command wraps it."""

import json
import logging
import os
import select
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from logging.handlers import QueueHandler, QueueListener
from queue import Full, Queue

from reconciler.base import counters
from reconciler.base.text import printable
from reconciler.config import Config

MAX_WAITING = 2000  # lines; more are dropped and counted
FLUSH_TIME = 0.25

_PROGRESS = "progress"
_BUILT_IN = {*logging.makeLogRecord({}).__dict__, "message", "taskName"}
_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}


_queue = Queue[logging.LogRecord](MAX_WAITING)


class _Formatter(logging.Formatter):
    def __init__(self, *, as_json: bool, journald: bool, fit: Callable[[str], str]) -> None:
        super().__init__()
        self._as_json = as_json
        self._journald = journald
        self._fit = fit

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            key: value for key, value in record.__dict__.items() if key not in _BUILT_IN and value != ""
        }
        if record.exc_info:
            fields["error"] = self.formatException(record.exc_info)
        moment = (
            time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created)) + f".{int(record.msecs):03d}Z"
        )
        level = record.levelname.lower()
        # journald strips the priority and keeps the time itself.
        priority = f"<{_PRIORITIES.get(record.levelno, 2)}>" if self._journald else ""
        if self._as_json:
            line = {"time": moment, "level": level, "message": record.getMessage(), **fields}
            return priority + json.dumps(line, default=str)
        pairs = "".join(f" {key}={_quoted(value)}" for key, value in fields.items())
        return self._fit((priority or f"{moment} {level} ") + printable(record.getMessage()) + pairs)


def _quoted(value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return text if text.isprintable() and not set(text) & set(' "=\\') else json.dumps(text)


def _is_journal() -> bool:
    try:
        status = os.fstat(sys.stderr.fileno())
    except (OSError, ValueError, AttributeError):
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


class _Stderr(logging.Handler):
    """Writes the queued lines to the descriptor. It holds no lock meanwhile, which would hang our exit."""

    def __init__(self) -> None:
        super().__init__()
        self._dropped = self._reported = 0
        self._progress = ""  # the unfinished line that is on the terminal

    def drop(self) -> None:
        counters.DROPPED_LINES.inc()
        self._dropped += 1

    def handle(self, record: logging.LogRecord) -> bool:
        if self._progress:
            _write(f"\r{' ' * len(self._progress)}\r", end="")
        self._progress = record.getMessage() if record.name == _PROGRESS else ""
        if record.name == _PROGRESS:
            _write(self._progress, end="")
        elif not _write(record.getMessage()):
            self.drop()
        elif _queue.empty() and (count := self._dropped - self._reported):
            message = f"{count} log lines were dropped, because they could not be written to stderr"
            notice = logging.LogRecord(__name__, logging.WARNING, "", 0, message, None, None)
            self._reported += count * _write(self.format(notice))
        return True


def _write(line: str, end: str = "\n") -> bool:
    data = f"{line}{end}".encode(errors="backslashreplace")
    while data:
        try:
            data = data[os.write(2, data) :]
        except BlockingIOError:
            select.select([], [2], [])
        except OSError:
            return False
    return True


@cache
def _stderr() -> _Stderr:
    """The first call starts the thread that writes to it."""
    handler = _Stderr()
    QueueListener(_queue, handler).start()
    return handler


class _Queued(QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        try:
            super().enqueue(record)
        except Full:
            _stderr().drop()

    def flush(self) -> None:
        flush()


def show_progress(text: str) -> None:
    """Shows the text until the next call or log line erases it."""
    _stderr()
    with suppress(Full):  # then a log line is about to erase it
        _queue.put_nowait(logging.makeLogRecord({"name": _PROGRESS, "msg": text}))


def flush() -> None:
    """Waits for the lines that are queued, and gives up if the reader stops making progress."""
    left = MAX_WAITING + 2
    with _queue.all_tasks_done:
        while 0 < _queue.unfinished_tasks < left:
            left = _queue.unfinished_tasks
            _queue.all_tasks_done.wait(FLUSH_TIME)


def configure(config: Config, fit: Callable[[str], str] = str) -> None:
    """Lines go to stderr from a thread, so that a blocked reader cannot block the daemon.

    `fit` wraps a line of text.
    """
    formatter, handler = (
        _Formatter(as_json=config.log_format == "json", journald=_is_journal(), fit=fit),
        _Queued(_queue),
    )
    for each in (handler, _stderr()):
        each.setFormatter(formatter)
    logging.basicConfig(handlers=[handler], level=logging.ERROR, force=True)
    logging.getLogger("reconciler").setLevel(config.log_level.upper())
    # We report a lost bus ourselves, and a client's bad request is its own affair.
    for library in ("dbus_fast", "aiohttp"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
