"""`reconciler once`: one pass over the node, or over the containers that are named."""

from collections.abc import Sequence

from reconciler.commands import names
from reconciler.commands.audit import audit
from reconciler.output import report
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.tracked import Tracked


async def once(engine: Engine, targets: Sequence[str] = (), *, trust_mounts: bool = False) -> report.Report:
    if not targets:
        await audit(engine)
        return report.build(engine)

    def choose() -> list[Tracked]:
        # Every name is checked before anything is written.
        chosen = list(dict.fromkeys(tracked for target in targets for tracked in names.find(engine, target)))
        for tracked in chosen:
            tracked.trust_mounts = trust_mounts
            engine.expect(tracked)
        return chosen

    return report.build(engine, await audit(engine, name_all=True, choose=choose))
