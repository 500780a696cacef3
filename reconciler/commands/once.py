"""`reconciler once`: one pass over the node, or over the containers that are named."""

from collections.abc import Sequence

from reconciler.commands import names
from reconciler.commands.audit import audit
from reconciler.core.findings import Code
from reconciler.output import report
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.state import ContainerState
from reconciler.reconcile.tracked import Tracked


async def once(engine: Engine, targets: Sequence[str] = (), *, trust_mounts: bool = False) -> report.Report:
    """Without targets, `trust_mounts` covers every container that has unproven devices."""

    def vouch(checked: list[Tracked]) -> set[Tracked]:
        engine.vouched = vouched = {t for t in checked if trust_mounts and _needs_no_name(t.state)}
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


def _needs_no_name(state: ContainerState) -> bool:
    """A tenant with a user namespace could have made the mounts itself, so its container must be named."""
    is_unproven = any(doubt.code == Code.UNPROVEN_DEVICES.code for doubt in state.entitlement.partial_doubts)
    return is_unproven and not (state.container and state.container.injection.forgeable)
