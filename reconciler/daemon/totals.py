"""Keeps the totals of each running container's incidents, for the metrics.

They come from the history, so that they outlast the daemon and include the repairs by `once`. Our own
incidents are added too, in case the history cannot be written.
"""

import asyncio
from collections.abc import Iterable, Mapping
from functools import partial
from typing import NamedTuple, NoReturn

from reconciler.base import clock
from reconciler.base.threads import BlockingCalls
from reconciler.base.waiting import Wakeup, in_slices
from reconciler.core import nodes
from reconciler.incidents import processes, store
from reconciler.incidents.incident import Incident
from reconciler.incidents.totals import Totals, added
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.state import ContainerState

GAP = 0.5  # between two reads of the history
AFTERLIFE = 300.0  # how long an exited container's totals wait for its last incident, and for a scrape

_Run = tuple[str, int]  # a container's id, and its cgroup's inode


class _Wanted(NamedTuple):
    gpus: int
    totals: Totals | None


class TotalsFollower:
    def __init__(self, engine: Engine) -> None:
        self.due = Wakeup()
        self._engine = engine
        self._calls = BlockingCalls[str, dict[_Run, Totals]]()
        self._started_at = clock.since_boot()
        self._own: list[Incident] = []
        self._totals: dict[_Run, Totals] = {}
        self._unscraped: set[_Run] = set()  # those that have changed since the last scrape
        self._exited_at: dict[_Run, float] = {}
        self._is_loaded = False

    def note(self, incidents: Iterable[Incident]) -> None:
        """An earlier daemon has counted the incidents that we only close."""
        this_boot = (each for each in incidents if each.subject.boot == processes.boot_id())
        self._own += (each for each in this_boot if each.found_at > self._started_at)
        self.due.set()

    def scrape(self) -> list[Totals] | None:
        """None until the history was read, because a start from zero would look like new incidents.

        A loss may end its container. That one is served once more, or nobody would ever hear of it.
        """
        unscraped, self._unscraped = self._unscraped, set()
        served = [totals for run, totals in self._totals.items() if run in unscraped or self._is_running(run)]
        return served if self._is_loaded else None

    async def answer(self) -> NoReturn:
        while True:
            await self.due.wait_at_most(None)
            await self.catch_up()
            await asyncio.sleep(GAP)

    async def catch_up(self) -> None:
        config, own, self._own = self._engine.host.config, self._own, []
        states = [tracked.state async for tracked in in_slices(self._engine.registry)]
        gpus = {_run_of(state): _gpus_of(state) for state in states if state.is_reported}
        wanted = {run: _Wanted(count, self._totals.get(run)) for run, count in gpus.items()}
        read = partial(_from_history, config.paths.history, wanted)
        found = await self._calls.run_one("history", read, config.source_timeout) if wanted else {}
        # The recorder reports a history that cannot be read.
        changed = {} if isinstance(found, Exception) else found
        async for incident in in_slices(own):
            run = incident.subject.id, incident.subject.inode
            changed[run] = added(changed.get(run) or self._totals.get(run), incident, gpus.get(run, 1))
        self._unscraped |= {run for run, totals in changed.items() if totals != self._totals.get(run)}
        self._totals |= changed
        self._is_loaded = True
        self._forget_exited()

    def _is_running(self, run: _Run) -> bool:
        tracked = self._engine.registry.at(self._totals[run].last.subject.cgroup)
        return bool(tracked and _run_of(tracked.state) == run)

    def _forget_exited(self) -> None:
        now = clock.since_boot()
        exited = {run: self._exited_at.get(run, now) for run in self._totals if not self._is_running(run)}
        self._exited_at = {run: at for run, at in exited.items() if at > now - AFTERLIFE}
        for run in exited.keys() - self._exited_at.keys():
            del self._totals[run]
            self._unscraped.discard(run)


def _run_of(state: ContainerState) -> _Run:
    return state.cgroup.key, state.cgroup.inode


def _gpus_of(state: ContainerState) -> int:
    return sum(nodes.is_gpu(nodes.DeviceNode(each.driver, each.minor)) for each in state.desired.needed)


def _from_history(directory: str, wanted: Mapping[_Run, _Wanted]) -> dict[_Run, Totals]:
    found = {}
    with store.reading(directory) as reader:
        for run, (gpus, totals) in wanted.items():
            since = totals.last.found_at if totals else 0.0
            for incident in reader.of_run(*run, processes.boot_id(), since):
                found[run] = totals = added(totals, incident, gpus)
    return found
