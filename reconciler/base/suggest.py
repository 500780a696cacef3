"""Suggestions for a container name that matches nothing."""

from collections.abc import Iterable
from difflib import SequenceMatcher

MOST = 3
_LONGEST = 256  # comparing is quadratic, and tenants choose the names
_CLOSE = 0.7


def similar(target: str, names: Iterable[str]) -> list[str]:
    """The closest names, best first. Any part of NAMESPACE/POD/CONTAINER can be the one that was meant."""
    target = target.lower()[:_LONGEST]

    def likeness(name: str) -> float:
        name = name.lower()[:_LONGEST]
        ratio = max(SequenceMatcher(None, target, part).ratio() for part in {name, *name.split("/")})
        return max(ratio, _CLOSE) if len(target) > 2 and target in name else ratio

    ranked = sorted((-likeness(name), len(name), name) for name in set(names))
    return [name for score, _, name in ranked[:MOST] if -score >= _CLOSE]
