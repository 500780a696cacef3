"""Escaping and formatting for messages, so that text from containers cannot control a terminal."""

from collections.abc import Sequence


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
