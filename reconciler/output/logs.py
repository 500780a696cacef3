"""Log lines: `message key=value`, or JSON. Either way one record is one line."""

import json
import logging
import os
import sys
import time
from typing import TYPE_CHECKING

from reconciler.base.text import printable

if TYPE_CHECKING:
    from reconciler.config import Config
    from reconciler.reconcile.tracked import Tracked

_BUILT_IN = {*logging.makeLogRecord({}).__dict__, "message", "taskName"}
_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}


def about(tracked: "Tracked") -> dict[str, object]:
    container = tracked.container
    if not container:
        return {"cgroup": tracked.site.cgroup}
    pod = {"pod": f"{container.pod.namespace}/{container.pod.name}"} if container.pod else {}
    return {"container": container.name, **pod, **({"id": container.id[:12]} if tracked.site.id else {})}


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
    except (OSError, ValueError):
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


def configure(config: "Config") -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(as_json=config.log_format == "json", journald=_is_journal()))
    logging.basicConfig(handlers=[handler], level=logging.ERROR, force=True)
    logging.getLogger("reconciler").setLevel(config.log_level.upper())
    logging.getLogger("dbus_fast").setLevel(logging.CRITICAL)  # we report a lost bus ourselves
