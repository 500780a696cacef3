"""The gauges, and the page that has them beside the counters. docs/monitoring.md is the reference."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain

from prometheus_client import (
    PROCESS_COLLECTOR,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from reconciler import __version__
from reconciler.base import counters
from reconciler.base.counters import PREFIX
from reconciler.base.text import printable
from reconciler.core.container import Container
from reconciler.core.findings import Code, Finding
from reconciler.core.status import CdiReadiness, State
from reconciler.entitlement.model import is_incidental
from reconciler.incidents.incident import TriggerKind
from reconciler.incidents.totals import Totals
from reconciler.output.snapshot import Snapshot
from reconciler.reconcile.state import ContainerState

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MAX_LABEL = 253
_CONTAINER = ["namespace", "pod", "container"]


def _gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(PREFIX + name, text, value)


def _labelled(
    name: str,
    text: str,
    labels: list[str],
    values: Mapping[tuple[str, ...], float],
    kind: type[GaugeMetricFamily | CounterMetricFamily] = GaugeMetricFamily,
) -> Metric:
    family = kind(PREFIX + name, text, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def _labels(container: Container) -> tuple[str, ...]:
    pod = container.pod
    return _fitted(pod.namespace, pod.name, pod.container) if pod else _fitted("", "", container.name)


def _fitted(*names: str) -> tuple[str, ...]:
    return tuple(printable(part)[:MAX_LABEL] for part in names)


def _per_container(name: str, text: str, values: Iterable[tuple[tuple[str, ...], int]]) -> Metric:
    highest: dict[tuple[str, ...], float] = {}
    for labels, value in values:
        # A container and its replacement can overlap under one name.
        highest[labels] = max(highest.get(labels, 0), value)
    return _labelled(name, text, _CONTAINER, highest)


def _gauges(snapshot: Snapshot) -> Iterator[Metric]:
    node, swept_at = snapshot.node, snapshot.daemon.swept_at if snapshot.daemon else time.time()
    reported = [state for state in snapshot.containers if state.is_reported]
    states = Counter(state.status.state for state in reported if state.status)
    own = snapshot.container_findings()
    codes = snapshot.count_by_code(own)
    checked = [
        (_labels(s.container), s, s.status)
        for s in reported
        if s.container and s.status and s.status.was_read
    ]
    risks = [
        (labels, s.unit.risk.at_risk)
        for labels, s, _ in checked
        if s.is_guarded and s.unit.risk.at_risk is not None
    ]

    yield _labelled("build_info", "The version, as a label.", ["version"], {(__version__,): 1})
    yield _labelled(
        "containers", "GPU containers by state.", ["state"], {(s.value,): states[s] for s in State}
    )
    yield _labelled("findings", "Findings by code.", ["code"], {(c.code,): codes[c.code] for c in Code})
    sources: dict[tuple[str, ...], float] = {
        (name,): float(is_up) for name, is_up in snapshot.sources.items()
    }
    yield _labelled(
        "source_up", "Whether a data source could be read when it was last needed.", ["source"], sources
    )
    at_risk = sum(risk for _, risk in risks)
    yield _gauge(
        "containers_at_risk",
        "Containers that would lose their GPUs at the next systemd reload or resource update.",
        at_risk,
    )
    needs = [(labels, s.needs_reconciler) for labels, s, _ in checked if s.needs_reconciler is not None]
    yield _gauge(
        "containers_needing_reconciler",
        "Containers that would be at risk if they were started the same way without the reconciler.",
        sum(need for _, need in needs),
    )
    yield _gauge(
        "processes_needing_restart",
        "Running processes that were refused a GPU, or are inferred to have been.",
        sum(len(state.needs_restart) for state in reported),
    )
    yield _gauge(
        "containers_fighting",
        "Containers whose repairs another program keeps undoing.",
        sum(s.fighting for s in reported),
    )
    yield _gauge("gpus", "GPUs that the driver lists.", len(node.inventory.gpus))
    yield _gauge("gpus_isolated", "GPUs listed in unhealthyDevices.json.", len(node.isolated))
    yield _gauge(
        "dry_run", "Whether the reconciler is in dry-run mode and repairs nothing.", node.config.dry_run
    )
    yield _gauge(
        "standby",
        "Whether this daemon is on standby because another daemon repairs the node.",
        bool(node.standing_by_for),
    )
    yield _gauge(
        "last_sweep_timestamp_seconds", "Unix time at which the last check of all containers ended.", swept_at
    )
    yield _per_container(
        "container_missing_devices",
        "Devices that the container should have but cannot open.",
        ((labels, len(status.missing)) for labels, _, status in checked),
    )
    yield _per_container(
        "container_excess_devices",
        "Unexpected GPUs that the container can open, or that its systemd unit allows.",
        ((labels, len(state.excess)) for labels, state, _ in checked),
    )
    yield _per_container(
        "container_at_risk",
        "Whether the container would lose its GPUs at the next systemd reload or resource update.",
        risks,
    )
    yield _per_container(
        "container_needs_reconciler", "Whether the container would be at risk without the reconciler.", needs
    )
    yield _per_container(
        "container_processes_needing_restart",
        "The container's running processes that were refused a GPU, or are inferred to have been.",
        ((labels, len(state.needs_restart)) for labels, state, _ in checked),
    )
    yield _labelled(
        "container_findings",
        "The container's findings that are warnings or errors, by code.",
        [*_CONTAINER, "code"],
        dict.fromkeys(_container_findings(own), 1),
    )


def _container_findings(found: Iterable[tuple[ContainerState, Finding]]) -> Iterator[tuple[str, ...]]:
    for state, finding in found:
        if finding.severity == "info" or not (container := state.container):
            continue
        # An agent that has GPU nodes only because it is privileged has no use for them.
        if not (state.entitlement.devices and is_incidental(container, state.entitlement)):
            yield *_labels(container), finding.code


def _incident_totals(states: Iterable[ContainerState], totals: Sequence[Totals]) -> Iterator[Metric]:
    """A container's series start at zero, or increase() would miss its first incident."""
    running = (state.container for state in states if state.is_reported and not state.ignored)
    by_name: dict[tuple[str, ...], list[Totals]] = {_labels(each): [] for each in running if each}
    for each in totals:
        run = each.last.subject
        by_name.setdefault(_fitted(run.namespace or "", run.pod or "", run.container or run.name), []).append(
            each
        )
    series = [(labels, kind, runs) for labels, runs in by_name.items() for kind in TriggerKind]
    yield _labelled(
        "container_incidents",
        "The container's incidents, whoever repaired them.",
        [*_CONTAINER, "trigger"],
        {(*labels, kind): sum(run.incidents.get(kind, 0) for run in runs) for labels, kind, runs in series},
        CounterMetricFamily,
    )
    yield _labelled(
        "container_outage_seconds",
        "The time that the container is known to have lacked its devices.",
        [*_CONTAINER, "trigger"],
        {(*labels, kind): sum(run.seconds.get(kind, 0) for run in runs) for labels, kind, runs in series},
        CounterMetricFamily,
    )
    yield _labelled(
        "container_lost_gpu_seconds",
        "The length of each outage, times the number of GPUs that it took.",
        _CONTAINER,
        {labels: sum(run.gpu_seconds for run in runs) for labels, runs in by_name.items()},
        CounterMetricFamily,
    )


def _cdi(readiness: CdiReadiness) -> Iterator[Metric]:
    if readiness.is_ready is not None:
        yield _gauge("cdi_ready", "Whether the node can move to CDI.", readiness.is_ready)
    codes: dict[tuple[str, ...], float] = {(finding.code,): 1 for finding in readiness.blockers}
    yield _labelled("cdi_blockers", "What keeps the node from moving to CDI.", ["code"], codes)


class _Families(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def as_textfile(snapshot: Snapshot | None) -> str:
    """The gauges, for node_exporter's textfile collector. `snapshot` is None if the check failed to run."""
    error = _gauge("check_error", "Whether the check failed to run.", snapshot is None)
    families = [*_gauges(snapshot), error] if snapshot else [error]
    return generate_latest(_Families(families)).decode()


def prepare_counters() -> None:
    """Every series exists from the start, and none has a `_created` twin."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    for kind in TriggerKind:
        counters.INCIDENTS.labels(kind.value)
    for name in ("SIGTERM", "SIGKILL"):
        counters.SIGNALS.labels(name)


def prepare_page(snapshot: Snapshot, totals: Sequence[Totals] | None) -> Callable[[], bytes]:
    """Reads the counters now, so that they match the snapshot. Any thread may then render /metrics."""
    counted, interval = [*counters.REGISTRY.collect()], snapshot.node.config.sweep_interval

    def render() -> bytes:
        setting = _gauge(
            "sweep_interval_seconds", "Configured time between checks of all containers.", interval
        )
        is_attached = bool(snapshot.daemon and not snapshot.daemon.observer_obstacle)
        observer = _gauge(
            "observer_attached", "Whether the kernel tells the daemon of each refusal.", is_attached
        )
        families = chain(
            _gauges(snapshot),
            (setting, observer),
            _cdi(snapshot.cdi),
            () if totals is None else _incident_totals(snapshot.containers, totals),
            counted,
            PROCESS_COLLECTOR.collect(),
        )
        # One family at a time needs less memory.
        return b"".join(generate_latest(_Families([family])) for family in families)

    return render
