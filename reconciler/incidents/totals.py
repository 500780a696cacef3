"""Adds up the incidents of one run of a container. Pure.

A total never falls, whatever the history expires or merges, because Prometheus would take that for a reset.
The incidents of one run follow each other, so only the last can be reported again, which is harmless.
"""

from collections.abc import Mapping
from typing import NamedTuple

from reconciler.core.nodes import gpu_minors
from reconciler.incidents.incident import Incident, TriggerKind, is_same_loss


class Totals(NamedTuple):
    """The outages are lower bounds, and include the part of an ongoing one that has been seen."""

    last: Incident
    incidents: Mapping[TriggerKind, int]
    seconds: Mapping[TriggerKind, float]
    gpu_seconds: float


def added(totals: Totals | None, incident: Incident, gpus: int) -> Totals:
    """`gpus` is how many the container has. It counts for a loss of only a device that all of them need."""
    incident = incident._replace(processes=())
    count, seconds = 1 + incident.repeats, incident.shortest
    if not totals:
        totals = Totals(incident, {}, {}, 0.0)
    elif is_same_loss(totals.last, incident):
        count, seconds = 0, seconds - totals.last.shortest
        incident = incident._replace(trigger=totals.last.trigger)
        if seconds < 0:
            return totals
    elif incident.found_at < totals.last.found_at:
        return totals
    elif incident.subject.label != totals.last.subject.label:  # the old name's series has shown the others
        totals = Totals(incident, {}, {}, 0.0)
    lost, kind = len(gpu_minors(incident.devices)) or gpus, incident.trigger.kind
    return Totals(
        incident,
        {**totals.incidents, kind: totals.incidents.get(kind, 0) + count},
        {**totals.seconds, kind: totals.seconds.get(kind, 0.0) + seconds},
        totals.gpu_seconds + lost * seconds,
    )
