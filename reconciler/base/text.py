"""Text from containers: escaping it so that it cannot control a terminal, listing it and comparing it."""

import re
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher

MAX_SUGGESTIONS = 3
_MAX_LENGTH = 256  # comparing is quadratic, and tenants choose the names
_CLOSE = 0.7
_CONTAINS = 0.9  # a Deployment's name is likelier to mean its pod than to be a typing error


def printable(text: str) -> str:
    """Escapes whatever could move a cursor, start a line, reorder text or fail to encode."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def encodable(text: str) -> str:
    """Escapes only bytes that are not UTF-8, as in a cgroup name. For formats that escape the rest."""
    return text.encode(errors="backslashreplace").decode()


def first_of(items: Sequence[str], most: int) -> str:
    """Joins at most `most` items, as in "a, b and 3 more"."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def is_cut_short(text: str) -> bool:
    """Whether `first_of` has left items out of a list in the text."""
    return bool(re.search(r" and [0-9]+ more\b", text))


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
