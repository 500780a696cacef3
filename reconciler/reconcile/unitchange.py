"""Sends one change to a unit, so that it denies nothing and does not overrule the unit's owner."""

import asyncio
from contextlib import ExitStack

from reconciler.base.errors import reason
from reconciler.cgroup import shield
from reconciler.core.policy import Change, Unit, crossing
from reconciler.systemd.bus import RefusedError, Systemd


class UnitChanges:
    def __init__(self, systemd: Systemd) -> None:
        self._systemd = systemd
        self._shields = shield.Shields()

    async def send(self, unit: Unit, change: Change, list_directory: str) -> Unit | None:
        """Returns the unit as read back, or None if the owner's change crossed ours, which is then undone.

        `list_directory` is the unit's v1 cgroup, if it has one. Raises UnreadableError.
        """
        systemd = self._systemd
        with ExitStack() as stack:
            try:
                if list_directory:
                    stack.enter_context(self._shields.over(list_directory))
            except OSError as error:
                raise RefusedError(
                    f"cannot keep systemd from denying every device: {reason(error)}"
                ) from error
            await systemd.allow(unit.name, change.entries, reset=False)
            # systemd has applied the list by the time that it answers another call.
            after = await systemd.unit(unit.name)
        if list_directory:
            await asyncio.sleep(shield.LINGERS)
            after = await systemd.unit(unit.name)
        if not after:
            return unit
        if (owners := crossing(unit, change, after)) is not None:
            await systemd.allow(unit.name, owners, reset=True)
            return None
        if list_directory and not after.is_same_as(change.applied_to(unit)):
            # The shield may have kept the owner from taking a device away, so have the list applied again.
            await systemd.set_policy(unit.name, after.policy)
        return after

    def close(self) -> None:
        self._shields.close()
