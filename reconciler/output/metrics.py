"""Prometheus metrics. docs/monitoring.md is the reference."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from prometheus_client import Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from reconciler import __version__
from reconciler.base.text import printable
from reconciler.core.findings import Code, Finding
from reconciler.core.incident import TriggerKind
from reconciler.core.inside import is_incidental
from reconciler.core.model import Container, State
from reconciler.output import logs
from reconciler.output.page import Page
from reconciler.reconcile.state import ContainerState, Snapshot

PREFIX = "gpu_cgroup_"
MAX_LABEL = 253

# name, help, and the key in the daemon's counts for each result
_COUNTERS: tuple[tuple[str, str, Mapping[str, str]], ...] = (
    ("drift", "Times that a container was found to have lost devices.", {"": "drifts"}),
    ("repairs", "Repairs attempted.", {"repaired": "repairs", "failed": "repairs failed"}),
    (
        "preventions",
        "Calls to systemd to change a unit's DeviceAllow= list.",
        {"applied": "preventions", "failed": "preventions failed"},
    ),
    (
        "prevention_resets",
        "Times that a container's devices were removed from its unit's DeviceAllow= list.",
        {"": "resets"},
    ),
    ("fights", "Times that another program began to undo every repair of a container.", {"": "fights"}),
    (
        "inotify_overflows",
        "Times that the inotify queue overflowed, so that all containers were checked again.",
        {"": "overflows"},
    ),
    ("check_failures", "Unexpected errors. Each failed check is retried.", {"": "failures"}),
    (
        "log_lines_dropped",
        "Log lines that were dropped because they could not be written to stderr.",
        {"": "lines dropped"},
    ),
    (
        "incidents_dropped",
        "Incidents that were dropped while the history could not be written.",
        {"": "incidents dropped"},
    ),
    (
        "events",
        "Kubernetes Events, by whether they were written or dropped.",
        {"written": "events written", "dropped": "events dropped"},
    ),
    ("config_reloads", "Reloads of the config.", {"applied": "reloads", "refused": "reloads refused"}),
)
_BUCKETS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)
_OUTAGE_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 1, 5, 15, 60, 300, 1800, 7200, 86400)


def _gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(PREFIX + name, text, value)


def _labelled(name: str, text: str, labels: list[str], values: Mapping[tuple[str, ...], float]) -> Metric:
    family = GaugeMetricFamily(PREFIX + name, text, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def _labels(container: Container) -> tuple[str, ...]:
    pod = container.pod
    names = (pod.namespace, pod.name, pod.container) if pod else ("", "", container.name)
    return tuple(printable(part)[:MAX_LABEL] for part in names)


def _per_container(name: str, text: str, values: Iterable[tuple[tuple[str, ...], int]]) -> Metric:
    highest: dict[tuple[str, ...], float] = {}
    for labels, value in values:
        # A container and its replacement can overlap under one name.
        highest[labels] = max(highest.get(labels, 0), value)
    return _labelled(name, text, ["namespace", "pod", "container"], highest)


def node_gauges(snapshot: Snapshot, swept_at: float) -> Iterator[Metric]:
    node = snapshot.node
    reported = [state for state in snapshot.containers if state.is_reported]
    states = Counter(state.status.state for state in reported if state.status)
    own = snapshot.container_findings()
    codes = Counter(finding.code for finding in (*snapshot.findings, *(finding for _, finding in own)))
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
        "Running processes that started while their container had no GPU access.",
        sum(len(state.aftermath.needs_restart) for state in reported),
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
        "Running processes that started while this container had no GPU access.",
        ((labels, len(state.aftermath.needs_restart)) for labels, state, _ in checked),
    )
    yield _labelled(
        "container_findings",
        "The container's findings that are warnings or errors, by code.",
        ["namespace", "pod", "container", "code"],
        dict.fromkeys(_container_findings(own), 1),
    )


def _container_findings(found: Iterable[tuple[ContainerState, Finding]]) -> Iterator[tuple[str, ...]]:
    for state, finding in found:
        if finding.severity == "info" or not (container := state.container):
            continue
        # An agent that has GPU nodes only because it is privileged has no use for them.
        if not (state.entitlement.devices and is_incidental(container, state.entitlement)):
            yield *_labels(container), finding.code


class _Families(Collector):
    def __init__(self, families: Callable[[], Iterable[Metric]]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families()


def as_textfile(snapshot: Snapshot | None) -> str:
    """The gauges, for node_exporter's textfile collector. `snapshot` is None if the check failed to run."""
    error = _gauge("check_error", "Whether the check failed to run.", snapshot is None)
    families = [*node_gauges(snapshot, time.time()), error] if snapshot else [error]
    return generate_latest(_Families(lambda: families)).decode()


class MetricsPage(Page):
    """The daemon's /metrics. `current` gives the node's snapshot and the time of the last sweep."""

    CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

    def __init__(self, counts: Mapping[str, int], current: Callable[[], tuple[Snapshot, float]]) -> None:
        super().__init__(lambda: partial(self._render, *current(), [*self._counters()]))
        self._counts = counts
        self._durations = Histogram(
            PREFIX + "repair_duration_seconds",
            "Time from reading a container's device rules to verifying the repair.",
            buckets=_BUCKETS,
            registry=None,
        )
        self._outages = Histogram(
            PREFIX + "outage_duration_seconds",
            "Time from a container's loss of its devices to the end of the outage.",
            buckets=_OUTAGE_BUCKETS,
            registry=None,
        )
        self.observe_repair = self._durations.observe
        self.observe_outage = self._outages.observe
        self._process = ProcessCollector(registry=None)

    def _counters(self) -> Iterator[Metric]:
        counts = Counter({**self._counts, "lines dropped": logs.dropped_lines()})
        for name, text, keys in _COUNTERS:
            family = CounterMetricFamily(PREFIX + name, text, labels=[] if "" in keys else ["result"])
            for result, key in keys.items():
                family.add_metric([result] if result else [], counts[key])
            yield family
        incidents = CounterMetricFamily(PREFIX + "incidents", "Incidents, by trigger.", labels=["trigger"])
        for kind in TriggerKind:
            incidents.add_metric([kind.value], counts[f"incidents {kind}"])
        yield incidents
        for histogram in (*self._durations.collect(), *self._outages.collect()):
            histogram.samples = [
                sample for sample in histogram.samples if not sample.name.endswith("_created")
            ]
            yield histogram

    def _render(self, snapshot: Snapshot, swept_at: float, counters: list[Metric]) -> bytes:
        interval = snapshot.node.config.sweep_interval
        families = [
            *node_gauges(snapshot, swept_at),
            _gauge("sweep_interval_seconds", "Configured time between checks of all containers.", interval),
            *counters,
            *self._process.collect(),
        ]
        return generate_latest(_Families(lambda: families))
