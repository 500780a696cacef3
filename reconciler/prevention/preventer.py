"""Tells systemd about a container's devices, and says whether the next reload or update would take them."""

import asyncio
import logging
import os
import stat
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf

from reconciler.base import clock, counters
from reconciler.base.errors import GoneError, UnreadableError, reason
from reconciler.base.threads import in_thread
from reconciler.cgroup.filter import DeviceFilter
from reconciler.core.devices import BLOCK, CHAR, Grant, Request
from reconciler.core.record import Loss
from reconciler.core.status import EMPTIED, LOST_BEFORE, Risk
from reconciler.prevention import risks, unitplan
from reconciler.prevention.change import UnitChanges, note_unit
from reconciler.prevention.policy import Policy
from reconciler.prevention.systemd import Systemd
from reconciler.prevention.unitplan import Review, UnitPlan
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.state import ContainerState, TrackedContainer, UnitState
from reconciler.reconcile.updates import NotNowError
from reconciler.sources import devicenodes
from reconciler.sources.unitfiles import has_systemd

AT_ONCE = 4  # more would make the event loop handle many answers between two repairs

log = logging.getLogger(__name__)


def has_unit_work(state: ContainerState) -> bool:
    unit, has_ours = state.unit, state.check.has_copies or state.check.has_unit_grants
    return bool(state.status and (state.is_guarded or has_ours or unit.stale_entries or unit.listed_excess))


class Preventer:
    def __init__(self, engine: Engine, is_quiet: Callable[[TrackedContainer], bool] = lambda _: True) -> None:
        self._engine = engine
        self._host = host = engine.host
        paths = host.config.paths
        private_socket = paths.on_host("/run/systemd/private")
        self.systemd = Systemd(paths.dbus_socket, private_socket, host.timeout(), host.health["systemd"])
        self._changes = UnitChanges(engine, self.systemd, is_quiet)

    @property
    def has_systemd(self) -> bool:
        paths = self._host.config.paths
        return os.path.exists(paths.dbus_socket) or has_systemd(paths)

    async def protect(
        self,
        containers: Iterable[TrackedContainer],
        request_check: Callable[[TrackedContainer], None] = lambda tracked: None,
        *,
        seconds: float = inf,
    ) -> list[TrackedContainer]:
        """Updates each one's `unit`. Those whose filter needs a new check are returned.

        They also go to `request_check` at once. `seconds` shortens the wait for each answer.
        """
        self.systemd.seconds = min(seconds, self._host.config.source_timeout)
        waiting = (tracked for tracked in list(containers) if has_unit_work(tracked.state))
        changed: list[TrackedContainer] = []
        is_bus_down = False

        async def work() -> None:
            nonlocal is_bus_down
            for tracked in waiting:
                try:
                    if is_bus_down and _unit_name(tracked.cgroup.path):
                        raise UnreadableError(self.systemd.health.reason)  # or each would wait for it in turn
                    if await self._protect_one(tracked):
                        changed.append(tracked)
                        request_check(tracked)
                except UnreadableError as error:
                    is_bus_down = self.systemd.health.is_down
                    _keep(tracked, tracked.state.unit._replace(risk=Risk(None, str(error)), revision=-1))
                except (GoneError, OSError):  # the next check of its filter reports this
                    _keep(tracked, tracked.state.unit._replace(revision=tracked.state.check.revision))
                except Exception as error:  # one container's fault must not end the others' protection
                    counters.FAILURES.inc()
                    risk = Risk(
                        None, f"assessing the risk failed with {type(error).__name__}: {reason(error)}"
                    )
                    log.error("%s", risk.reason, extra=tracked.state.log_fields)
                    _keep(tracked, UnitState(risk, revision=tracked.state.check.revision))
                await asyncio.sleep(0)

        try:
            await asyncio.gather(*(work() for _ in range(AT_ONCE)))
        finally:
            self._changes.close()
            self.systemd.rest()
        return changed

    async def hand_back(self, containers: Iterable[TrackedContainer]) -> list[TrackedContainer]:
        """Call this before exiting. Returns the containers whose repair it has undone.

        We may not add to an emptied list, so our copy of systemd's program would outlive us. It would go on
        denying whatever the owner allows next.
        """
        emptied = [t for t in containers if t.state.unit.risk.obstacle == EMPTIED]
        bridged = [t for t in emptied if t.state.check.has_copies and not self._host.config.dry_run]
        for tracked in bridged:
            with suppress(GoneError, UnreadableError, OSError):
                await self._engine.filters.use(tracked, DeviceFilter.hand_back)
                log.warning("the repair is undone: %s", EMPTIED, extra=tracked.state.log_fields)
        return bridged

    async def check_bus(self) -> None:
        self.systemd.seconds = self._host.config.source_timeout
        self.systemd.prefer_bus()
        with suppress(UnreadableError):  # its health says why
            await self.systemd.version(fresh=True)
        self.systemd.rest()

    async def _protect_one(self, tracked: TrackedContainer) -> bool:
        """Returns whether the container's filter needs a new check."""
        host, filters, revision = self._host, self._engine.filters, tracked.state.check.revision
        if not host.config.dry_run:
            self._changes.remove_leftovers(tracked)
        if not (policy := await self.policy(tracked)):
            forecast = await risks.without_unit(host, tracked)
            await self._keep_with_losses(tracked, forecast._replace(revision=revision), is_explained=False)
            return False
        recorded = await filters.use(tracked, lambda opened: opened.store.read().unit)
        # A restarted container's new unit has the old one's name.
        state, policy = tracked.state, replace(policy, inventory=host.inventory)
        if self._engine.descriptions.has_ended(tracked) or not state.container or not state.status:
            return True
        if await filters.use(tracked, partial(note_unit, state, policy)):
            _keep(tracked, tracked.state.unit._replace(revision=-1))
            return True
        found = await self._review(tracked, state, policy, recorded)
        had_omitted = bool(policy.omits(state.desired.needed))
        plan, is_postponed = await self._plan(tracked, state, policy, found), False
        if host.config.dry_run:
            plan = UnitPlan(None, plan.obstacle, plan.stale_entries or found.stale)
        else:
            if plan.change:
                _keep(tracked, tracked.state.unit._replace(settled_at=inf))
            try:
                plan, policy = await self._changes.carry_out(tracked, state, policy, plan, found)
            except NotNowError:
                plan, is_postponed = plan._replace(change=None), True
        ours, read_at = found.ours, clock.since_boot()
        if plan.change:
            ours = {**ours, **dict(zip(plan.change.added, plan.change.prior, strict=True))}
            await filters.use(tracked, partial(note_unit, state, policy))
        unsaved = self._changes.unsaved(policy, {*recorded, *ours})
        forecast = await risks.with_unit(host, tracked, state, policy, plan, ours, unsaved)
        forecast = forecast._replace(
            revision=-1 if is_postponed else revision,
            unsaved_in=self._engine.sweep if unsaved else None,
            settled_at=min(tracked.state.unit.settled_at, read_at),
        )
        await self._keep_with_losses(tracked, forecast, is_explained=had_omitted)
        return bool(plan.change) or is_postponed or forecast.is_lifted != state.unit.is_lifted

    async def _review(
        self, tracked: TrackedContainer, state: ContainerState, policy: Policy, recorded: Mapping[Grant, int]
    ) -> Review:
        review = partial(unitplan.review, state, policy, recorded, prevent=self._host.config.prevent)
        found = await risks.compute(state, review)
        if found.was_reset:
            counters.PREVENTION_RESETS.inc()
            log.warning("its unit's device list was reset", extra=state.log_fields)
            _keep(tracked, tracked.state.unit._replace(protected=()))
        if state.unit.unsaved_in != self._engine.sweep:  # each try rewrites the filter
            found = found._replace(unsaved=self._changes.unsaved(policy, recorded))
        return found

    async def _keep_with_losses(
        self, tracked: TrackedContainer, forecast: UnitState, *, is_explained: bool
    ) -> None:
        """A loss that happened outranks the forecast, unless the unit explains it."""
        losses, risk = tracked.state.check.losses, forecast.risk
        note = partial(
            risks.note_losses, is_new=losses > tracked.state.unit.losses, is_explained=is_explained
        )
        loss = await self._engine.filters.use(tracked, note)
        if loss == Loss.UNEXPLAINED and not risk.at_risk:
            risk = LOST_BEFORE
        needs_reconciler = bool(loss) or forecast.needs_reconciler
        _keep(tracked, forecast._replace(risk=risk, needs_reconciler=needs_reconciler, losses=losses))

    async def policy(self, tracked: TrackedContainer) -> Policy | None:
        """What its unit allows. None if it has no unit of its own. Raises UnreadableError."""
        name = _unit_name(tracked.cgroup.path)
        if not name or not self.has_systemd:
            return None
        unit = await self.systemd.unit(name)
        # systemd's path is longer when the hierarchy is mounted from below its root, as in kind.
        if not unit or not unit.cgroup.endswith(tracked.cgroup.path):
            return None
        return Policy(unit, await self.systemd.version(), self._host.inventory, self._node_at)

    async def _plan(
        self, tracked: TrackedContainer, state: ContainerState, policy: Policy, found: Review
    ) -> UnitPlan:
        if not (found.wants_addition or found.stale or found.unsaved):
            return UnitPlan(obstacle=found.obstacle)
        if state.sharers:
            return unitplan.blocked(found, "the container shares its unit with other containers")
        try:
            actual = await self._engine.filters.use(tracked, lambda opened: opened.read(state.desired))
            # Comparing every verdict takes milliseconds even for a small container.
            prevent = self._host.config.prevent
            return await in_thread(partial(unitplan.plan, state, policy, found, actual, prevent=prevent))
        except UnreadableError as error:
            return unitplan.blocked(found, f"the effect of changing the unit is unknown: {error}")

    def _node_at(self, path: str) -> Request | None:
        if not path.startswith("/dev/"):
            return None
        try:
            status = os.stat(devicenodes.named_by(self._host.config.paths, path))
        except OSError:
            return None
        kind = {stat.S_IFCHR: CHAR, stat.S_IFBLK: BLOCK}.get(stat.S_IFMT(status.st_mode))
        return Request(kind, os.major(status.st_rdev), os.minor(status.st_rdev)) if kind else None


def _keep(tracked: TrackedContainer, unit: UnitState) -> None:
    tracked.state = tracked.state._replace(unit=unit)


def _unit_name(cgroup: str) -> str | None:
    """Only a cgroup right below slices is a unit of the system's manager."""
    *above, name = cgroup.lstrip("/").split("/")
    is_unit = name.endswith((".scope", ".service")) and all(part.endswith(".slice") for part in above)
    return name if is_unit and name.isascii() else None
