"""The first release's outputs, which took the engine or a container in place of values."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from reconciler.commands import lookalikes
from reconciler.core.findings import Finding
from reconciler.output import metrics, report
from reconciler.output.journal import ChangeLog
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.repair import Outcome
from reconciler.reconcile.state import Snapshot
from reconciler.reconcile.tracked import Tracked
from reconciler.sources.host import Host

if TYPE_CHECKING:
    from prometheus_client.core import Metric


def build(
    engine: Engine, only: Iterable[Tracked] | None = None, more: Iterable[Finding] = ()
) -> report.Report:
    return report.from_snapshot(engine.snapshot(only), more, lists_all=only is not None)


def about(tracked: Tracked) -> dict[str, object]:
    return tracked.state.log_fields


def unhooked(tracked: Tracked) -> Iterator[Finding]:
    return lookalikes.never_hooked(tracked.state)


def gauges(engine: Engine, swept_at: float) -> Iterator["Metric"]:
    return metrics.node_gauges(engine.snapshot(), swept_at)


def textfile(engine: Engine) -> str:
    return metrics.as_textfile(engine.snapshot())


class DaemonMetrics(metrics.MetricsPage):
    def __init__(self, counts: Mapping[str, int], current: Callable[[], tuple[Engine, float]]) -> None:
        def snapshot() -> tuple[Snapshot, float]:
            engine, swept_at = current()
            return engine.snapshot(), swept_at

        super().__init__(counts, snapshot)


class Journal(ChangeLog):
    def record(self, tracked: Tracked, outcome: Outcome) -> bool:
        return self.note(tracked.state, outcome)

    def record_node(self, host: Host) -> None:
        self.note_node(host.inventory, host.findings())

    def forget(self, tracked: Tracked) -> None:
        self.note_exit(tracked.site.cgroup)
