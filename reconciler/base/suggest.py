"""Suggestions for a container name that matches nothing."""

from collections.abc import Iterable
from difflib import SequenceMatcher

MAX_SUGGESTIONS = 3
_MAX_LENGTH = 256  # comparing is quadratic, and tenants choose the names
_CLOSE = 0.7
_CONTAINS = 0.9  # a Deployment's name is likelier to mean its pod than to be a typing error


def similar(target: str, names: Iterable[str]) -> list[str]:
    """The closest names, best first. Any part of NAMESPACE/POD/CONTAINER can be the one that was meant."""
    target = target.lower()[:_MAX_LENGTH]
    matcher = SequenceMatcher(None, b=target, autojunk=False)

    def ratio(part: str) -> float:
        matcher.set_seq1(part)
        return matcher.ratio() if matcher.quick_ratio() >= _CLOSE else 0

    def similarity(name: str) -> float:
        name = name.lower()[:_MAX_LENGTH]
        parts = {name, *name.split("/"), name.rpartition("/")[0], name.partition("/")[2]} - {""}
        return max([*map(ratio, parts), _CONTAINS if len(target) > 2 and target in name else 0])

    ranked = sorted((-similarity(name), len(name), name) for name in set(names))
    return [name for score, _, name in ranked[:MAX_SUGGESTIONS] if -score >= _CLOSE]
