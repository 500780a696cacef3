"""Tells systemd about a container's devices, and says whether the next reload or update would take them."""

import asyncio
import logging
import os
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import replace

from reconciler.base.errors import GoneError, UnreadableError
from reconciler.cgroup.filter import Actual
from reconciler.core.devices import BLOCK, CHAR, Device, Grant, Request
from reconciler.core.drift import MOST_NAMED
from reconciler.core.model import Risk, Spec
from reconciler.core.policy import Change, ObstacleError, Policy
from reconciler.output import logs
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.tracked import Tracked
from reconciler.sources import versions
from reconciler.systemd.bus import RefusedError, Systemd, Unit

log = logging.getLogger(__name__)


class Preventer:
    def __init__(
        self,
        engine: Engine,
        counts: Counter[str] | None = None,
        is_quiet: Callable[[Tracked], bool] = lambda _: True,
    ) -> None:
        self._engine = engine
        self._host = engine.host
        self.systemd = Systemd(self._host.config.paths.dbus_socket, self._host.config.source_timeout)
        self._counts = Counter[str]() if counts is None else counts
        self._is_quiet = is_quiet

    @property
    def has_systemd(self) -> bool:
        paths = self._host.config.paths
        return os.path.exists(paths.dbus_socket) or os.path.isdir(paths.on_host("/run/systemd/system"))

    async def protect(self, containers: Iterable[Tracked]) -> list[Tracked]:
        """Sets each one's `risk`. Returns those whose filter deserves another look."""
        chosen = list(containers)
        errors: list[UnreadableError] = []

        async def attend(tracked: Tracked) -> bool:
            tracked.risk_is_stale = False
            try:
                return bool(tracked.status) and await self._attend(tracked)
            except UnreadableError as error:
                errors.append(error)
                tracked.risk, tracked.risk_is_stale = Risk(None, str(error)), True
            except (GoneError, OSError):
                pass  # the next look at its filter reports this
            return False

        changed = await asyncio.gather(*map(attend, chosen))
        if errors:
            self._host.note("systemd", errors[0])
        return [tracked for tracked, did in zip(chosen, changed, strict=True) if did]

    async def check_bus(self) -> None:
        try:
            await self.systemd.version(fresh=True)
            self._host.note("systemd")
        except UnreadableError as error:
            self._host.note("systemd", error)

    async def _attend(self, tracked: Tracked) -> bool:
        tracked.stale_entries, tracked.listed_excess = "", ()
        if not (tracked.is_guarded or tracked.has_copies or tracked.memory.record.unit):
            return False
        unit = await self._own_unit(tracked)
        update_risk = await self._update_risk(tracked, has_unit=bool(unit))
        if not unit:
            tracked.risk = update_risk or Risk(False, "no systemd unit owns its cgroup")
            return False
        policy = Policy(unit, await self.systemd.version(), self._host.inventory, self._node_at)
        if policy.omits(set(tracked.protected).intersection(tracked.goal.needed)):
            self._counts["resets"] += 1
            log.warning("its unit's device list was reset", extra=logs.about(tracked))
        tracked.protected = ()

        changed, obstacle = await self._tell(tracked, policy)
        if changed:
            unit = await self._own_unit(tracked) or unit
            policy = replace(policy, unit=unit)
        tracked.listed_excess = _listed_excess(tracked, policy)
        risk = self._risk(tracked, policy, update_risk)
        tracked.risk = risk._replace(obstacle=obstacle if risk.at_risk else "")
        tracked.protected = () if policy.omits(tracked.goal.needed) else tracked.goal.needed
        if tracked.goal.systemd_lifted == unit.filters:
            tracked.goal, changed = replace(tracked.goal, systemd_lifted=not unit.filters), True
        return changed

    async def _own_unit(self, tracked: Tracked) -> Unit | None:
        name = _unit_name(tracked.site.cgroup)
        if not name or not self.has_systemd:
            return None
        unit = await self.systemd.unit(name)
        self._host.note("systemd")
        # systemd's path is longer when the hierarchy is mounted from below its root, as in kind.
        return unit if unit and unit.cgroup.endswith(tracked.site.cgroup) else None

    async def _update_risk(self, tracked: Tracked, *, has_unit: bool) -> Risk | None:
        """The risk from the runtime itself, which no unit can remove."""
        description = tracked.description
        if not description or all(description.container.spec.allows(d.request) for d in tracked.goal.needed):
            return None
        runtime, version = description.container.runtime, None
        if description.has_bundle and runtime != "podman" and not description.subgroup:
            version = await self._host.runc_version(description.runtime_binary, docker=runtime == "docker")
        tracked.is_old_runc = versions.runc_rewrites_on_update(version) if version else None
        if tracked.is_old_runc:
            return Risk(True, f"runc {version} rewrites the device rules on every update")
        if not version and not has_unit and tracked.losses:
            return Risk(True, "its cgroup's owner has taken the devices before")
        return None

    def _risk(self, tracked: Tracked, policy: Policy, update_risk: Risk | None) -> Risk:
        needed, name = tracked.goal.needed, f"its systemd {policy.unit.name.rpartition('.')[2]}"
        if omitted := policy.omits(needed):
            return Risk(
                True, f"{name} does not list {' '.join(device.number for device in omitted[:MOST_NAMED])}"
            )
        spec = tracked.container and tracked.container.spec
        if policy.unit.has_pinned_program and not all(
            spec and spec.allows(device.request) for device in needed
        ):
            return Risk(True, f"{name} attaches the runtime's pinned program again on each reload")
        safe = f"{name} lists its devices" if policy.unit.filters else f"{name} has no device policy"
        return update_risk or Risk(False, safe)

    async def _tell(self, tracked: Tracked, policy: Policy) -> tuple[bool, str]:
        """Whether the unit was changed, and what stood in the way of an addition."""
        with self._engine.filter_of(tracked) as device_filter:
            recorded = device_filter.ledger.read().unit
        ours = {grant: prior for grant, prior in recorded.items() if policy.lists(grant)}
        ended = tracked.goal.ended(ours)
        try:
            change, obstacle = self._addition(tracked, policy), ""
        except ObstacleError as error:
            change, obstacle = None, str(error)
        if ended:
            rules = ", ".join(f"`{grant.rule}`" for grant in sorted(ended)[:MOST_NAMED])
            stale = f"its unit still has {rules} from us, for which the reason has ended"
            try:
                change = self._revision(tracked, policy, ours)
                tracked.stale_entries = stale if self._host.config.dry_run else ""
            except ObstacleError as error:
                tracked.stale_entries = f"{stale}, but {error}"
        if self._host.config.dry_run:
            return False, obstacle
        # An entry that comes back after ours was removed is somebody else's.
        gone = recorded.keys() - ours.keys() - set(tracked.goal.grants)
        if change:
            if not self._is_quiet(tracked) or not self._engine.is_current(tracked):
                tracked.risk_is_stale = True
                return False, obstacle
            self._record(tracked, added=dict(zip(change.added, change.prior, strict=True)))
            try:
                await self._send(tracked, policy.unit, change)
            except RefusedError as error:
                tracked.stale_entries = f"{stale}, but {error}" if ended else ""
                return False, str(error)
            gone = (gone | set(change.withdrawn)) - set(change.added)
        if gone:
            self._record(tracked, gone=gone)
        return bool(change), obstacle

    def _record(
        self, tracked: Tracked, *, added: Mapping[Grant, int] | None = None, gone: Set[Grant] = frozenset()
    ) -> None:
        with self._engine.filter_of(tracked) as device_filter:
            entries = {**device_filter.ledger.read().unit, **(added or {})}
            device_filter.ledger.update(unit={g: prior for g, prior in entries.items() if g not in gone})

    def _addition(self, tracked: Tracked, policy: Policy) -> Change | None:
        if not self._host.config.prevent or not tracked.is_guarded:
            return None
        if policy.unit.has_pinned_program:
            raise ObstacleError("its filter is a pinned program, which DeviceAllow= does not reach")
        if not policy.omits(tracked.goal.needed):
            return None
        if not policy.unit.name.endswith(".scope"):
            raise ObstacleError(
                f"{policy.unit.name} outlives its processes; give it DeviceAllow= lines yourself"
            )
        return policy.addition(tracked.goal, *self._in_force(tracked))

    def _revision(self, tracked: Tracked, policy: Policy, ours: Mapping[Grant, int]) -> Change:
        spec, actual = self._in_force(tracked)
        if self._host.config.prevent:
            with suppress(ObstacleError):  # a device that cannot be added must not keep the others there
                return policy.revision(tracked.goal, spec, actual, ours, adding=True)
        return policy.revision(tracked.goal, spec, actual, ours, adding=False)

    def _in_force(self, tracked: Tracked) -> tuple[Spec, Actual]:
        """What a call to systemd has to preserve. Raises ObstacleError."""
        if tracked.tenants:
            raise ObstacleError("its unit is shared with other containers")
        try:
            with self._engine.filter_of(tracked) as device_filter:
                assert tracked.container
                return tracked.container.spec, device_filter.read(tracked.goal)
        except UnreadableError as error:
            raise ObstacleError(f"what the call would change is unknown: {error}") from error

    async def _send(self, tracked: Tracked, unit: Unit, change: Change) -> None:
        try:
            await self.systemd.allow(unit.name, change.entries, reset=change.reset)
        except UnreadableError:
            self._counts["preventions failed"] += 1
            raise
        self._counts["preventions"] += 1
        fields = logs.about(tracked) | {"evidence": tracked.entitlement.evidence}
        if change.withdrawn:
            rules = ", ".join(str(grant.rule) for grant in change.withdrawn[:MOST_NAMED])
            log.info(
                "withdrew stale devices from its unit",
                extra=fields | {"devices": rules, "result": "withdrawn"},
            )
        else:
            paths = " ".join(path for path, _ in change.entries[:MOST_NAMED])
            log.info(
                "added its devices to its unit", extra=fields | {"devices": paths, "result": "prevented"}
            )

    def _node_at(self, path: str) -> Request | None:
        if not path.startswith("/dev/"):
            return None
        try:
            status = os.stat(self._host.config.paths.dev + path.removeprefix("/dev"))
        except OSError:
            return None
        kind = {stat.S_IFCHR: CHAR, stat.S_IFBLK: BLOCK}.get(stat.S_IFMT(status.st_mode))
        return Request(kind, os.major(status.st_rdev), os.minor(status.st_rdev)) if kind else None


def _listed_excess(tracked: Tracked, policy: Policy) -> tuple[Device, ...]:
    """The GPUs that its unit lists beyond the expected ones. On v2 another program may keep them closed."""
    goal, container = tracked.goal, tracked.container
    if not (container and policy.unit.filters and goal.reports_excess):
        return ()
    others = (gpu for gpu in goal.gpus if gpu not in goal.needed and not container.spec.allows(gpu.request))
    return tuple(gpu for gpu in others if policy.rules.allows(gpu.request))


def _unit_name(cgroup: str) -> str | None:
    """Only a cgroup right below slices is a unit of the system's manager."""
    *above, name = cgroup.lstrip("/").split("/")
    is_unit = name.endswith((".scope", ".service")) and all(part.endswith(".slice") for part in above)
    return name if is_unit and name.isascii() else None
