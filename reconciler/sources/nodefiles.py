"""The kubelet's checkpoint and the list of isolated GPUs, which are read off the event loop.

The list is Alibaba ACK's unhealthyDevices.json, which keeps new pods off a GPU.
"""

import asyncio
import time
from collections.abc import Mapping
from functools import partial
from math import inf

from pydantic import ConfigDict

from reconciler.base.errors import UnreadableError, reason
from reconciler.base.files import MIB, Document, Items, WatchedFile, parse_json, read_edited, read_text
from reconciler.base.health import Health
from reconciler.base.threads import BlockingCalls
from reconciler.config import Paths
from reconciler.core import ids
from reconciler.core.inventory import Gpu, Inventory
from reconciler.sources import checkpoint

ISOLATION_LIMIT = MIB


class NodeFiles:
    def __init__(self, paths: Paths, health: Mapping[str, Health]) -> None:
        self.checkpoint = WatchedFile(
            paths.checkpoint, lambda path: checkpoint.parse(read_text(path, checkpoint.LIMIT))
        )
        self.isolation = WatchedFile(
            paths.unhealthy_devices, lambda path: parse_isolation(read_edited(path, ISOLATION_LIMIT))
        )
        self.read_at = -inf  # when the last finished read began
        self.is_hung = False
        self._has_checkpoint = False  # after a checkpoint was seen, its absence is an error
        self._health = health
        self._calls = BlockingCalls[str, bool]()
        self._reading = asyncio.Lock()

    async def refresh(self, seconds: float, *, force: bool) -> None:
        async with self._reading:
            started = time.monotonic()
            calls = {
                "checkpoint": partial(self.checkpoint.refresh, force=force),
                "isolation": partial(self.isolation.refresh, force=force),
            }
            self._take(await self._calls.run(calls, seconds), started)

    def _take(self, results: Mapping[str, bool | Exception], started: float) -> None:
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


class _Unhealthy(Document):
    model_config = ConfigDict(coerce_numbers_to_str=True, extra="allow")

    index: Items[str] | None = None
    uuid: Items[str] | None = None


def parse_isolation(text: str) -> frozenset[str]:
    """The ids listed. People write this file by hand, and empty it to end an isolation."""
    if not text.strip():
        return frozenset()
    listed = parse_json(_Unhealthy, text)
    # A misspelt key would otherwise read as "nothing is isolated_gpus".
    for key in listed.model_extra or ():
        if key.strip().lower() in _Unhealthy.model_fields or not listed.model_fields_set & {"index", "uuid"}:
            raise UnreadableError(f'the key {key[:40]!r} is not "index" or "uuid"')
    found = frozenset(filter(None, map(ids.normal, (listed.index or []) + (listed.uuid or []))))
    for device_id in sorted(found):
        if (
            not (device_id.isascii() and device_id.isdigit() and len(device_id) < 5)
            and device_id[:4] != "gpu-"
        ):
            raise UnreadableError(f"{device_id[:60]!r} is neither an index nor a GPU UUID")
    return found


def isolated_gpus(listed: frozenset[str], inventory: Inventory) -> tuple[Gpu, ...]:
    by_index = [inventory.by_index(int(device_id)) for device_id in listed if device_id.isdigit()]
    return tuple(gpu for gpu in inventory.gpus if gpu in by_index or inventory.uuid_of(gpu) in listed)
