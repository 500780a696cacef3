"""The first release's `entitle`, which now calls `core.decision`."""

from collections.abc import Sequence
from dataclasses import replace

from reconciler.core.decision import decide
from reconciler.core.evidence import Configured, Evidence
from reconciler.core.inventory import Inventory
from reconciler.core.model import Allocation, Container, Entitlement
from reconciler.core.requests import asked_of_hook

__all__ = ["Configured", "asked_of_hook", "entitle"]


def entitle(
    container: Container,
    inventory: Inventory,
    allocations: Sequence[Allocation] = (),
    configured: Configured | None = None,
) -> Entitlement:
    """Without the filter or a record, it decides as for a v1 container that was first seen after a loss."""
    found = decide(Evidence(container, inventory, tuple(allocations), configured)).entitlement
    # Old callers check only `doubt`, and must not think that a container with no devices is healthy.
    return (
        replace(found, doubt=found.partial_doubts[0]) if found.partial_doubts and not found.devices else found
    )
