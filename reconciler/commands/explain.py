"""`reconciler explain`: the detailed report on one container or pod."""

from reconciler.commands.once import Audit
from reconciler.doctor import advice, devices, lookalikes
from reconciler.output import report
from reconciler.reconcile import names
from reconciler.reconcile.engine import Engine


async def explain(engine: Engine, target: str) -> report.Report:
    snapshot = await Audit(engine).run(lambda: names.find(engine, target))
    more = await lookalikes.in_containers(engine.host, snapshot.containers)
    more += await devices.closed_devices(engine, snapshot.containers)
    return report.from_snapshot(advice.fitted(engine.host, snapshot.with_findings(more)))
