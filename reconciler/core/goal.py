"""What a filter should allow, and what both cgroup versions offer towards that."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Set
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from reconciler.core.devices import ANY, Device, Driver, Grant, Request, grants_for
from reconciler.core.evidence import RuleSet


@dataclass(frozen=True, slots=True)
class Goal:
    needed: tuple[Device, ...] = ()
    grants: tuple[Grant, ...] = ()
    gpus: tuple[Device, ...] = ()  # all of the node's, to see excess
    reports_excess: bool = True
    majors: Mapping[Driver, int] | None = None
    systemd_lifted: bool = False  # the container's unit no longer has a device policy
    # Every device for which a grant of ours may stay, whether or not we would add one. None while in doubt.
    justified: tuple[Device, ...] | None = None
    whole_major: bool = False

    def ended(self, ours: Iterable[Grant]) -> dict[Grant, tuple[Grant, ...]]:
        """Those of our grants whose reason has ended, each with the narrower ones that take its place."""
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
        """The grants that open these needed devices, each with one of them."""
        by_number = {grant.number: grant for grant in self.grants}
        return {by_number.get((d.major, d.minor)) or by_number[d.major, ANY]: d for d in devices}


class Step(NamedTuple):
    """One write to the kernel. A plan is safe to abandon after any step."""

    summary: str
    run: Callable[[], None]


class View(Protocol):
    """One hierarchy's filter as it was when read."""

    @property
    def fingerprint(self) -> Hashable:
        """Equal for two views of an unchanged filter."""

    @property
    def unsettled(self) -> bool:
        """The owner is midway through a change that will raise no further event."""

    def allows(self, request: Request) -> bool: ...

    def owner_allows(self, request: Request) -> bool:
        """As `allows`, but without our own grants and leftovers, where those can be told apart."""

    def denier(self, device: Device) -> str | None:
        """What keeps the container from opening the device, in words."""

    def beyond_reach(self, device: Device) -> bool:
        """A cgroup that is not the container's denies the device."""

    def witnesses(self) -> set[Request]:
        """One request for each group of devices that the filter tells apart."""

    def rule_sets(self, majors: Set[int], started: int) -> list[RuleSet]:
        """What others have allowed on these majors. `started` is in nanoseconds since boot."""

    def outlived(self) -> set[Grant]:
        """Our grants that are still in force although their reason has ended."""

    def plan(self) -> list[Step]: ...


class Layer(Protocol):
    """A container's cgroups in one hierarchy."""

    def read(self, goal: Goal) -> View: ...

    def close(self) -> None: ...
