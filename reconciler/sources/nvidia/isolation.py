"""Alibaba ACK's unhealthyDevices.json, which keeps new pods off a GPU."""

from pydantic import ConfigDict

from reconciler.base.errors import UnreadableError
from reconciler.base.files import MIB, Document, Items, parse_json
from reconciler.core import ids
from reconciler.core.inventory import Gpu, Inventory

LIMIT = MIB


class _Unhealthy(Document):
    model_config = ConfigDict(coerce_numbers_to_str=True, extra="allow")

    index: Items[str] | None = None
    uuid: Items[str] | None = None


def parse(text: str) -> frozenset[str]:
    """The ids listed. People write this file by hand, and empty it to end an isolation."""
    if not text.strip():
        return frozenset()
    listed = parse_json(_Unhealthy, text)
    # A misspelt key would otherwise read as "nothing is isolated".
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


def isolated(listed: frozenset[str], inventory: Inventory) -> tuple[Gpu, ...]:
    by_index = [inventory.by_index(int(device_id)) for device_id in listed if device_id.isdigit()]
    return tuple(gpu for gpu in inventory.gpus if gpu in by_index or inventory.uuid_of(gpu) in listed)
