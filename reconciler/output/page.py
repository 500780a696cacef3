"""An HTTP page that is rendered in a thread, with a cap on its CPU use however many clients ask."""

import asyncio
import time
from collections.abc import Callable

from reconciler.base.threads import in_thread

_RENDER_SHARE = 0.02


class Page:
    def __init__(self, prepare: Callable[[], Callable[[], bytes]]) -> None:
        """`prepare` runs on the event loop, takes the values, and returns the call that renders them."""
        self._prepare = prepare
        self._rendering = asyncio.Lock()
        self._page = b""
        self._rendered_at = self._next_at = 0.0

    async def render(self) -> bytes:
        """Returns a page that is no older than the request.

        Frequent requests wait, and share one rendering.
        """
        asked_at = time.monotonic()
        async with self._rendering:
            if self._rendered_at < asked_at:
                await asyncio.sleep(min(self._next_at - time.monotonic(), 1.0))
                started, render = time.monotonic(), self._prepare()
                self._page, seconds = await in_thread(lambda: _timed(render))
                self._rendered_at, self._next_at = started, started + seconds / _RENDER_SHARE
        return self._page


def _timed(render: Callable[[], bytes]) -> tuple[bytes, float]:
    """The page, and the CPU time that it took."""
    started = time.thread_time()
    return render(), time.thread_time() - started
