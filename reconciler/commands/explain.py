"""`reconciler explain`: the detailed report on one container or pod."""

from reconciler.commands.once import Audit
from reconciler.daemon import refusals
from reconciler.doctor import advice, devices, fabric, lookalikes
from reconciler.output import report
from reconciler.reconcile import names
from reconciler.reconcile.engine import Engine


async def explain(engine: Engine, target: str) -> report.Report:
    snapshot = await Audit(engine).run(lambda: names.find(engine, target))
    more = await lookalikes.in_containers(engine.host, snapshot.containers, names.as_pid(target))
    more += await devices.closed_devices(engine, snapshot.containers)
    if fabric.has_switches(engine.host.config.paths) and any(each.is_guarded for each in snapshot.containers):
        more += await lookalikes.of_driver(engine.host)
    result = report.from_snapshot(advice.fitted(engine.host, snapshot.with_findings(more)))
    inodes = {state.cgroup.path: state.cgroup.inode for state in snapshot.containers}
    for container in result.containers if engine.host.hierarchies[0].version == 2 else ():
        container.refusals = await refusals.fetch(engine.host.config, inodes[container.cgroup])
        if container.refusals is None:
            break  # no daemon can tell, and a hung one would delay each container
    return result
