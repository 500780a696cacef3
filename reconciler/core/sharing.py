"""Finds the pods that hold the same GPU although the device plugin shares none of it. Pure.

A kubelet that has lost its checkpoint allocates the GPUs of running pods again.
"""

from collections.abc import Iterable, Iterator, Sequence, Set
from typing import NamedTuple

from reconciler.base.text import first_of
from reconciler.core import ids
from reconciler.core.findings import Code, Finding
from reconciler.core.model import Allocation, Container
from reconciler.core.requests import asked_of_hook

_MAX_NAMED = 4


class Holder(NamedTuple):
    """A container in a pod that is expected to have a GPU."""

    container: Container
    allocations: Sequence[Allocation]
    given_up: Set[str]  # the UUIDs of its GPUs that are released and closed

    @property
    def device_ids(self) -> set[str]:
        """If its entry was lost before we saw it, the UUIDs that it was started with stand in for it."""
        if not self.allocations:
            return set(filter(ids.is_uuid, asked_of_hook(self.container)))
        return {device_id for allocation in self.allocations for device_id in allocation.device_ids}


def findings(holders: Iterable[Holder], exclusive_ids: Set[str]) -> Iterator[Finding]:
    by_id: dict[str, list[Holder]] = {}
    for holder in holders:
        for device_id in (holder.device_ids & exclusive_ids) - {ids.TEGRA, *holder.given_up}:
            by_id.setdefault(device_id, []).append(holder)
    for device_id, sharers in sorted(by_id.items()):
        if not any(each.allocations for each in sharers):
            continue
        name = device_id[:3].upper() + device_id[3:] if ids.is_uuid(device_id) else f"GPU {device_id}"
        labels = sorted((each.container.label, _uid(each.container)) for each in sharers)
        for own, own_uid in ((each.container, _uid(each.container)) for each in sharers):
            # The containers of one pod may share: an init container passes its GPU on.
            if others := [label for label, uid in labels if uid != own_uid]:
                message = f"{own.label}: {name} is also held by {first_of(others, _MAX_NAMED)}"
                yield Code.GPU_SHARED(message)._replace(container=own.id)


def _uid(container: Container) -> str:
    return container.pod.uid if container.pod else ""
