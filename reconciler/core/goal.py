"""What a container's filter should allow."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from reconciler.core.devices import ANY, Device, Driver, Grant, grants_for


@dataclass(frozen=True, slots=True)
class Goal:
    needed: tuple[Device, ...] = ()
    grants: tuple[Grant, ...] = ()  # what we may add, which is less if a manager owns the rules
    gpus: tuple[Device, ...] = ()  # all of the node's GPUs, for detecting excess access
    reports_excess: bool = True
    majors: Mapping[Driver, int] | None = None
    systemd_lifted: bool = False  # the container's unit no longer has a device policy
    # The devices for which our existing grants may stay, even if we would not add them. None if unknown.
    justified: tuple[Device, ...] | None = None
    whole_major: bool = False
    released: tuple[Device, ...] = ()  # neither needed nor excess
    stale: tuple[Device, ...] = ()  # needed, but the container's node for each has an old major

    @property
    def unexpected_gpus(self) -> list[Device]:
        """The GPUs that count as excess if the container can open them."""
        others = self.gpus if self.reports_excess else ()
        return [gpu for gpu in others if gpu not in self.needed and gpu not in self.released]

    def ended(self, ours: Iterable[Grant]) -> dict[Grant, tuple[Grant, ...]]:
        """Our grants that are no longer justified, each with the narrower grants that replace it."""
        if ours == self.grants or not ours:
            return {}
        unwanted = set(ours).difference(self.grants)
        if not unwanted:
            return {}
        wanted = {grant.number for grant in self.grants}
        justified = {(device.major, device.minor) for device in self.justified or ()}
        ended: dict[Grant, tuple[Grant, ...]] = {}
        for grant in unwanted:
            if grant.number in wanted:
                continue
            if grant.is_stale(self.majors):
                ended[grant] = ()
            elif self.justified is None or grant.number in justified:
                continue
            elif grant.minor != ANY:
                ended[grant] = ()
            else:
                covered = [device for device in self.justified if device.major == grant.major]
                if not (covered and self.whole_major):
                    ended[grant] = grants_for(covered, whole_major=False)
        return ended

    def grants_of(self, devices: Iterable[Device]) -> dict[Grant, Device]:
        """Maps each grant for these needed devices to one device that it allows. Some devices have none."""
        by_number = {grant.number: grant for grant in self.grants}
        return {
            grant: device
            for device in devices
            if (grant := by_number.get((device.major, device.minor)) or by_number.get((device.major, ANY)))
        }
