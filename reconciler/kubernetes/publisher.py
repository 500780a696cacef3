"""The task that publishes incidents as Kubernetes Events. Repairs never wait for it."""

import asyncio
import logging
import random
import time
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NoReturn

from reconciler.base import counters
from reconciler.base.waiting import Backoff, Wakeup
from reconciler.incidents.incident import Incident
from reconciler.kubernetes import notices
from reconciler.kubernetes.delivery import deliver
from reconciler.kubernetes.outbox import Event, Outbox
from reconciler.sources.host import Host

BATCH, PER_SECOND = 10, 5  # client-go's limits for one client
RETRY = (1.0, 60.0)  # the first and the longest wait

log = logging.getLogger(__name__)


class EventPublisher:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._health = host.health["kubernetes"]
        self._outbox = Outbox(counters.DROPPED_EVENTS.inc)
        self._due = Wakeup()
        self._reconfigured = Wakeup()

    def note(self, begun: Sequence[Incident], ended: Sequence[Incident]) -> None:
        lost = (notices.lost(incident, is_dry_run=self._host.config.dry_run) for incident in begun)
        self._add(chain(lost, map(notices.restored, ended)))

    def note_signals(self, incident: Incident) -> None:
        self._add(notices.signalled(incident))

    def _add(self, found: Iterable[notices.Notice | None]) -> None:
        for notice in filter(None, found if self._host.config.kubernetes.events else ()):
            self._outbox.add(notice, time.monotonic())
            self._due.set()

    def reconfigure(self) -> None:
        self._reconfigured.set()
        self._due.set()

    async def run(self) -> NoReturn:
        backoff, checked = Backoff(*RETRY), None
        while True:
            self._reconfigured.clear()
            settings = self._host.config.kubernetes
            if not settings.events:
                self._outbox, checked = Outbox(counters.DROPPED_EVENTS.inc), None
                self._health.unused()
                await self._reconfigured.wait_at_most(None)
                continue

            events = self._outbox.due(time.monotonic(), BATCH)
            if not events and self._health.is_up and settings == checked:
                due_at = self._outbox.next_due_at()
                await self._due.wait_at_most(None if due_at is None else due_at - time.monotonic())
                continue

            retry_after, checked = await self._deliver(events), settings
            if self._health.is_up:
                backoff.reset()
                await asyncio.sleep(len(events) / PER_SECOND)
            else:
                # The jitter keeps all nodes from retrying at once after an API server outage.
                wait = max(backoff.next() * random.uniform(0.5, 1), min(retry_after, RETRY[1]))
                await self._reconfigured.wait_at_most(wait)

    async def _deliver(self, events: Sequence[Event]) -> float:
        """Sends the Events and updates the source's health. Returns the server's Retry-After, in seconds."""
        delivery = await deliver(self._host.config, events)
        self._outbox.settle(delivery, time.monotonic())
        counters.WRITTEN_EVENTS.inc(len(delivery.written))
        for event, why in delivery.rejected:
            pod = f"{event.notice.pod.namespace}/{event.notice.pod.name}"
            log.warning("a %s Event was dropped: %s", event.notice.reason, why, extra={"pod": pod})
        self._health.report(delivery.problem)
        return delivery.retry_after
