"""The first release's `reconciler.model`, in which `Injection.foreign_mounts` was called `strangers`."""

from typing import Any, Self

from reconciler.core import model
from reconciler.core.model import (
    OPT_OUT,
    Allocation,
    Container,
    DeviceRequest,
    Entitlement,
    Node,
    Pod,
    Risk,
    Spec,
    SpecNode,
    State,
    Status,
    Toolkit,
)

__all__ = [
    "OPT_OUT",
    "Allocation",
    "Container",
    "DeviceRequest",
    "Entitlement",
    "Injection",
    "Node",
    "Pod",
    "Risk",
    "Spec",
    "SpecNode",
    "State",
    "Status",
    "Toolkit",
]


class _AnyInjection(type):
    def __instancecheck__(cls, instance: object) -> bool:
        """The sources return the current class, which must still count as a `reconciler.model.Injection`."""
        return type.__instancecheck__(model.Injection if cls is Injection else cls, instance)


class Injection(model.Injection, metaclass=_AnyInjection):
    __slots__ = ()

    def __new__(
        cls,
        toolkit: Toolkit = Toolkit(),  # noqa: B008
        nodes: frozenset[Node] = frozenset(),
        strangers: frozenset[Node] = frozenset(),
        all_caps: bool = False,
        majors: tuple[tuple[Node, int], ...] = (),
        *newer_fields: Any,  # `copy` and `pickle` pass every field
    ) -> Self:
        return super().__new__(cls, toolkit, nodes, strangers, all_caps, majors, *newer_fields)
