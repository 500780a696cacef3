"""The first release's `Keeper`, `Scheduler`, `Bell` and `Backlog`."""

from collections import Counter
from collections.abc import Callable

from reconciler.config import Config
from reconciler.daemon import keeper, scheduler
from reconciler.daemon.waiting import Waitlist, Wakeup
from reconciler.reconcile.repair import Outcome
from reconciler.reconcile.tracked import Tracked
from reconciler.released.engine import Engine

NAPS = 4  # no longer used: nothing sleeps on the event loop


class Bell(Wakeup):
    async def rung(self, seconds: float | None) -> bool:
        return await self.wait_at_most(seconds)


class Backlog(Waitlist, Bell):
    pass


class Keeper(keeper.Keeper):
    def __init__(self, config: Config, counts: Counter[str], on_repair: Callable[[float], None]) -> None:
        super().__init__(config, counts, on_repair, Engine(config, records_dry_runs=True))


class Scheduler(scheduler.Scheduler):
    _engine: Engine

    def __init__(
        self, engine: Engine, counts: Counter[str], on_look: Callable[[Tracked, Outcome], None]
    ) -> None:
        super().__init__(engine, counts, on_look)
        engine.on_goal = self.request

    def look(self, tracked: Tracked) -> bool:
        """Adopts, checks and repairs now, or sets a timer. Returns whether it repaired."""
        if tracked in self._registry and not tracked.state.is_described:
            self._engine.adopt(tracked)
        if self._engine.filters.is_lent(tracked):
            self.request(tracked)
        elif tracked in self._registry and (
            not (pacing := self._watch(tracked)) or self._is_due(tracked, pacing)
        ):
            start = self._begin_check(tracked, pacing)
            outcome = self._engine.reconcile(tracked, write=start.write)
            if self._follow_up(tracked, start, outcome):
                self.request(tracked)
            return outcome.tried
        return False
