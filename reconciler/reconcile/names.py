"""Resolves a name, id, PID or pod from the command line to running containers."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from reconciler.base.errors import GoneError, ReconcilerError
from reconciler.base.text import printable, similar
from reconciler.core.container import Container, is_generated_id
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.state import TrackedContainer

_LONGEST_NAME = 384  # more than Kubernetes allows for NAMESPACE/POD/CONTAINER
_SHORT_ID = 12


def find(engine: Engine, target: str, *, is_order: bool = False) -> list[TrackedContainer]:
    """Returns one container, or all containers of one pod. Raises ReconcilerError.

    `is_order` says that the command changes what they should have, so it must not meet the wrong one.
    """
    target = target.strip()

    def matching(test: Callable[[Container], object]) -> list[TrackedContainer]:
        return [t for t in engine.registry if (c := t.state.container) and not c.sandbox and test(c)]

    if in_pod := matching(lambda c: c.pod and pod_of(c) == target):
        return in_pod
    named = matching(lambda c: target in (c.name, f"/{c.name}", c.id, c.label, c.cgroup))
    found = (
        named
        or _holding(engine, target)
        or matching(lambda c: target and c.id.startswith(target.lower().rpartition("://")[2]))
    )
    is_guess = found and not named and len(target) < _SHORT_ID
    if is_order and is_guess and any(tracked.state.lacks_dockers_answer for tracked in engine.registry):
        raise ReconcilerError(
            f"Docker has not named every container, so {target!r} may be the name of another one",
            f"Give at least {_SHORT_ID} characters of the id, or the cgroup path.",
        )
    if len(found) > 1:
        containers = [c for t in found[:5] if (c := t.state.container)]
        has_ids = all(is_generated_id(c.id) for c in containers)
        names = ", ".join(f"{c.label} ({c.id[:12] if has_ids else c.cgroup})" for c in containers)
        raise ReconcilerError(
            f"{target!r} matches {len(found)} containers: {names}",
            "Give a longer prefix of the container id." if has_ids else "Give the cgroup path or a PID.",
        )
    if not found:
        down = [source for source, health in engine.host.health.items() if health.is_down]
        raise ReconcilerError(
            f"no running container matches {target!r}" + (f" (down: {', '.join(down)})" if down else ""),
            did_you_mean(target, (c for t in engine.registry if (c := t.state.container)))
            + "Give a name, an id prefix, a host PID or NAMESPACE/POD. `reconciler once --dry-run` lists the "
            "running GPU containers, and `reconciler history NAME` finds containers that have exited.",
        )
    return found


def pod_of(container: Container) -> str:
    """NAMESPACE/POD, or an empty string."""
    return f"{container.pod.namespace}/{container.pod.name}" if container.pod else ""


def did_you_mean(target: str, containers: Iterable[Container]) -> str:
    """Returns a sentence that suggests similar names, or an empty string if none is close."""
    pods = {c.label: pod_of(c) for c in containers if not c.sandbox and len(c.label) <= _LONGEST_NAME}
    close = similar(target, filter(None, (*pods, *pods.values())))
    # A container is not suggested if its pod already is.
    close = [name for index, name in enumerate(close) if pods.get(name) not in close[:index]]
    return f"Did you mean {' or '.join(map(printable, close))}? " if close else ""


def as_pid(target: str) -> int | None:
    target = target.strip()
    return int(target) if target.isascii() and target.isdigit() and len(target) < 8 else None


def _holding(engine: Engine, target: str) -> list[TrackedContainer]:
    """Returns the innermost container that contains the process, if `target` is a PID."""
    if (pid := as_pid(target)) is None:
        return []
    holders = []
    for tracked in engine.registry:
        with suppress(GoneError, OSError), engine.filters.of(tracked) as device_filter:
            _, directory = device_filter.own[0]
            if pid in directory.pids():
                holders.append(tracked)
    return sorted(holders, key=lambda tracked: len(tracked.cgroup.path))[-1:]
