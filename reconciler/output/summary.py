"""The report of `history`, which sums its incidents up: who was hit, by what, and for how long."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import BaseModel

from reconciler.incidents.incident import Ending, TriggerKind
from reconciler.output.report import IncidentReport, Labelled, NodeDocument


class Outages(BaseModel):
    """The lengths are the least that is known. Each `at_most` is None if there is no upper bound."""

    incidents: int
    ongoing: int
    outage_seconds: float
    outage_seconds_at_most: float | None
    longest_outage_seconds: float
    longest_outage_seconds_at_most: float | None


class TriggerOutages(Outages):
    trigger: TriggerKind
    containers: int


class ContainerOutages(Labelled, Outages):
    name: str
    namespace: str | None
    pod: str | None
    container: str | None
    triggers: dict[TriggerKind, int]


class Summary(Outages):
    containers: int
    by_trigger: list[TriggerOutages]
    by_container: list[ContainerOutages]


class HistoryReport(NodeDocument):
    incidents: list[IncidentReport]
    summary: Summary


def summarize(incidents: Sequence[IncidentReport]) -> Summary:
    """Containers are told apart by name, as in `history NAME`, because a pod's restart changes the id."""
    by_trigger = [
        TriggerOutages(trigger=group[0].trigger.kind, containers=_containers(group), **_outages(group))
        for group in _grouped(incidents, lambda each: each.trigger.kind)
    ]
    by_container = [
        ContainerOutages(
            **group[0].model_dump(include={"name", "namespace", "pod", "container"}),
            triggers=_triggers(group),
            **_outages(group),
        )
        for group in _grouped(incidents, lambda each: each.label)
    ]
    return Summary(
        containers=len(by_container), by_trigger=by_trigger, by_container=by_container, **_outages(incidents)
    )


def _grouped(
    incidents: Sequence[IncidentReport], key: Callable[[IncidentReport], str]
) -> list[list[IncidentReport]]:
    """The group with the most outage comes first."""
    groups: dict[str, list[IncidentReport]] = {}
    for incident in incidents:
        groups.setdefault(key(incident), []).append(incident)
    return sorted(groups.values(), key=lambda group: -sum(each.outage_seconds for each in group))


def _containers(incidents: Sequence[IncidentReport]) -> int:
    return len({each.label for each in incidents})


def _triggers(incidents: Sequence[IncidentReport]) -> dict[TriggerKind, int]:
    counts = Counter[TriggerKind]()
    for each in incidents:
        counts[each.trigger.kind] += 1 + each.repeats
    return dict(counts.most_common())


def _outages(incidents: Sequence[IncidentReport]) -> dict[str, Any]:
    least = [each.outage_seconds for each in incidents]
    # The history does not keep the lengths of the repeats.
    most = [at for each in incidents if (at := each.outage_seconds_at_most) is not None and not each.repeats]
    is_bounded = len(most) == len(incidents)
    return Outages(
        incidents=sum(1 + each.repeats for each in incidents),
        ongoing=sum(each.state == Ending.ONGOING for each in incidents),
        outage_seconds=round(sum(least), 6),
        outage_seconds_at_most=round(sum(most), 6) if is_bounded else None,
        longest_outage_seconds=max(least, default=0),
        longest_outage_seconds_at_most=max(most, default=0) if is_bounded else None,
    ).model_dump()
