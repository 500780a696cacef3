"""Finds containers without a GPU that would lose other devices at a systemd reload.

`doctor` reports them. They are neither repaired nor protected.
"""

from contextlib import closing

from reconciler.base.errors import GoneError, UnreadableError, reason
from reconciler.base.text import first_of
from reconciler.core.findings import Code, Finding
from reconciler.core.goal import Goal
from reconciler.reconcile import enquiries
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.prevent import Preventer
from reconciler.reconcile.tracked import Tracked

_MAX_NAMED = 5


async def at_risk(engine: Engine) -> list[Finding]:
    preventer = Preventer(engine)
    losses: dict[Tracked, str] = {}
    with closing(preventer.systemd):
        for tracked in [tracked for tracked in engine.registry if not tracked.state.is_reported]:
            try:
                loss = await _loss(engine, preventer, tracked)
            except GoneError:
                continue
            except (UnreadableError, OSError) as error:
                loss = f"cannot tell: {reason(error)}"
            if loss:
                losses[tracked] = loss
            if preventer.systemd.health.is_down:  # otherwise every container would wait for its own timeout
                break
    if not losses:
        return []
    if not engine.host.docker.health.is_down:  # the audit did not ask for these containers' names
        unnamed = [each for each in losses if enquiries.wants_docker(engine, each, regardless=True)]
        await enquiries.inspect_all(engine, unnamed[:_MAX_NAMED])
    harmed = [f"{_name(tracked)} ({loss})" for tracked, loss in losses.items()]
    message = "a reload of systemd may take devices from containers that have no GPU"
    return [Code.OTHER_DEVICES_AT_RISK(f"{message}: {first_of(harmed, _MAX_NAMED)}")]


def _name(tracked: Tracked) -> str:
    container = tracked.state.container
    return container.label if container else tracked.site.cgroup


async def _loss(engine: Engine, preventer: Preventer, tracked: Tracked) -> str:
    container = tracked.state.container
    if not container or not (policy := await preventer.policy(tracked)):
        return ""
    actual = await engine.filters.use(tracked, lambda opened: opened.read(Goal()))
    return first_of([str(rule) for rule in policy.would_end(container.spec, actual)], _MAX_NAMED)
