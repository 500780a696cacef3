"""Follows the processes that an incident hurt until they end, and records what becomes of them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NoReturn

from reconciler.base import clock
from reconciler.base.threads import BlockingCalls
from reconciler.base.waiting import Wakeup, in_slices
from reconciler.core.processes import AffectedProcess
from reconciler.daemon.recovery import Recovery
from reconciler.incidents.incident import Ending, Incident
from reconciler.incidents.outages import is_run_of
from reconciler.incidents.processes import add_affected, drop_affected
from reconciler.incidents.recorder import key_of
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.state import TrackedContainer
from reconciler.sources import process
from reconciler.triggers.refusals import RefusalListener

POLL = 2.0
AT_ONCE = 10.0  # seconds after a repair


class AffectedFollower:
    def __init__(
        self,
        engine: Engine,
        refusals: RefusalListener,
        recovery: Recovery,
        on_news: Callable[[Incident], None],
        on_signals: Callable[[Incident], None],
    ) -> None:
        """Each callback takes an incident that lists only the processes of which there is news."""
        self._engine = engine
        self._refusals = refusals
        self._recovery = recovery
        self._on_news = on_news
        self._on_signals = on_signals
        self._added = Wakeup()
        self._started_at = clock.since_boot()
        # For each refused process, by its key, the incident that gets its news. It lists only that process.
        self._incidents: dict[TrackedContainer, dict[object, Incident]] = {}

    def add(self, tracked: TrackedContainer, incident: Incident) -> None:
        known = self._incidents.setdefault(tracked, {})
        for each in (each for each in incident.processes if each.refused_at and each.is_running):
            if each.key not in known or incident.ending == Ending.REPAIRED:
                known[each.key] = incident._replace(processes=(each,))
        self._added.set()

    def forget(self, tracked: TrackedContainer) -> None:
        self._incidents.pop(tracked, None)
        self._recovery.forget(tracked)

    async def run(self) -> NoReturn:
        proc, calls = self._engine.host.config.paths.proc, BlockingCalls[str, set[object]]()
        while True:
            await self._added.wait_at_most(POLL if self._incidents else None)
            followed = list(self._incidents)
            find_ended = partial(_ended, proc, [tracked.state.affected for tracked in followed])
            ended = await calls.run_one("processes", find_ended, self._engine.host.timeout())
            async for tracked in in_slices(followed):
                if ended and not isinstance(ended, Exception):
                    drop_affected(tracked, ended)
                await self._follow(tracked)

    async def _follow(self, tracked: TrackedContainer) -> None:
        if (known := self._incidents.get(tracked)) is None:
            return
        for key in known.keys() - {each.key for each in tracked.state.affected}:
            del known[key]
        stuck = [each for each in tracked.state.affected if each.is_certain and each.key in known]
        opened = [each for each in map(tracked.refusals.with_later_opens, stuck) if not each.is_certain]
        self._tell(tracked, known, opened, self._on_news)
        async for each in in_slices(stuck):
            self._refusals.await_open(tracked, each)

        refused = [
            p for p in tracked.state.affected if p.key in known and self._is_due(tracked, p, known[p.key])
        ]
        sent = await self._recovery.act(tracked, refused)
        self._tell(tracked, known, sent, self._on_news, self._on_signals)
        if not tracked.state.affected:
            self._incidents.pop(tracked, None)

    def _is_due(self, tracked: TrackedContainer, hurt: AffectedProcess, incident: Incident) -> bool:
        """If an earlier daemon saw the refusal, we cannot see the process recover, so we act only at once."""
        if incident.ending != Ending.REPAIRED or not is_run_of(incident.subject, tracked):
            return False
        is_fresh = incident.ended_at > max(self._started_at, clock.since_boot() - AT_ONCE)
        return is_fresh or bool(hurt.signals) or tracked.refusals.follows(hurt)

    def _tell(
        self,
        tracked: TrackedContainer,
        known: dict[object, Incident],
        changed: Sequence[AffectedProcess],
        *listeners: Callable[[Incident], None],
    ) -> None:
        if not changed:
            return
        add_affected(tracked, changed)
        news: dict[object, tuple[Incident, list[AffectedProcess]]] = {}
        for each in changed:
            incident = known[each.key]
            listed = incident.processes[0]._replace(has_gpu_open=each.has_gpu_open, signals=each.signals)
            news.setdefault(key_of(incident), (incident, []))[1].append(listed)
        for incident, processes in news.values():
            for listener in listeners:
                listener(incident._replace(processes=tuple(processes)))


def _ended(proc: str, groups: Iterable[Iterable[AffectedProcess]]) -> set[object]:
    running = (each for group in groups for each in group)
    return {each.key for each in running if process.has_exited(proc, each.pid, each.started_at)}
