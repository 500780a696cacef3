"""News of an incident, on its way from a check to the history."""

from typing import NamedTuple

from reconciler.base import clock
from reconciler.core.processes import Refusal, RefusalLog
from reconciler.incidents.cause import Circumstances
from reconciler.incidents.incident import TICK, Incident
from reconciler.reconcile.state import TrackedContainer


class IncidentUpdate(NamedTuple):
    """A new or changed incident."""

    tracked: TrackedContainer | None
    incident: Incident
    circumstances: Circumstances | None = None  # set only in an incident's first update, to find its trigger
    log: RefusalLog | None = None  # it outlives the container
    refusals: tuple[Refusal, ...] = ()

    def with_refusals(self) -> "IncidentUpdate":
        """Takes the incident's refusals from the log. The last may be noted a moment after the repair."""
        incident, log = self.incident, self.log
        if not log:
            return self
        until = incident.seen_at if incident.is_open else incident.ended_at
        taken = (each for each in log.take(until + TICK) if each.pid or each.container_pid)
        own = (r for r in taken if r.at >= incident.good_at and "{}:{}".format(*r.device) in incident.devices)
        if log.complete_since <= incident.earliest_start:
            incident = incident._replace(observed_until=until if incident.is_open else clock.since_boot())
        return self._replace(incident=incident, refusals=(*self.refusals, *own))

    def after(self, restored_at: float) -> "IncidentUpdate":
        """Returns a copy that reflects that the container had its devices at `restored_at`."""
        incident, known = self.incident, self.circumstances
        if restored_at <= incident.good_at:
            return self
        incident = incident._replace(good_at=restored_at, lost_at=max(incident.lost_at, restored_at))
        known = known and known._replace(since=max(known.since, restored_at))
        return self._replace(incident=incident, circumstances=known)
