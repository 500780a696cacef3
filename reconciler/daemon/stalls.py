"""Detects when the daemon was stopped or starved of CPU.

inotify events have no timestamp, so an event that is read just after a stall may be an old one.
"""

import asyncio
import time
from math import inf
from typing import NoReturn

PERIOD = 2.0
LATE = 0.25


class StallDetector:
    def __init__(self) -> None:
        self._heartbeat_at = inf
        self._stalled_from = self._stalled_until = -inf

    async def run(self) -> NoReturn:
        while True:
            self._check()
            self._heartbeat_at = time.monotonic()
            await asyncio.sleep(PERIOD)

    def note_resumed(self, *_: object) -> None:
        """Records a stall.

        As the SIGCONT handler, it also catches stops that are too short to miss a heartbeat.
        """
        now = time.monotonic()
        if now > self._stalled_until:
            self._stalled_from = min(self._heartbeat_at, now)
        self._stalled_until = now + LATE  # the events that piled up take a moment to read

    def _check(self) -> None:
        if time.monotonic() > self._heartbeat_at + PERIOD + LATE:
            self.note_resumed()

    def stalled_since(self, read_at: float) -> float | None:
        """If an event that was read at that time may have been delayed, returns when the stall began."""
        self._check()
        return self._stalled_from if self._stalled_from <= read_at <= self._stalled_until else None
