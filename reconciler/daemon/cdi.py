"""Keeps the answer to whether this node can move to CDI, for the metrics."""

import os
import time
from contextlib import suppress
from functools import partial
from math import inf
from typing import NoReturn

from reconciler.base.threads import BlockingCalls
from reconciler.base.waiting import Wakeup
from reconciler.config import Paths
from reconciler.core.status import CdiReadiness
from reconciler.doctor import cdi, readiness
from reconciler.reconcile.engine import Engine
from reconciler.sources import cri

# Asking starts child processes. So it is done only after a change, or when the answer is this old.
LIFE, LIFE_IN_DOUBT = 3600.0, 600.0


class CdiFollower:
    def __init__(self, engine: Engine) -> None:
        self.due = Wakeup()
        self.readiness = CdiReadiness()
        self._engine = engine
        self._calls = BlockingCalls[str, object]()

    async def answer(self) -> NoReturn:
        engine, host = self._engine, self._engine.host
        known, expires_at = None, -inf
        while True:
            await self.due.wait_at_most(None)
            stamps = await self._calls.run_one("stamps", partial(_stamps, host.config.paths), host.timeout())
            starters = readiness.starters_on(host, engine.registry.states())
            current = starters, stamps, host.inventory, host.config, host.docker.health.is_down
            if isinstance(stamps, Exception) or (current == known and time.monotonic() < expires_at):
                continue
            self.readiness = await readiness.assess(engine, starters, await cdi.stale_specs(host))
            known, expires_at = current, time.monotonic() + (LIFE_IN_DOUBT if self.readiness.doubt else LIFE)


def _stamps(paths: Paths) -> list[tuple[str, int]]:
    """These change with a spec or a link, and when a runtime restarts after an upgrade or a new config."""
    sockets = map(paths.on_host, (*cri.SOCKETS, "/run/docker.pid"))
    found = []
    for path in (*cdi.files_in(paths.cdi), *sockets, f"{paths.dev}/char"):
        with suppress(OSError):
            found.append((path, os.stat(path).st_ctime_ns))
    return sorted(found)
