"""`reconciler once`: one pass over the node, or over the containers that are named."""

from collections.abc import Sequence

from reconciler.commands import names
from reconciler.commands.audit import audit
from reconciler.output import report
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.tracked import Tracked


async def once(engine: Engine, targets: Sequence[str] = (), *, trust_mounts: bool = False) -> report.Report:
    """Without targets, `trust_mounts` covers every container that has unproven devices."""

    def vouch(checked: list[Tracked]) -> set[Tracked]:
        engine.vouched = vouched = {t for t in checked if trust_mounts and t.state.entitlement.unproven}
        return vouched

    if not targets:
        await audit(engine, amend=vouch)
        return report.from_snapshot(engine.snapshot())

    def choose() -> list[Tracked]:
        # Every name is checked before anything is written.
        chosen = list(dict.fromkeys(tracked for target in targets for tracked in names.find(engine, target)))
        if trust_mounts:
            engine.vouched = set(chosen)
        return chosen

    return report.from_snapshot(
        engine.snapshot(await audit(engine, name_all=True, choose=choose)), lists_all=True
    )
