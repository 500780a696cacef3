"""Made-up incidents."""

import time

from reconciler.incidents.incident import ContainerRef, Ending, Incident


def incident(lost_at, name="job", *, seconds=0.002, **fields):
    """A loss that the daemon heard of, and repaired after that many seconds."""
    subject = ContainerRef(
        f"{name.encode().hex():0<64}", name, None, None, None, f"/docker/{name}", "boot", 1, 2, 3.0
    )
    booted_at = fields.pop("booted_at", time.time() - 100_000)
    lost = Incident(
        subject, booted_at, ("195:0", "195:255"), lost_at - 0.001, lost_at, True, lost_at, lost_at
    )
    return lost.ended(Ending.REPAIRED, lost_at + seconds, is_exact=True)._replace(**fields)
