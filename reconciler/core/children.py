"""Which of a container's devices each of its v1 child cgroups gets back. Pure.

A denial spreads to the children and erases what they had, so only an earlier look can tell. A child that
lacks a device while the container has it was narrowed on purpose.
"""

from collections.abc import Set

from reconciler.core.devices import Number
from reconciler.core.record import Child

_NOTHING = frozenset[Number]()


def unseen(lost: Set[Number]) -> Child:
    """What we know of a child before our first look at it."""
    return Child(_NOTHING, frozenset(lost))


def after_look(
    known: Child | None, needed: Set[Number], holds: Set[Number], lost: Set[Number]
) -> Child | None:
    """`lost` has the devices that the container lacks, or has yet to pass on. None means every device."""
    had = frozenset(holds | (lost & known.had if known else lost))
    unknown = (known.unknown & needed) - holds if known else _NOTHING
    return None if had == needed else Child(had, unknown)
