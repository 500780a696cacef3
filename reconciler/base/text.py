"""Text for messages. What comes from containers stays text."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Escapes whatever could move a cursor, start a line, reorder text or fail to encode."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def encodable(text: str) -> str:
    """For formats with escapes of their own. Only a cgroup name that is not UTF-8 needs it."""
    return text.encode(errors="backslashreplace").decode()


def first_of(items: Sequence[str], most: int) -> str:
    """As in "a, b and 3 more"."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more
