"""Makes sure that only one daemon repairs a node.

With `defer_to_host`, this daemon stays on standby while another one repairs.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import NoReturn

from reconciler.cgroup.claims import Claim, Claims
from reconciler.daemon.waiting import Wakeup
from reconciler.sources.host import Host

POLL = 1.0


log = logging.getLogger(__name__)


class Standby:
    def __init__(self, host: Host, on_change: Callable[[], None], on_poll: Callable[[], None]) -> None:
        """`on_poll` is called about once a second during standby."""
        self.is_working, self.is_standing_by = asyncio.Event(), asyncio.Event()
        self._host = host
        self._on_change = on_change
        self._on_poll = on_poll
        self._claims = Claims(host.hierarchies[0])
        self._checked = Wakeup()

    def check(self) -> None:
        """Publishes this daemon's role, and decides whether to go on standby. It never blocks."""
        config, other = self._host.own_config, ""
        if not config.kubernetes.defer_to_host:
            self._claims.hold(None if config.dry_run else Claim.HOST_REPAIRS)
        else:
            other = "the host's daemon" if self._claims.is_held_by_another(Claim.HOST_REPAIRS) else ""
            # Claim first and check second, so that two pods that start together do not both repair.
            self._claims.hold(None if other or config.dry_run else Claim.POD_REPAIRS)
            if not other and self._claims.is_held_by_another(Claim.POD_REPAIRS):
                other = "another pod"
        if other != self._host.standing_by_for:
            if not other:  # entering standby is a finding, which the next sweep logs
                log.info(
                    "taking over this node, because %s has stopped repairing it", self._host.standing_by_for
                )
            self._host.stand_by_for(other)
            self._on_change()
        (self.is_standing_by if other else self.is_working).set()
        (self.is_working if other else self.is_standing_by).clear()
        self._checked.set()

    async def run(self) -> NoReturn:
        while True:
            config = self._host.own_config
            is_polling = config.kubernetes.defer_to_host or not (
                config.dry_run or self._claims.own is not None
            )
            if not await self._checked.wait_at_most(POLL if is_polling else None):
                self.check()
                if self._host.standing_by_for:
                    self._on_poll()

    def close(self) -> None:
        self._claims.close()
