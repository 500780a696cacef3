"""What a container's device filter should allow and what it does, in terms that v1 and v2 share."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from reconciler.core.devices import ANY, Device, Driver, Grant, Number, Request, grants_for
from reconciler.core.findings import Finding

# How many of a container's child cgroups we look at. A tenant can make any number of them.
MAX_CHILDREN = 2048


class RuleSet(NamedTuple):
    """The character devices that one v1 list or one v2 program allows by number, without our grants."""

    numbers: frozenset[tuple[int, int]]  # major and minor; a minor of ANY is the whole major
    is_program: bool = False  # a v2 program never changes, whereas a v1 list can lose rules
    is_first: bool = False  # the program was loaded when the container was created


@dataclass(frozen=True, slots=True)
class DesiredFilter:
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


class ProgramLoad(NamedTuple):
    loaded_at: float  # in seconds since boot; for a copy of ours, the original's
    is_systemds: bool
    is_copy: bool
    denies: bool
    has_systemds_rules: bool = False  # it is systemd's, or a hook has patched systemd's
    is_inherited: bool = False


class Write(Protocol):
    """One change to the kernel, as a value. A plan is a list of them, and can stop safely after any one."""

    @property
    def summary(self) -> str: ...

    def run(self) -> None:
        """Raises OSError."""


class Verdicts(Protocol):
    """One v2 program."""

    def allows(self, request: Request) -> bool: ...

    def witnesses(self) -> Set[Request]: ...


class View(Protocol):
    """One hierarchy's filter as it was when read."""

    @property
    def fingerprint(self) -> Hashable:
        """Equal for two views of an unchanged filter."""

    @property
    def unsettled(self) -> bool:
        """The owner is midway through a change that will raise no further event."""

    @property
    def has_list(self) -> bool:
        """It is a v1 list of the container's own."""

    @property
    def has_copies(self) -> bool:
        """A program of ours is attached, which its owner cannot detach."""

    @property
    def child_cgroups(self) -> Sequence[str]:
        """The v1 child cgroups that were read, parents first."""

    @property
    def doubts(self) -> Sequence[Finding]:
        """Why we cannot answer for all of them."""

    @property
    def lacks_systemds_program(self) -> bool:
        """It is a v2 filter in which systemd has no say now."""

    @property
    def other_programs(self) -> Sequence[Verdicts]:
        """The container's own v2 programs that are not systemd's."""

    @property
    def is_large(self) -> bool:
        """Reading or changing it takes long enough to delay another container's repair."""

    def allows(self, request: Request) -> bool: ...

    def owner_allows(self, request: Request) -> bool:
        """As `allows`, but without our own grants and leftovers, where those can be told apart."""

    def declares(self, request: Request) -> bool:
        """As `owner_allows`, but without the ancestors' rules, where those can be told apart."""

    def denier(self, device: Device) -> str | None:
        """What keeps the container from opening the device, in words."""

    def program_loads(self, denied: Sequence[Device]) -> list[ProgramLoad]:
        """The v2 programs, each with whether it denies any of those devices."""

    def beyond_reach(self, device: Device) -> bool:
        """A cgroup that is not the container's denies the device."""

    def denied_above(self, devices: Sequence[Device]) -> set[Device]:
        """Those that are beyond reach, even if it takes a probe to find out."""

    def witnesses(self) -> set[Request]:
        """One request for each group of devices that the filter tells apart."""

    def named_minors(self, major: int) -> set[int]:
        """The character devices on that major that the filter names by their exact number."""

    def rule_sets(self, majors: Set[int], started: int) -> list[RuleSet]:
        """The rules on these majors that we did not add. `started` is in nanoseconds since boot."""

    def outlived(self) -> set[Grant]:
        """Our grants that are still in force although they no longer apply."""

    def plan(self) -> Sequence[Write]: ...


@dataclass(frozen=True, slots=True)
class ActualFilter:
    """What the kernel allowed when the filter was read."""

    views: Sequence[View]

    @property
    def fingerprint(self) -> Hashable:
        return tuple(view.fingerprint for view in self.views)

    @property
    def unsettled(self) -> bool:
        return any(view.unsettled for view in self.views)

    @property
    def has_list(self) -> bool:
        return any(view.has_list for view in self.views)

    @property
    def has_copies(self) -> bool:
        return any(view.has_copies for view in self.views)

    @property
    def child_cgroups(self) -> tuple[str, ...]:
        return tuple(cgroup for view in self.views for cgroup in view.child_cgroups)

    @property
    def doubts(self) -> list[Finding]:
        return [doubt for view in self.views for doubt in view.doubts]

    @property
    def lacks_systemds_program(self) -> bool:
        return all(view.lacks_systemds_program for view in self.views)

    @property
    def other_programs(self) -> list[Verdicts]:
        return [program for view in self.views for program in view.other_programs]

    @property
    def is_large(self) -> bool:
        return any(view.is_large for view in self.views)

    def allows(self, request: Request) -> bool:
        return all(view.allows(request) for view in self.views)

    def owner_allows(self, request: Request) -> bool:
        return all(view.owner_allows(request) for view in self.views)

    def declares(self, request: Request) -> bool:
        return all(view.declares(request) for view in self.views)

    def denials(self, devices: Sequence[Device]) -> dict[Device, str]:
        found: dict[Device, str] = {}
        for view in self.views:
            for device in devices:
                if denier := view.denier(device):
                    found[device] = f"{found[device]}; {denier}" if device in found else denier
        return found

    def program_loads(self, denied: Sequence[Device]) -> tuple[ProgramLoad, ...]:
        return tuple(load for view in self.views for load in view.program_loads(denied))

    def beyond_reach(self, device: Device) -> bool:
        return any(view.beyond_reach(device) for view in self.views)

    def denied_above(self, devices: Sequence[Device]) -> set[Device]:
        return {device for view in self.views for device in view.denied_above(devices)}

    def witnesses(self) -> set[Request]:
        return {request for view in self.views for request in view.witnesses()}

    def named_numbers(self, majors: Collection[int]) -> list[Number]:
        return [(major, m) for view in self.views for major in majors for m in view.named_minors(major)]

    def rule_sets(self, majors: Set[int], started: int) -> tuple[RuleSet, ...]:
        found = [rules for view in self.views for rules in view.rule_sets(majors, started)]
        # On a hybrid host the hook writes to the v1 list, so a program without its rules proves nothing.
        return tuple(rules._replace(is_first=False) for rules in found) if self.has_list else tuple(found)

    def outlived(self) -> set[Grant]:
        return {grant for view in self.views for grant in view.outlived()}

    def plan(self) -> list[Write]:
        return [step for view in self.views for step in view.plan()]
