"""Finds the containers that an operator means by a name."""

from collections.abc import Callable
from contextlib import suppress

from reconciler.base.errors import GoneError, ReconcilerError
from reconciler.core.model import Container
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.tracked import Tracked


def find(engine: Engine, target: str) -> list[Tracked]:
    """One container, or those of one pod. Raises ReconcilerError."""
    target = target.strip()

    def matching(test: Callable[[Container], object]) -> list[Tracked]:
        return [t for t in engine.registry if (c := t.state.container) and not c.sandbox and test(c)]

    if in_pod := matching(lambda c: c.pod and f"{c.pod.namespace}/{c.pod.name}" == target):
        return in_pod
    found = (
        matching(lambda c: target in (c.name, f"/{c.name}", c.id, c.label, c.cgroup))
        or _holding(engine, target)
        or matching(lambda c: target and c.id.startswith(target.lower().rpartition("://")[2]))
    )
    if len(found) > 1:
        names = ", ".join(f"{c.label} ({c.id[:12]})" for t in found[:5] if (c := t.state.container))
        raise ReconcilerError(f"{target!r} matches {len(found)} containers: {names}", "Give more of the id.")
    if not found:
        down = [source for source, health in engine.host.health.items() if health.is_down]
        raise ReconcilerError(
            f"no running container matches {target!r}" + (f" (down: {', '.join(down)})" if down else ""),
            "Give a name, an id prefix, a host PID or NAMESPACE/POD. `reconciler once --dry-run` lists them.",
        )
    return found


def _holding(engine: Engine, target: str) -> list[Tracked]:
    """The innermost container that holds a process."""
    if not (target.isascii() and target.isdigit() and len(target) < 8):
        return []
    holders = []
    for tracked in engine.registry:
        with suppress(GoneError, OSError), engine.filters.of(tracked) as device_filter:
            if int(target) in device_filter.own[0][1].pids():
                holders.append(tracked)
    return sorted(holders, key=lambda tracked: len(tracked.site.cgroup))[-1:]
