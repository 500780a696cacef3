"""`reconciler explain`: one container in full."""

from reconciler.commands import names
from reconciler.commands.audit import audit
from reconciler.commands.lookalikes import never_hooked
from reconciler.output import report
from reconciler.reconcile.engine import Engine


async def explain(engine: Engine, target: str) -> report.Report:
    chosen = await audit(engine, name_all=True, choose=lambda: names.find(engine, target))
    more = [finding for tracked in chosen for finding in never_hooked(tracked.state)]
    return report.from_snapshot(engine.snapshot(chosen), more, lists_all=True)
