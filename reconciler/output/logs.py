"""Log lines: `message key=value`, or JSON. Either way one record is one line."""

import json
import logging
import os
import sys
import time
from typing import TYPE_CHECKING

from reconciler.base.text import printable
from reconciler.output.linewriter import LineWriter

if TYPE_CHECKING:
    from reconciler.config import Config

_BUILT_IN = {*logging.makeLogRecord({}).__dict__, "message", "taskName"}
_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}


_stderr = LineWriter(2)


class _Formatter(logging.Formatter):
    def __init__(self, *, as_json: bool, journald: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self._journald = journald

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
        return (priority or f"{moment} {level} ") + printable(record.getMessage()) + pairs


def _quoted(value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return text if text.isprintable() and not set(text) & set(' "=\\') else json.dumps(text)


def _is_journal() -> bool:
    try:
        status = os.fstat(sys.stderr.fileno())
    except (OSError, ValueError, AttributeError):
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


class _QueuedHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _stderr.write(self._line(record))

    def flush(self) -> None:
        _stderr.flush()

    def _line(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode(errors="backslashreplace")

    def notice(self, count: int) -> bytes:
        message = f"{count} log lines were dropped, because they could not be written to stderr"
        return self._line(logging.LogRecord(__name__, logging.WARNING, "", 0, message, None, None))


def dropped_lines() -> int:
    return _stderr.dropped


def flush() -> None:
    """Waits a moment for the lines that are queued."""
    _stderr.flush()


def configure(config: "Config") -> None:
    """Lines go to stderr from a thread, so that a blocked reader cannot block the daemon."""
    handler: logging.Handler
    if sys.stderr is sys.__stderr__:
        handler = _QueuedHandler()
        _stderr.notice = handler.notice
    else:
        handler = logging.StreamHandler(sys.stderr)  # a program that embeds us has its own stream
    handler.setFormatter(_Formatter(as_json=config.log_format == "json", journald=_is_journal()))
    logging.basicConfig(handlers=[handler], level=logging.ERROR, force=True)
    logging.getLogger("reconciler").setLevel(config.log_level.upper())
    logging.getLogger("dbus_fast").setLevel(logging.CRITICAL)  # we report a lost bus ourselves
