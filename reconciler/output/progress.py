"""A line on the terminal that says what a long pass is doing.

It goes through the log's queue. So a blocked terminal holds up no repair, and no log line lands on it.
"""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from reconciler.output import logs

DELAY = 1.0
INTERVAL = 0.2


class Progress:
    def __init__(self) -> None:
        self.begin("Finding containers")

    def begin(self, step: str, total: int = 0) -> None:
        self._step, self._total, self._done = step, total, set[object]()

    def advance(self, *done: object) -> None:
        """A container counts once in a step, however often it is checked."""
        self._done.update(done)

    @contextmanager
    def shown(self) -> Iterator[None]:
        if not os.isatty(2):
            yield
            return
        task = asyncio.create_task(self._draw())
        try:
            yield
        finally:
            task.cancel()
            logs.show_progress("")

    async def _draw(self) -> None:
        started = time.monotonic()
        await asyncio.sleep(DELAY)
        while True:
            count = f": {len(self._done)} of {self._total}" if self._total else ""
            logs.show_progress(f"{self._step}{count} ({time.monotonic() - started:.0f} s)")
            await asyncio.sleep(INTERVAL)
