"""Patterns in the config that match nothing, which may be typing errors."""

from collections.abc import Iterator, Sequence

from reconciler.commands import names
from reconciler.config import Config
from reconciler.core.findings import Code, Finding
from reconciler.core.patterns import Patterns
from reconciler.reconcile.state import ContainerState

MAX_NOTES = 16  # for each key: a config that a fleet shares may list thousands of names


def patterns(config: Config, states: Sequence[ContainerState], *, has_names: bool) -> Iterator[Finding]:
    """`has_names` says that Docker named every container. Without that, `exclude` is not checked."""
    containers = [container for state in states if (container := state.container)]
    known = [name for c in containers for name in (c.name, c.id, c.cgroup, c.label, names.pod_of(c)) if name]
    unused = [p for p in config.exclude if has_names and Patterns([p]).first_match(known) is None]
    for pattern in unused[:MAX_NOTES]:
        hint = names.did_you_mean(pattern.strip("*"), containers) + Code.UNMATCHED_PATTERN.hint
        yield Code.UNMATCHED_PATTERN(f"the exclude pattern {pattern!r} matches no running container", hint)
    if more := unused[MAX_NOTES:]:
        yield Code.UNMATCHED_PATTERN(
            f"`exclude` has {len(more)} more patterns that match no running container"
        )

    unused = [rule.match for rule in config.cgroups if not any(rule.matches(s.site.cgroup) for s in states)]
    hint = f"{Code.UNMATCHED_PATTERN.hint} A * stands for one level of the cgroup tree."
    for match in unused[:MAX_NOTES]:
        yield Code.UNMATCHED_PATTERN(f"the [[cgroups]] entry {match!r} matches no cgroup", hint)
    if more := unused[MAX_NOTES:]:
        yield Code.UNMATCHED_PATTERN(f"[[cgroups]] has {len(more)} more entries that match no cgroup", hint)
