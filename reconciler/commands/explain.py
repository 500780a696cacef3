"""`reconciler explain`: one container in full."""

from reconciler.commands import advice, lookalikes, names
from reconciler.commands.audit import audit
from reconciler.output import report
from reconciler.reconcile.engine import Engine


async def explain(engine: Engine, target: str) -> report.Report:
    chosen = await audit(engine, name_all=True, choose=lambda: names.find(engine, target))
    snapshot = engine.snapshot(chosen)
    more = await lookalikes.in_containers(engine.host, snapshot.containers)
    result = report.from_snapshot(snapshot, more, lists_all=True)
    advice.tailor(result, engine.host, snapshot.containers)
    return result
