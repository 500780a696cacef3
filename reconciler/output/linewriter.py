"""Writes lines to a descriptor from a thread. What does not fit the queue is dropped and counted."""

import os
import select
import threading
from collections import deque
from collections.abc import Callable

LIMIT = 1 << 18  # bytes
FLUSH_TIME = 0.25


class LineWriter:
    def __init__(self, fd: int) -> None:
        self.dropped = 0
        self.notice: Callable[[int], bytes] = lambda count: b""  # makes the line that reports dropped lines
        self._fd = fd
        self._lines: deque[bytes] = deque()
        self._size = 0
        self._reported = 0  # how many of the dropped lines a notice has covered
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def write(self, line: bytes) -> None:
        """Never waits for the reader."""
        with self._changed:
            if self._size + len(line) > LIMIT:
                self.dropped += 1
                return
            self._lines.append(line)
            self._size += len(line)
            self._changed.notify_all()
        if not self._thread:
            self._thread = threading.Thread(target=self._serve, name="log", daemon=True)
            self._thread.start()

    def flush(self) -> None:
        """Waits for the queue to empty, and gives up if the reader stops making progress."""
        with self._changed:
            while self._lines and self._changed.wait(FLUSH_TIME):
                pass

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
                line = self._lines[0]
            is_written = self._send(line)
            with self._changed:
                self._size -= len(self._lines.popleft())
                self.dropped += not is_written
                unreported = self.dropped - self._reported if is_written and not self._lines else 0
                self._changed.notify_all()
            if unreported and self._send(self.notice(unreported)):
                self._reported += unreported

    def _send(self, data: bytes) -> bool:
        while data:
            try:
                data = data[os.write(self._fd, data) :]
            except BlockingIOError:
                select.select([], [self._fd], [])
            except OSError:
                return False
        return True
