"""Tells systemd about a container's devices, and says whether the next reload or update would take them."""

import asyncio
import logging
import os
import stat
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from math import inf

from reconciler.base.errors import GoneError, UnreadableError, reason
from reconciler.base.threads import in_thread
from reconciler.cgroup import shield
from reconciler.cgroup.filter import DeviceFilter
from reconciler.core.devices import BLOCK, CHAR, Grant, Request
from reconciler.core.drift import MAX_NAMED
from reconciler.core.model import LOST_BEFORE, Risk
from reconciler.core.policy import EMPTIED, UNSAVED, Change, Entry, Policy, Unit
from reconciler.core.record import Loss
from reconciler.reconcile import judging, risks, unitplan, updates
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.risks import compute
from reconciler.reconcile.state import ContainerState, UnitState
from reconciler.reconcile.tracked import Tracked
from reconciler.reconcile.unitchange import UnitChanges
from reconciler.reconcile.unitplan import Review, UnitPlan
from reconciler.reconcile.updates import NotNowError
from reconciler.sources import rewrites, unitfiles
from reconciler.sources.nvidia import hostnodes
from reconciler.systemd.bus import RefusedError, Systemd

AT_ONCE = 4  # more would make the event loop handle many answers between two repairs

log = logging.getLogger(__name__)


def has_unit_work(state: ContainerState) -> bool:
    result, unit = state.result, state.unit
    has_ours = result.has_copies or result.has_unit_grants
    return bool(state.status and (state.is_guarded or has_ours or unit.stale_entries or unit.listed_excess))


class Preventer:
    def __init__(
        self,
        engine: Engine,
        counts: Counter[str] | None = None,
        is_quiet: Callable[[Tracked], bool] = lambda _: True,
    ) -> None:
        self._engine = engine
        self._host = host = engine.host
        paths, health = host.config.paths, host.health["systemd"]
        private_socket = paths.on_host("/run/systemd/private")
        self.systemd = Systemd(paths.dbus_socket, host.config.source_timeout, health, private_socket)
        self._changes = UnitChanges(self.systemd)
        self._counts = Counter[str]() if counts is None else counts
        self._is_quiet = is_quiet

    @property
    def has_systemd(self) -> bool:
        paths = self._host.config.paths
        return os.path.exists(paths.dbus_socket) or rewrites.has_systemd(paths)

    async def protect(
        self,
        containers: Iterable[Tracked],
        look: Callable[[Tracked], None] = lambda tracked: None,
        *,
        seconds: float = inf,
    ) -> list[Tracked]:
        """Updates each one's `unit`. Those whose filter needs a new check go to `look`, and are returned.

        `seconds` shortens the wait for each answer.
        """
        self.systemd.seconds = min(seconds, self._host.config.source_timeout)
        waiting = (tracked for tracked in list(containers) if has_unit_work(tracked.state))
        changed: list[Tracked] = []
        is_bus_down = False

        async def work() -> None:
            nonlocal is_bus_down
            for tracked in waiting:
                try:
                    if is_bus_down and _unit_name(tracked.site.cgroup):
                        raise UnreadableError(self.systemd.health.reason)  # or each would wait for it in turn
                    if await self._protect_one(tracked):
                        changed.append(tracked)
                        look(tracked)
                except UnreadableError as error:
                    is_bus_down = self.systemd.health.is_down
                    _keep(tracked, tracked.state.unit._replace(risk=Risk(None, str(error)), revision=-1))
                except (GoneError, OSError):  # the next check of its filter reports this
                    _keep(tracked, tracked.state.unit._replace(revision=tracked.state.result.revision))
                except Exception as error:  # one container's fault must not end the others' protection
                    self._counts["failures"] += 1
                    risk = Risk(
                        None, f"assessing the risk failed with {type(error).__name__}: {reason(error)}"
                    )
                    log.error("%s", risk.reason, extra=tracked.state.log_fields)
                    _keep(tracked, UnitState(risk, revision=tracked.state.result.revision))
                await asyncio.sleep(0)

        try:
            await asyncio.gather(*(work() for _ in range(AT_ONCE)))
        finally:
            self._changes.close()
            self.systemd.rest()
        return changed

    async def hand_back(self, containers: Iterable[Tracked]) -> list[Tracked]:
        """Call this before exiting. Returns the containers whose repair it has undone.

        We may not add to an emptied list, so our copy of systemd's program would outlive us. It would go on
        denying whatever the owner allows next.
        """
        emptied = [t for t in containers if t.state.unit.risk.obstacle == EMPTIED]
        bridged = [t for t in emptied if t.state.result.has_copies and not self._host.config.dry_run]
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

    async def _protect_one(self, tracked: Tracked) -> bool:
        """Returns whether the container's filter needs a new check."""
        revision = tracked.state.result.revision
        if (directory := self._list_directory(tracked)) and not self._host.config.dry_run:
            shield.remove_leftovers(directory)
        unit = await self._own_unit(tracked)
        if not unit:
            update = await risks.of_update(self._host, tracked.state)
            risk, is_needed = risks.without_unit(tracked.state, update)
            forecast = UnitState(
                risk, is_old_runc=update.is_old_runc, revision=revision, needs_reconciler=is_needed
            )
            await self._keep_with_losses(tracked, forecast, is_explained=False)
            return False
        version = await self.systemd.version()
        recorded = await self._engine.filters.use(tracked, lambda opened: opened.ledger.read().unit)
        # A restarted container's new unit has the old one's name.
        state = tracked.state
        if self._engine.has_ended(tracked) or not state.container or not state.status:
            return True
        policy = Policy(unit, version, self._host.inventory, self._node_at)
        if await self._engine.filters.use(tracked, partial(judging.note_unit, state, policy)):
            _keep(tracked, tracked.state.unit._replace(revision=-1))
            return True
        prevent = self._host.config.prevent
        found = await compute(state, partial(unitplan.review, state, policy, recorded, prevent=prevent))
        if found.was_reset:
            self._counts["resets"] += 1
            log.warning("its unit's device list was reset", extra=state.log_fields)
            _keep(tracked, tracked.state.unit._replace(protected=()))
        if state.unit.unsaved_in != self._engine.sweep:  # each try rewrites the filter
            found = found._replace(unsaved=self._unsaved(policy, recorded))
        had_omitted = bool(policy.omits(state.goal.needed))

        plan = await self._plan(tracked, state, policy, found)
        is_postponed = False
        if self._host.config.dry_run:
            plan = UnitPlan(None, plan.obstacle, plan.stale_entries or found.stale)
        else:
            try:
                guard = plan.change and await updates.guard_by_version(self._host, state)
                async with guard.locked_for_a_call() if guard else nullcontext():
                    plan, policy = await self._carry_out(tracked, state, policy, plan, found, recorded)
            except NotNowError:
                plan, is_postponed = plan._replace(change=None), True
        ours = found.ours
        if plan.change:
            ours = {**ours, **dict(zip(plan.change.added, plan.change.prior, strict=True))}
            await self._engine.filters.use(tracked, partial(judging.note_unit, state, policy))

        forecast = await self._assess(state, policy, plan, ours, self._unsaved(policy, {*recorded, *ours}))
        forecast = forecast._replace(revision=-1 if is_postponed else revision)
        await self._keep_with_losses(tracked, forecast, is_explained=had_omitted)
        return bool(plan.change) or is_postponed or forecast.is_lifted != state.unit.is_lifted

    async def _assess(
        self,
        state: ContainerState,
        policy: Policy,
        plan: UnitPlan,
        ours: Mapping[Grant, int],
        unsaved: tuple[Entry, ...],
    ) -> UnitState:
        update = await risks.of_update(self._host, state, is_pinned=policy.unit.has_pinned_program)
        risk, protected, listed_excess, needs_reconciler = await compute(
            state, partial(unitplan.assess, state, policy, update.risk, ours)
        )
        if needs_reconciler is False and policy.unit.filters:
            needs_reconciler = await risks.was_left_out_of_unit(self._host, state, policy.version)
        risk = risk._replace(obstacle=plan.obstacle if risk.at_risk else "")
        stale_entries = plan.stale_entries
        if any(access == "rwm" for _, access in unsaved):
            risk = Risk(True, "the next reload removes its devices from its systemd scope", UNSAVED)
        elif unsaved:
            stale_entries = f"the next reload brings back a grant that the reconciler has ended: {UNSAVED}"
        return UnitState(
            risk,
            protected,
            listed_excess,
            stale_entries,
            is_lifted=not policy.unit.filters,
            is_old_runc=update.is_old_runc,
            needs_reconciler=needs_reconciler,
            unsaved_in=self._engine.sweep if unsaved else None,
        )

    async def _keep_with_losses(self, tracked: Tracked, forecast: UnitState, *, is_explained: bool) -> None:
        """A loss that happened outranks the forecast, unless the unit explains it."""
        losses, risk = tracked.state.result.losses, forecast.risk
        note = partial(
            risks.note_losses, is_new=losses > tracked.state.unit.losses, is_explained=is_explained
        )
        loss = await self._engine.filters.use(tracked, note)
        if loss == Loss.UNEXPLAINED and not risk.at_risk:
            risk = LOST_BEFORE
        needs_reconciler = bool(loss) or forecast.needs_reconciler
        _keep(tracked, forecast._replace(risk=risk, needs_reconciler=needs_reconciler, losses=losses))

    def _unsaved(self, policy: Policy, ours: Collection[Grant]) -> tuple[Entry, ...]:
        saved = unitfiles.saved_entries(self._host.config.paths, policy.unit.name) if ours else None
        return () if saved is None else policy.unsaved(saved, ours)

    async def policy(self, tracked: Tracked) -> Policy | None:
        """What its unit allows. None if it has no unit of its own. Raises UnreadableError."""
        unit = await self._own_unit(tracked)
        return unit and Policy(unit, await self.systemd.version(), self._host.inventory, self._node_at)

    async def _own_unit(self, tracked: Tracked) -> Unit | None:
        name = _unit_name(tracked.site.cgroup)
        if not name or not self.has_systemd:
            return None
        unit = await self.systemd.unit(name)
        # systemd's path is longer when the hierarchy is mounted from below its root, as in kind.
        return unit if unit and unit.cgroup.endswith(tracked.site.cgroup) else None

    async def _plan(self, tracked: Tracked, state: ContainerState, policy: Policy, found: Review) -> UnitPlan:
        if not (found.wants_addition or found.stale or found.unsaved):
            return UnitPlan(obstacle=found.obstacle)
        if state.tenants:
            return unitplan.blocked(found, "the container shares its unit with other containers")
        try:
            actual = await self._engine.filters.use(tracked, lambda opened: opened.read(state.goal))
            # Comparing every verdict takes milliseconds even for a small container.
            prevent = self._host.config.prevent
            return await in_thread(partial(unitplan.plan, state, policy, found, actual, prevent=prevent))
        except UnreadableError as error:
            return unitplan.blocked(found, f"the effect of changing the unit is unknown: {error}")

    async def _carry_out(
        self,
        tracked: Tracked,
        state: ContainerState,
        policy: Policy,
        plan: UnitPlan,
        found: Review,
        recorded: Mapping[Grant, int],
    ) -> tuple[UnitPlan, Policy]:
        """Returns the plan as it turned out, and the unit after it. Raises NotNowError."""
        unit = policy.unit
        # Forget our entries that are gone: if one comes back, another program has added it.
        gone = recorded.keys() - found.ours.keys() - set(state.goal.grants)
        if change := plan.change:
            # systemd cannot make a change depend on the old list, so we read it again as late as we can.
            # That is before the record, which would otherwise claim an entry that the owner has just added.
            if not unit.is_same_as(await self.systemd.unit(unit.name)):
                raise NotNowError
            self._check_current(tracked, state)
            await self._record(tracked, dict(zip(change.added, change.prior, strict=True)), frozenset())
            self._check_current(tracked, state)
            try:
                after = await self._send(tracked, state, unit, change)
            except RefusedError as error:
                await self._record(tracked, {}, set(change.added) - found.ours.keys())
                return UnitPlan(None, str(error), found.stale and f"{found.stale}, but {error}"), policy
            if not after:
                await self._record(tracked, {}, set(change.added))
                raise NotNowError
            policy, gone = replace(policy, unit=after), (gone | set(change.withdrawn)) - set(change.added)
        # An entry whose end was not saved comes back with the next reload, and is then still ours.
        if gone and not self._unsaved(policy, gone):
            await self._record(tracked, {}, gone)
        return plan, policy

    def _check_current(self, tracked: Tracked, state: ContainerState) -> None:
        """Raises NotNowError unless its goal and its filter are still those that the plan was made for."""
        inputs = state.result.inputs
        is_same = tracked.state.result.revision == state.result.revision
        is_same = is_same and not (tracked.state.result.unfinished or tracked.state.result.needs_description)
        if not (is_same and inputs and self._engine.still_holds(tracked, inputs) and self._is_quiet(tracked)):
            self._host.refresh_majors()
            raise NotNowError

    async def _record(self, tracked: Tracked, added: Mapping[Grant, int], gone: Set[Grant]) -> None:
        await self._engine.filters.use(
            tracked, lambda opened: opened.ledger.change_grants("unit", added, gone)
        )

    async def _send(self, tracked: Tracked, state: ContainerState, unit: Unit, change: Change) -> Unit | None:
        """Returns the unit as read back, or None if the change was taken back."""
        try:
            after = await self._changes.send(unit, change, self._list_directory(tracked))
        except UnreadableError:
            self._counts["preventions failed"] += 1
            raise
        if not after:
            log.info(
                "its unit's owner changed it at the same time, so our change is undone",
                extra=state.log_fields,
            )
            return None
        self._counts["preventions"] += 1
        fields = state.log_fields | {"evidence": state.entitlement.evidence}
        if change.withdrawn:
            rules = ", ".join(str(grant.rule) for grant in change.withdrawn[:MAX_NAMED])
            log.info(
                "withdrew stale devices from its unit",
                extra=fields | {"devices": rules, "result": "withdrawn"},
            )
        else:
            paths = " ".join(path for path, _ in change.entries[:MAX_NAMED])
            log.info(
                "added its devices to its unit", extra=fields | {"devices": paths, "result": "prevented"}
            )
        return after

    def _list_directory(self, tracked: Tracked) -> str:
        """The directory of its v1 cgroup. Empty on v2."""
        hierarchy = self._host.hierarchies[0]
        return hierarchy.directory(tracked.site.cgroup) if hierarchy.version == 1 else ""

    def _node_at(self, path: str) -> Request | None:
        if not path.startswith("/dev/"):
            return None
        try:
            status = os.stat(hostnodes.named_by(self._host.config.paths, path))
        except OSError:
            return None
        kind = {stat.S_IFCHR: CHAR, stat.S_IFBLK: BLOCK}.get(stat.S_IFMT(status.st_mode))
        return Request(kind, os.major(status.st_rdev), os.minor(status.st_rdev)) if kind else None


def _keep(tracked: Tracked, unit: UnitState) -> None:
    tracked.state = tracked.state._replace(unit=unit)


def _unit_name(cgroup: str) -> str | None:
    """Only a cgroup right below slices is a unit of the system's manager."""
    *above, name = cgroup.lstrip("/").split("/")
    is_unit = name.endswith((".scope", ".service")) and all(part.endswith(".slice") for part in above)
    return name if is_unit and name.isascii() else None
