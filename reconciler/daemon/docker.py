"""Asks Docker about new containers, follows its events, and notices when it hangs."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from reconciler.base.errors import UnreadableError
from reconciler.daemon.waiting import RETRY, Backlog
from reconciler.reconcile import enquiries
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.tracked import Tracked


class DockerFollower:
    def __init__(self, engine: Engine, look: Callable[[Tracked], None]) -> None:
        self._engine = engine
        self._host = engine.host
        self._look = look
        self.backlog = Backlog()

    def consider(self, tracked: Tracked) -> None:
        if "docker" not in tracked.asked and enquiries.wants_docker(self._engine, tracked):
            self.backlog.add(tracked)

    async def catch_up(self) -> None:
        await enquiries.ask_docker(self._engine, self.backlog.take())

    async def answer(self) -> NoReturn:
        while True:
            pause = RETRY if self._host.trouble.get("docker") else self._host.config.sweep_interval
            # A hung dockerd keeps its event stream open, so only a question shows it.
            if not await self.backlog.rung(pause):
                await self._ping()
            await self.catch_up()

    async def listen(self) -> NoReturn:
        while True:
            if await self._ping():
                async for container_id in self._host.docker.events():
                    for tracked in self._engine.registry.with_id(container_id):
                        self._look(tracked)
                        if tracked.docker:
                            self.backlog.add(tracked)  # it may have a new name
                self._host.note("docker", "its event stream ended")
                self.backlog.set()
            await asyncio.sleep(RETRY)

    async def _ping(self) -> bool:
        host = self._host
        # A needless connection would start a socket-activated dockerd that was stopped on purpose.
        is_needed = "docker" in host.trouble and (not host.trouble["docker"] or self._undescribed())
        if not (is_needed or host.docker_runs):
            return False
        try:
            await host.docker.ping()
        except UnreadableError as error:
            host.note("docker", error)
            return False
        host.note("docker")
        self.backlog.add(*self._undescribed())
        return True

    def _undescribed(self) -> list[Tracked]:
        return [tracked for tracked in self._engine.registry if enquiries.wants_docker(self._engine, tracked)]
