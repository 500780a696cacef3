"""Asks Docker about new containers, follows its events, and notices when it hangs."""

import asyncio
import time
from collections.abc import Callable
from math import inf
from typing import NoReturn

from reconciler.base.errors import UnreadableError
from reconciler.base.waiting import RETRY, Waitlist, give_way, in_slices
from reconciler.reconcile import lookups
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.state import TrackedContainer

# A dockerd that went away is usually restarting, so at first we retry more often.
QUICK_RETRY, RESTART_TIME = 0.1, 60.0


class DockerFollower:
    def __init__(self, engine: Engine, request_check: Callable[[TrackedContainer], None]) -> None:
        self.backlog = Waitlist[TrackedContainer]()
        self._engine = engine
        self._host = engine.host
        self._health = engine.host.docker.health
        self._request_check = request_check
        self._asking: dict[TrackedContainer, bool] = {}  # requests under way; True means ask again afterwards
        self._unanswered: set[TrackedContainer] = set()
        self._made_at = time.time()

    def consider(self, tracked: TrackedContainer) -> None:
        is_new = not tracked.state.answers.has_asked_docker and tracked not in self._asking
        if is_new and lookups.wants_docker(self._engine, tracked):
            self.backlog.add(tracked)
            if lookups.anticipate(self._engine, tracked):
                self._request_check(tracked)

    def forget(self, tracked: TrackedContainer) -> None:
        self.backlog.waiting.discard(tracked)
        self._unanswered.discard(tracked)

    async def catch_up(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            await self._ask_for_backlog(tasks)

    async def answer(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            while True:
                is_troubled = self._health.is_down or self._unanswered
                # A hung dockerd keeps its event stream open, so only a request shows that it hangs.
                if not await self.backlog.wait_at_most(
                    RETRY if is_troubled else self._host.config.sweep_interval
                ):
                    await self._ping()
                await self._ask_for_backlog(tasks)

    async def _ask_for_backlog(self, tasks: asyncio.TaskGroup) -> None:
        """Each container has a task of its own, since dockerd can hang on one and answer for the rest."""
        for tracked in self.backlog.take():
            is_asking = self._asking[tracked] = tracked in self._asking
            if not is_asking:
                tasks.create_task(self._inspect(tracked))
                await give_way()

    async def _inspect(self, tracked: TrackedContainer) -> None:
        try:
            has_answered = await lookups.inspect(self._engine, tracked)
        finally:
            is_due_again = self._asking.pop(tracked)
        if tracked not in self._engine.registry:
            return
        self._request_check(tracked)
        self._unanswered.discard(tracked)
        if not has_answered:
            self._unanswered.add(tracked)
            self.backlog.set()
        elif is_due_again:
            self.backlog.add(tracked)

    async def listen(self) -> NoReturn:
        lost_at = -inf
        while True:
            # The first stream begins before our first request, so that we miss no rename between the two.
            since, started = time.time() if lost_at > -inf else self._made_at, time.monotonic()
            if not await self._ping():
                await asyncio.sleep(QUICK_RETRY if started - lost_at < RESTART_TIME else RETRY)
                continue
            if lost_at > -inf:
                # Any of them may have been renamed while there was no stream.
                self.backlog.add(
                    *[t async for t in in_slices(self._engine.registry) if t.state.answers.docker]
                )
            async for container_id in self._host.docker.events(since):
                for tracked in self._engine.registry.with_id(container_id):
                    self._request_check(tracked)
                    if tracked.state.answers.docker or tracked in self._asking:
                        self.backlog.add(tracked)  # it may have a new name
            lost_at = time.monotonic()
            self.backlog.set()
            await asyncio.sleep(max(QUICK_RETRY, started + RETRY - lost_at))

    async def _ping(self) -> bool:
        # A needless connection would start a socket-activated dockerd that was stopped on purpose.
        lacks_facts = any(not tracked.state.answers.docker for tracked in self._unanswered)
        if not (self._health.is_up or lacks_facts or self._host.docker.is_running):
            return False
        try:
            await self._host.docker.ping()
        except UnreadableError:
            return False
        self.backlog.add(*self._unanswered.difference(self._asking))
        return True
