"""The kubelet's checkpoint and the list of isolated GPUs, which are read off the event loop."""

import asyncio
import time
from collections.abc import Mapping
from functools import partial
from math import inf

from reconciler.base.errors import reason
from reconciler.base.files import WatchedFile
from reconciler.base.health import Health
from reconciler.base.threads import BlockingCalls
from reconciler.config import Paths
from reconciler.sources import checkpoint
from reconciler.sources.nvidia import isolation


class NodeFiles:
    def __init__(self, paths: Paths, health: Mapping[str, Health]) -> None:
        self.checkpoint = WatchedFile(paths.checkpoint, checkpoint.LIMIT, checkpoint.parse)
        self.isolation = WatchedFile(paths.unhealthy_devices, isolation.LIMIT, isolation.parse)
        self.read_at = -inf  # when the last finished read began
        self.is_hung = False
        self._has_checkpoint = False  # after a checkpoint was seen, its absence is an error
        self._health = health
        self._calls = BlockingCalls[str, bool]()
        self._reading = asyncio.Lock()

    async def refresh(self, seconds: float, *, force: bool = False) -> None:
        async with self._reading:
            started = time.monotonic()
            calls = {
                "checkpoint": partial(self.checkpoint.refresh, force=force),
                "isolation": partial(self.isolation.refresh, force=force),
            }
            self.take(await self._calls.run(calls, seconds), started)

    def take(self, results: Mapping[str, bool | Exception], started: float) -> None:
        """Reports how each read went."""
        self.read_at = started
        self.is_hung = any(isinstance(result, TimeoutError) for result in results.values())
        for name, file in (("checkpoint", self.checkpoint), ("isolation", self.isolation)):
            health, result = self._health[name], results[name]
            if isinstance(result, Exception):
                health.down(f"cannot read {file.path}: {reason(result)}")
            elif file.present:
                self._has_checkpoint |= name == "checkpoint"
                health.report(file.error)
            elif name == "checkpoint" and self._has_checkpoint:
                health.down(f"{file.path} was removed")
            else:
                file.value = None
                health.unused()
