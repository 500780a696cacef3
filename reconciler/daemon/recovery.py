"""Ends the processes that were refused a GPU, in a container that has asked for that, so that they restart.

A process gets SIGTERM, and SIGKILL if it still runs after `restart_grace`. Each signal needs all of these:

- The kernel saw it refused in an incident that was repaired. For SIGTERM, it has not opened the device since.
- The container has opted in, and had all of its devices at its last check.
- The process is in the container's cgroup, is not paused, and has the start time of the one that was refused.
- The daemon is not in a dry run, and the operator has not forbidden restarts.

SIGTERM goes out at most ROUNDS_PER_HOUR times for one name, even if that container or the daemon restarts.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from signal import SIGKILL, SIGTERM, Signals
from typing import Any

from reconciler.base import capabilities, clock, counters
from reconciler.base.errors import UnreadableError, reason
from reconciler.base.threads import BlockingCalls
from reconciler.base.waiting import in_slices
from reconciler.core.processes import AffectedProcess, SentSignal
from reconciler.core.status import State
from reconciler.incidents import signals, store
from reconciler.incidents.incident import ContainerRef
from reconciler.incidents.outages import subject_of
from reconciler.incidents.search import unpaused_pids
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.state import TrackedContainer
from reconciler.sources import process
from reconciler.triggers.refusals import RefusalListener

ROUNDS_PER_HOUR = 3
HOUR = 3600.0

_AT_LIMIT = (
    f"its processes have been restarted {ROUNDS_PER_HOUR} times within an hour, so the others must wait"
)

log = logging.getLogger(__name__)


class Recovery:
    def __init__(
        self, engine: Engine, refusals: RefusalListener, on_obstacle: Callable[[TrackedContainer], None]
    ) -> None:
        """`on_obstacle` is called when a container's finding is out of date."""
        self._engine = engine
        self._refusals = refusals
        self._on_obstacle = on_obstacle
        self._can_signal = not capabilities.lacking("CAP_KILL")
        self._calls = BlockingCalls[object, Any]()
        self._rounds: dict[str, set[float]] = {}  # by the container's label, the times of SIGTERM
        self._held_back: dict[TrackedContainer, str] = {}  # with the reason

    @property
    def obstacle(self) -> str:
        """Why no process on this node is restarted, even outside a dry run."""
        if not self._engine.host.config.restart_processes:
            return "the config sets restart_processes = false"
        if self._refusals.obstacle:
            return f"there is no observer, because {self._refusals.obstacle}"
        return "" if self._can_signal else "the daemon runs without CAP_KILL"

    def consider(self, tracked: TrackedContainer) -> None:
        """Keeps the container's finding up to date. Call it after each check."""
        state, obstacle = tracked.state, ""
        if (container := state.container) and container.asks_for_restart and state.is_guarded:
            why = "" if self._engine.host.standing_by_for else self.obstacle or self._held_back.get(tracked)
            obstacle = f"the container asks for refused processes to be restarted, but {why}" if why else ""
        if obstacle != state.restart_obstacle:
            tracked.state = tracked.state._replace(restart_obstacle=obstacle)

    def forget(self, tracked: TrackedContainer) -> None:
        self._held_back.pop(tracked, None)

    def _may_signal(self, tracked: TrackedContainer) -> bool:
        container, status = tracked.state.container, tracked.state.status
        has_devices = status and status.state in (State.OK, State.REPAIRED)
        is_allowed = not (self.obstacle or self._engine.host.config.dry_run)
        is_asked = container and container.asks_for_restart and tracked in self._engine.registry
        return bool(has_devices and is_allowed and is_asked)

    async def act(
        self, tracked: TrackedContainer, refused: Sequence[AffectedProcess]
    ) -> list[AffectedProcess]:
        """Sends the signals that are due. Returns the processes that got one, with it as their last.

        `refused` has the running processes that the kernel saw refused before a repair.
        """
        sent: list[AffectedProcess] = []
        why = ""
        if refused and self._may_signal(tracked):
            subject, grace = subject_of(tracked.state), self._engine.host.config.restart_grace
            stuck = [each for each in refused if each.is_certain and not each.signals]
            if stuck and len(await self._recent_rounds(subject)) >= ROUNDS_PER_HOUR:
                stuck, why = [], _AT_LIMIT
            now = clock.since_boot()
            warned = (each for each in refused if each.signals and each.signals[-1].name == SIGTERM.name)
            overdue = [each for each in warned if now >= each.signals[-1].at + grace]
            for number, targets in ((SIGTERM, stuck), (SIGKILL, overdue)):
                why = await self._send(tracked, subject, number, targets, sent) or why
        if why != self._held_back.pop(tracked, ""):
            self._on_obstacle(tracked)
        if why:
            self._held_back[tracked] = why
        return sent

    async def _recent_rounds(self, subject: ContainerRef) -> set[float]:
        since, config = clock.since_boot() - HOUR, self._engine.host.config

        def read() -> set[float]:
            with suppress(UnreadableError), store.reading(config.paths.history) as reader:
                return reader.signalled_at(subject, SIGTERM.name)
            return set()

        self._rounds = {label: own for label, own in self._rounds.items() if max(own, default=0) > since}
        times = self._rounds.get(subject.label, set())
        if sum(at > since for at in times) < ROUNDS_PER_HOUR:  # another daemon may have sent more
            stored = await self._calls.run_one("history", read, config.source_timeout)
            times |= set() if isinstance(stored, Exception) else stored
        self._rounds[subject.label] = {at for at in times if at > since}
        return self._rounds[subject.label]

    async def _send(
        self,
        tracked: TrackedContainer,
        subject: ContainerRef,
        number: Signals,
        targets: Sequence[AffectedProcess],
        sent: list[AffectedProcess],
    ) -> str:
        """Adds to `sent`. Returns why a signal failed, if one did."""
        if not targets:
            return ""
        host, failure = self._engine.host, ""
        unfollowed = [
            each.pid for each in targets if number == SIGTERM and not tracked.refusals.follows(each)
        ]

        def find() -> set[int]:
            # Only a descriptor can show that one of those has recovered.
            holders = (pid for pid in unfollowed if any(process.open_nodes(host.config.paths.proc, [pid])))
            return unpaused_pids(host.hierarchies, subject).difference(holders)

        eligible = await self._calls.run_one(subject, find, host.timeout())
        if isinstance(eligible, Exception):
            return f"its processes cannot be listed: {reason(eligible)}"
        signal = SentSignal(number.name, clock.since_boot())
        async for each in in_slices(each for each in targets if each.pid in eligible):
            # Nothing waits between these tests and the signal.
            has_recovered = number == SIGTERM and not tracked.refusals.with_later_opens(each).is_certain
            try:
                if (
                    has_recovered
                    or not self._may_signal(tracked)
                    or not signals.send(host.config.paths.proc, each, number)
                ):
                    continue
            except OSError as error:
                failure = f"{number.name} cannot be sent to {each.label}: {reason(error)}"
                continue
            if number == SIGTERM:
                self._rounds.setdefault(subject.label, set()).add(signal.at)
            sent.append(each._replace(signals=(*each.signals, signal)))
            counters.SIGNALS.labels(number.name).inc()
            fields = {"signal": number.name, "pid": each.pid, "container_pid": each.container_pid}
            message = "sent %s to %s, which was refused a GPU"
            log.warning(message, number.name, each.label, extra=tracked.state.log_fields | fields)
        return failure
