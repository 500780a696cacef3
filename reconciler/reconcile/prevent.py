"""Tells systemd about a container's devices, and says whether the next reload or update would take them."""

import asyncio
import logging
import os
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from math import inf
from typing import TypeVar

from reconciler.base.errors import GoneError, UnreadableError, reason
from reconciler.base.threads import in_thread
from reconciler.cgroup import shield
from reconciler.cgroup.filter import DeviceFilter
from reconciler.core import ids
from reconciler.core.devices import BLOCK, CHAR, Grant, Request
from reconciler.core.drift import MAX_NAMED
from reconciler.core.model import Container, Risk
from reconciler.core.policy import EMPTIED, Change, Policy, Unit
from reconciler.reconcile import judging, unitplan, updates
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.state import ContainerState, UnitState
from reconciler.reconcile.tracked import Tracked
from reconciler.reconcile.unitchange import UnitChanges
from reconciler.reconcile.unitplan import Review, UnitPlan
from reconciler.reconcile.updates import NotNowError
from reconciler.sources import podman, rewrites, versions
from reconciler.sources.nvidia import hostnodes
from reconciler.systemd.bus import RefusedError, Systemd

T = TypeVar("T")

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
            is_old_runc, runc_risk = await self._runtime_risk(tracked.state)
            risk = runc_risk or _risk_without_unit(tracked.state, knows_runtime=is_old_runc is not None)
            is_needed = _lives_on_our_grants(tracked.state) or risk.at_risk
            _keep(
                tracked,
                UnitState(risk, is_old_runc=is_old_runc, revision=revision, needs_reconciler=is_needed),
            )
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
        found = await _compute(state, partial(unitplan.review, state, policy, recorded, prevent=prevent))
        if found.was_reset:
            self._counts["resets"] += 1
            log.warning("its unit's device list was reset", extra=state.log_fields)
            _keep(tracked, tracked.state.unit._replace(protected=()))

        plan = await self._plan(tracked, state, policy, found)
        is_postponed = False
        if self._host.config.dry_run:
            plan = UnitPlan(None, plan.obstacle, plan.stale_entries or found.stale)
        else:
            try:
                guard = plan.change and await updates.guard_by_version(self._host, state)
                async with guard.locked_for_a_call() if guard else nullcontext():
                    plan, unit = await self._carry_out(tracked, state, unit, plan, found, recorded)
            except NotNowError:
                plan, is_postponed = plan._replace(change=None), True
        ours = found.ours
        if plan.change:
            policy = replace(policy, unit=unit)
            ours = {**ours, **dict(zip(plan.change.added, plan.change.prior, strict=True))}
            await self._engine.filters.use(tracked, partial(judging.note_unit, state, policy))

        is_old_runc, runc_risk = await self._runtime_risk(state, is_pinned=unit.has_pinned_program)
        risk, protected, listed_excess, needs_reconciler = await _compute(
            state, partial(unitplan.assess, state, policy, runc_risk, ours)
        )
        risk = risk._replace(obstacle=plan.obstacle if risk.at_risk else "")
        is_lifted = not policy.unit.filters
        revision = -1 if is_postponed else revision
        _keep(
            tracked,
            UnitState(
                risk,
                protected,
                listed_excess,
                plan.stale_entries,
                is_lifted,
                is_old_runc,
                revision,
                needs_reconciler,
            ),
        )
        return bool(plan.change) or is_postponed or is_lifted != state.unit.is_lifted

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

    async def _runtime_risk(
        self, state: ContainerState, *, is_pinned: bool = False
    ) -> tuple[bool | None, Risk | None]:
        """Whether its runtime is an old runc, and the risk from an update, which no unit can remove."""
        description = state.description
        if not description or not description.has_bundle:
            return None, None
        if (runtime := description.container.runtime) == "podman":
            return None, None if is_pinned else await self._podman_risk(state, description.container)
        if description.subgroup:
            return None, None  # only crun makes a subgroup
        is_in_spec = await _compute(state, partial(_is_all_in_spec, state))
        if is_in_spec and self._host.hierarchies[0].version != 1:
            return None, None
        try:
            version = await self._host.ask_runc_version(
                description.runtime_binary, docker=runtime == "docker"
            )
        except UnreadableError as error:
            return None, None if is_in_spec else Risk(None, str(error))
        is_old = versions.runc_rewrites_on_update(version) if version else None
        risk = Risk(True, f"runc {version} rewrites the device rules on every update")
        return is_old, risk if is_old and not is_in_spec else None

    async def _podman_risk(self, state: ContainerState, container: Container) -> Risk | None:
        if not podman.has_rules_to_apply(container.spec):
            return None
        # Podman remembers the devices from --device. NVIDIA's CDI specs give themselves away by this value.
        is_by_cdi = container.spec.env.get("NVIDIA_VISIBLE_DEVICES") == ids.VOID
        if not is_by_cdi and await _compute(state, partial(_is_all_in_spec, state)):
            return None
        if not podman.runs_on_crun(self._host.config.paths, container.id):
            return None
        try:
            version = await self._host.ask_podman_version()
        except UnreadableError as error:
            return Risk(None, str(error))
        if not version or not podman.rewrites_on_update(version):
            return None
        return Risk(True, f"in Podman {version}, `podman update` drops the devices from CDI or a hook")

    async def _plan(self, tracked: Tracked, state: ContainerState, policy: Policy, found: Review) -> UnitPlan:
        if not (found.wants_addition or found.stale):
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
        unit: Unit,
        plan: UnitPlan,
        found: Review,
        recorded: Mapping[Grant, int],
    ) -> tuple[UnitPlan, Unit]:
        """Returns the plan as it turned out, and the unit after it. Raises NotNowError."""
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
                return UnitPlan(None, str(error), found.stale and f"{found.stale}, but {error}"), unit
            if not after:
                await self._record(tracked, {}, set(change.added))
                raise NotNowError
            unit, gone = after, (gone | set(change.withdrawn)) - set(change.added)
        if gone:
            await self._record(tracked, {}, gone)
        return plan, unit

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


async def _compute(state: ContainerState, call: Callable[[], T]) -> T:
    return await in_thread(call) if state.result.is_large else call()


def _is_all_in_spec(state: ContainerState) -> bool:
    container = state.container
    return all(container and container.spec.allows(device.request) for device in state.goal.needed)


def _has_manager(state: ContainerState) -> bool:
    return bool(state.description and (state.description.manager or state.description.lxc_name))


def _lives_on_our_grants(state: ContainerState) -> bool:
    """Whether its manager's config leaves out devices that it needs, so that each start needs a repair."""
    return _has_manager(state) and state.result.has_listed_grants


def _risk_without_unit(state: ContainerState, *, knows_runtime: bool) -> Risk:
    if state.site.user:
        return Risk(False, "a rootless container has no device filter of its own to rewrite")
    if _has_manager(state):
        return Risk(False, "its manager writes its device rules, and no reload changes them")
    if state.result.losses and not knows_runtime and not _is_all_in_spec(state):
        return Risk(True, "the cgroup's owner has taken the devices away before")
    return Risk(False, "no systemd unit owns its cgroup")


def _unit_name(cgroup: str) -> str | None:
    """Only a cgroup right below slices is a unit of the system's manager."""
    *above, name = cgroup.lstrip("/").split("/")
    is_unit = name.endswith((".scope", ".service")) and all(part.endswith(".slice") for part in above)
    return name if is_unit and name.isascii() else None
