"""Makes sure that only one daemon repairs a node.

With `defer_to_host`, this daemon stays on standby while another one repairs.
"""

import asyncio
import logging
import os
from collections.abc import Callable
from typing import NoReturn

from reconciler.cgroup.claims import Claim, Claims
from reconciler.daemon.waiting import Wakeup
from reconciler.sources.host import Host

POLL = 1.0

# While the unit runs, systemd keeps this link to the id of the invocation.
_SERVICE = "/run/systemd/units/invocation:gpu-cgroup-reconciler.service"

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
            self._claims.hold(Claim.HOST_OBSERVES if config.dry_run else Claim.HOST_REPAIRS)
        else:
            other = self._daemon_on_host()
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

    def _daemon_on_host(self) -> str:
        if self._claims.is_held_by_another(Claim.HOST_REPAIRS):
            return "the host's daemon"
        # A running service without a claim is still starting, or is from the first release.
        is_silent = self._is_service_running() and not self._claims.is_held_by_another(Claim.HOST_OBSERVES)
        return "the host's daemon" if is_silent else ""

    def _is_service_running(self) -> bool:
        """Whether the host's systemd service is running, and is not this process."""
        try:
            return os.readlink(self._host.config.paths.on_host(_SERVICE)) != os.environ.get("INVOCATION_ID")
        except OSError:
            return False

    async def run(self) -> NoReturn:
        while True:
            is_polling = self._host.config.kubernetes.defer_to_host or self._claims.own is None
            if not await self._checked.wait_at_most(POLL if is_polling else None):
                self.check()
                if self._host.standing_by_for:
                    self._on_poll()

    def close(self) -> None:
        self._claims.close()
