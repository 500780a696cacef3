"""`reconciler explain`: the detailed report on one container or pod."""

from reconciler.commands import closeddevices, lookalikes, names
from reconciler.commands.advice import Advisor
from reconciler.commands.audit import audit
from reconciler.output import report
from reconciler.reconcile.engine import Engine


async def explain(engine: Engine, target: str) -> report.Report:
    chosen = await audit(engine, name_all=True, choose=lambda: names.find(engine, target))
    snapshot = engine.snapshot(chosen)
    more = await lookalikes.in_containers(engine.host, snapshot.containers)
    more += await closeddevices.find(engine, chosen)
    return report.from_snapshot(
        snapshot, more, lists_all=True, fit=Advisor(engine.host, snapshot.containers).fit
    )
