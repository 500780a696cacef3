"""The record that is kept on a container's cgroup, and its stored form.

docs/architecture.md describes the format. Devices are stored as ranges of minors, because a container that
manages MIG has over a hundred for each GPU, and an extended attribute holds at most 64 KiB.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field

from reconciler.base.errors import UnreadableError
from reconciler.core.devices import ANY, RWM, Device, Driver, Grant
from reconciler.core.inventory import Gpu
from reconciler.core.model import Allocation, Node
from reconciler.core.nodes import path_of

VERSION = 1
MAX_DEVICES = 16384


class Run(NamedTuple):
    """One run of a container, identified by its first process."""

    pid: int
    started: int  # in ticks since boot


@dataclass(frozen=True, slots=True)
class Observation:
    """The devices that we saw a container was given. Each has the major that it had at the time."""

    given: frozenset[Device] = frozenset()
    # The hook's mount or rule was gone, and nothing else proves them.
    unproven: frozenset[Device] = frozenset()
    gpus: frozenset[Gpu] = frozenset()  # which GPU had each minor
    allocations: tuple[Allocation, ...] | None = None  # None until a valid checkpoint was read
    allotted: frozenset[Node] | None = None  # what their ids meant, once all were resolved
    pinned: frozenset[tuple[str, str]] = frozenset()  # an index or "all" in the config, and a PCI address
    vouched: bool = False  # the operator has run --trust-mounts


@dataclass(frozen=True, slots=True)
class Record:
    run: Run | None = None  # None for a configured cgroup, whose record lasts as long as the cgroup
    observation: Observation | None = None
    held: frozenset[str] = frozenset()  # the PCI addresses of a configured cgroup's GPUs
    # Our grants. Each maps to the access bits that its rule or entry had before we added to it.
    filter: Mapping[Grant, int] = field(default_factory=dict)  # in a v1 list; a v2 program records its own
    unit: Mapping[Grant, int] = field(default_factory=dict)  # in DeviceAllow=
    children: Mapping[int, bool] = field(default_factory=dict)  # by inode: whether a v1 child is repaired too
    repairing: bool = False  # a v1 repair has yet to reach the children
    imported: int = 0  # the CRC-32 of the first release's notes, once they are merged in


def encode(record: Record) -> bytes:
    seen = record.observation
    observation = seen and {
        "given": _runs(_rows(seen.given)),
        "unproven": _runs(_rows(seen.unproven)),
        "gpus": sorted((gpu.address, gpu.minor, gpu.uuid) for gpu in seen.gpus),
        "allocations": seen.allocations,
        "allotted": None if seen.allotted is None else _runs(seen.allotted),
        "pinned": sorted(seen.pinned),
        "vouched": seen.vouched,
    }
    fields = {
        "v": VERSION,
        "run": record.run,
        "observation": observation,
        "held": sorted(record.held),
        "filter": _runs((g.driver, g.major, prior, g.minor) for g, prior in record.filter.items()),
        "unit": _runs((g.driver, g.major, prior, g.minor) for g, prior in record.unit.items()),
        "following": sorted(inode for inode, follows in record.children.items() if follows),
        "narrowed": sorted(inode for inode, follows in record.children.items() if not follows),
        "repairing": record.repairing,
        "imported": record.imported,
    }
    return json.dumps(fields, separators=(",", ":")).encode()


def _rows(devices: Iterable[Device]) -> Iterator[tuple[int, int, int]]:
    return ((device.driver, device.major, device.minor) for device in devices)


def _runs(rows: Iterable[tuple[int, ...]]) -> list[list[int]]:
    """Merges rows with consecutive minors into one row that ends with the first and the last minor."""
    runs: list[list[int]] = []
    for *head, minor in sorted(rows):
        if runs and runs[-1][:-2] == head and runs[-1][-1] == minor - 1:
            runs[-1][-1] = minor
        else:
            runs.append([*head, minor, minor])
    return runs


_Major = Annotated[int, Field(ge=0, lt=1 << 12)]
_Minor = Annotated[int, Field(ge=ANY, lt=1 << 20)]
_DeviceRun = tuple[Driver, _Major, _Minor, _Minor]
_GrantRun = tuple[Driver, _Major, Annotated[int, Field(ge=0, le=RWM)], _Minor, _Minor]


class _StoredObservation(BaseModel):
    given: list[_DeviceRun]
    unproven: list[_DeviceRun]
    gpus: list[tuple[str, _Minor, str]]
    allocations: tuple[Allocation, ...] | None
    allotted: list[tuple[Driver, _Minor, _Minor]] | None
    pinned: frozenset[tuple[str, str]]
    vouched: bool


class _Stored(BaseModel):
    run: Run | None
    observation: _StoredObservation | None
    held: frozenset[str]
    filter: list[_GrantRun]
    unit: list[_GrantRun]
    following: list[int]
    narrowed: list[int]
    repairing: bool
    imported: int


class OtherVersionError(UnreadableError):
    """Another release wrote the record in its own format, so we must not overwrite it."""


def decode(data: bytes) -> Record:
    """Raises UnreadableError."""
    try:
        fields = json.loads(data)
        if fields["v"] != VERSION:
            raise OtherVersionError(
                f"it has format {str(fields['v'])[:20]}, and this release reads only format {VERSION}"
            )
        stored = _Stored.model_validate(fields)
        return Record(
            run=stored.run,
            observation=_observation(stored.observation) if stored.observation else None,
            held=stored.held,
            filter=_grants(stored.filter),
            unit=_grants(stored.unit),
            children=dict.fromkeys(stored.following, True) | dict.fromkeys(stored.narrowed, False),
            repairing=stored.repairing,
            imported=stored.imported,
        )
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise UnreadableError("it is damaged") from error


def _observation(stored: _StoredObservation) -> Observation:
    allotted = None
    if stored.allotted is not None:
        allotted = frozenset(Node(Driver(driver), minor) for driver, minor in _expanded(stored.allotted))
    return Observation(
        given=_devices(stored.given),
        unproven=_devices(stored.unproven),
        gpus=frozenset(Gpu(*row) for row in stored.gpus),
        allocations=stored.allocations,
        allotted=allotted,
        pinned=stored.pinned,
        vouched=stored.vouched,
    )


def _devices(runs: list[_DeviceRun]) -> frozenset[Device]:
    return frozenset(
        Device(Driver(driver), major, minor, path_of(Node(Driver(driver), minor)))
        for driver, major, minor in _expanded(runs)
    )


def _grants(runs: list[_GrantRun]) -> dict[Grant, int]:
    return {Grant(Driver(driver), major, minor): prior for driver, major, prior, minor in _expanded(runs)}


def _expanded(runs: Iterable[tuple[int, ...]]) -> list[tuple[int, ...]]:
    rows: list[tuple[int, ...]] = []
    for *head, first, last in runs:
        if len(rows) + last - first >= MAX_DEVICES:
            raise ValueError("too many devices")
        rows += ((*head, minor) for minor in range(first, last + 1))
    return rows
