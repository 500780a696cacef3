"""Prometheus metrics. docs/metrics.md is the reference."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from reconciler import __version__
from reconciler.base.text import printable
from reconciler.core.findings import Code
from reconciler.core.model import State
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.tracked import Tracked

PREFIX = "gpu_cgroup_"
MAX_LABEL = 253

# name, help, and the key in the daemon's counts for each result
_COUNTERS: tuple[tuple[str, str, Mapping[str, str]], ...] = (
    ("drift", "Times that a container was found to have lost devices.", {"": "drifts"}),
    ("repairs", "Repairs attempted.", {"repaired": "repairs", "failed": "repairs failed"}),
    (
        "preventions",
        "Calls to change a unit's device list.",
        {"applied": "preventions", "failed": "preventions failed"},
    ),
    ("prevention_resets", "Times that a unit's list lost a container's devices.", {"": "resets"}),
    ("fights", "Times that another writer began to undo each repair.", {"": "fights"}),
    ("inotify_overflows", "Times that events were lost and a sweep made up for them.", {"": "overflows"}),
    ("config_reloads", "Reloads of the config.", {"applied": "reloads", "refused": "reloads refused"}),
)
_BUCKETS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)

# Rendering may take this share of the time, however many scrapers there are.
_RENDER_SHARE = 0.02


def _gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(PREFIX + name, text, value)


def _labelled(name: str, text: str, labels: list[str], values: Mapping[tuple[str, ...], float]) -> Metric:
    family = GaugeMetricFamily(PREFIX + name, text, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def _per_container(
    name: str, text: str, containers: Iterable[Tracked], value: Callable[[Tracked], int]
) -> Metric:
    values: dict[tuple[str, ...], float] = {}
    for tracked in containers:
        if container := tracked.container:
            names = container.pod[1:] if container.pod else ("", "", container.name)
            key = tuple(printable(part)[:MAX_LABEL] for part in names)
            # A container and its replacement can overlap under one name.
            values[key] = max(values.get(key, 0), value(tracked))
    return _labelled(name, text, ["namespace", "pod", "container"], values)


def gauges(engine: Engine, swept_at: float) -> Iterator[Metric]:
    host = engine.host
    reported = [tracked for tracked in engine.registry if tracked.is_reported]
    states = Counter(tracked.status.state for tracked in reported if tracked.status)
    codes = Counter(finding.code for finding in host.findings())
    codes.update(finding.code for tracked in engine.registry for finding in tracked.own_findings())
    judged = [t for t in reported if t.status and t.status.was_read]
    assessed = [tracked for tracked in judged if tracked.is_guarded and tracked.risk.at_risk is not None]

    yield _labelled("build_info", "The version, as a label.", ["version"], {(__version__,): 1})
    yield _labelled(
        "containers", "GPU containers by state.", ["state"], {(s.value,): states[s] for s in State}
    )
    yield _labelled("findings", "Findings by code.", ["code"], {(c.code,): codes[c.code] for c in Code})
    sources: dict[tuple[str, ...], float] = {
        (source,): float(not error) for source, error in sorted(host.trouble.items())
    }
    yield _labelled("source_up", "Whether a source could be read when last needed.", ["source"], sources)
    at_risk = sum(bool(tracked.risk.at_risk) for tracked in assessed)
    yield _gauge("containers_at_risk", "Containers that the next reload or update would harm.", at_risk)
    yield _gauge("containers_fighting", "Containers in a repair fight.", sum(t.fighting for t in reported))
    yield _gauge("gpus", "GPUs that the driver lists.", len(host.inventory.gpus))
    yield _gauge("gpus_isolated", "GPUs listed in unhealthyDevices.json.", len(host.isolated))
    yield _gauge("dry_run", "Whether it only observes.", host.config.dry_run)
    yield _gauge("last_sweep_timestamp_seconds", "When the last full pass ended.", swept_at)
    yield _per_container(
        "container_missing_devices",
        "Expected devices that it cannot open.",
        judged,
        lambda tracked: len(tracked.status.missing) if tracked.status else 0,
    )
    yield _per_container(
        "container_excess_devices",
        "GPUs beyond the expected ones that it can open, or that its unit lists.",
        judged,
        lambda tracked: len(tracked.excess),
    )
    yield _per_container(
        "container_at_risk",
        "Whether the next reload or update would take its GPUs.",
        assessed,
        lambda tracked: bool(tracked.risk.at_risk),
    )


class _Families(Collector):
    def __init__(self, families: Callable[[], Iterable[Metric]]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families()


def textfile(engine: Engine) -> str:
    """For node_exporter's textfile collector. One pass has no history, so there are no counters."""
    return generate_latest(_Families(lambda: gauges(engine, time.time()))).decode()


class DaemonMetrics:
    CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

    def __init__(self, counts: Mapping[str, int], current: Callable[[], tuple[Engine, float]]) -> None:
        self._counts = counts
        self._current = current
        self._durations = Histogram(
            PREFIX + "repair_duration_seconds",
            "From reading a filter to having read the repair back.",
            buckets=_BUCKETS,
            registry=None,
        )
        self.observe_repair = self._durations.observe
        self._registry = CollectorRegistry()
        self._registry.register(_Families(self._families))
        ProcessCollector(registry=self._registry)
        self._page = b""
        self._rendered_at = self._next_at = 0.0

    def _families(self) -> Iterator[Metric]:
        engine, swept_at = self._current()
        yield from gauges(engine, swept_at)
        yield _gauge(
            "sweep_interval_seconds", "The time between full passes.", engine.host.config.sweep_interval
        )
        for name, text, keys in _COUNTERS:
            family = CounterMetricFamily(PREFIX + name, text, labels=[] if "" in keys else ["result"])
            for result, key in keys.items():
                family.add_metric([result] if result else [], self._counts[key])
            yield family
        for histogram in self._durations.collect():
            histogram.samples = [
                sample for sample in histogram.samples if not sample.name.endswith("_created")
            ]
            yield histogram

    async def render(self) -> bytes:
        """Never older than the request. Scrapers that come too fast wait, and share one rendering."""
        asked_at = time.monotonic()
        await asyncio.sleep(min(self._next_at - asked_at, 1.0))
        if self._rendered_at < asked_at:
            self._rendered_at, cpu = time.monotonic(), time.process_time()
            self._page = generate_latest(self._registry)
            self._next_at = self._rendered_at + (time.process_time() - cpu) / _RENDER_SHARE
        return self._page
