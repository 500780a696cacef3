"""Recognises the rewrites that our entries in a unit have made harmless.

- Only a rewrite that we saw counts: a new program of systemd's on v2, or a list that was emptied and filled
  again on v1. Several between two checks count as one.
- The container must have kept its devices, and its unit must lack some of them without our entries.
- Our own changes do not count. The daemon's end before `settled_at`. A command's follow a change in the
  container's devices, so the unit's last review is then outdated.
"""

from math import inf
from typing import NamedTuple

from reconciler.base import clock
from reconciler.reconcile.repair import Outcome
from reconciler.reconcile.state import TrackedContainer


class _Judged(NamedTuple):
    """The last rewrite that is accounted for. Each is on its own clock, since a conversion is not exact."""

    refilled_at: float = -inf  # on v1, from time.monotonic
    loaded_at: float = -inf  # on v2, in seconds since boot


class AbsorbedRewrites:
    def __init__(self) -> None:
        self._judged: dict[TrackedContainer, _Judged] = {}

    def is_new(self, tracked: TrackedContainer, outcome: Outcome) -> bool:
        """Takes the outcome of every check. Returns whether it shows one more prevented loss."""
        state, unit = tracked.state, tracked.state.unit
        if outcome.read_at is None or not state.check.has_unit_grants:
            return False
        earlier = self._judged.get(tracked, _Judged())
        loads = (each.loaded_at for each in outcome.programs if each.is_systemds and not each.is_inherited)
        # After a loss on v1, the rest of that rewrite's rules may be yet to come.
        refilled_at = outcome.read_at if outcome.denied else max(earlier.refilled_at, outcome.refilled_at)
        latest = self._judged[tracked] = _Judged(refilled_at, max([earlier.loaded_at, *loads]))
        if latest == earlier or outcome.denied:
            return False
        at = latest.loaded_at if latest.loaded_at > earlier.loaded_at else clock.since_boot(refilled_at)
        return unit.relies_on_ours and unit.protected == state.desired.needed and at > unit.settled_at

    def forget(self, tracked: TrackedContainer) -> None:
        self._judged.pop(tracked, None)
