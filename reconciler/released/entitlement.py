"""The first release's way into the decision, which `core.decision` now makes."""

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
    """With neither the filter nor a record, it answers as for a v1 container first seen after a loss."""
    found = decide(Evidence(container, inventory, tuple(allocations), configured)).entitlement
    # Its callers know only `doubt`, and must not take a container that is left with nothing for healthy.
    return (
        replace(found, doubt=found.partial_doubts[0]) if found.partial_doubts and not found.devices else found
    )
