"""What a filter should allow, and what both cgroup versions offer towards that."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from reconciler.devices import Device, Driver, Grant, Request


@dataclass(frozen=True, slots=True)
class Goal:
    needed: tuple[Device, ...] = ()
    grants: tuple[Grant, ...] = ()
    gpus: tuple[Device, ...] = ()  # all of the node's, to see excess
    reports_excess: bool = True
    majors: Mapping[Driver, int] | None = None
    systemd_lifted: bool = False  # the container's unit no longer has a device policy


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

    def plan(self) -> list[Step]: ...


class Layer(Protocol):
    """A container's cgroups in one hierarchy."""

    def read(self, goal: Goal) -> View: ...

    def close(self) -> None: ...
