"""What is expected of a rootless container. Pure."""

from dataclasses import replace

from reconciler.core.findings import Code
from reconciler.core.model import Entitlement


def entitlement(found: Entitlement) -> Entitlement:
    """Takes the usual decision, for which the container's mounts stood in for its OCI spec."""
    if not found.source or found.doubt:
        return found
    # No filter shows that file permissions keep a device closed, yet the container must not pass for ok.
    closed = tuple(note for note in found.notes if note.code == Code.NODE_PERMISSIONS.code)
    return replace(
        found,
        detail="devices mounted in a rootless container",
        devices=dict.fromkeys(found.devices, "mounted from the host's /dev"),
        notes=tuple(note for note in found.notes if note not in closed),
        partial_doubts=(*found.partial_doubts, *closed),
    )
