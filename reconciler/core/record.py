"""The record that is kept on a container's cgroup, and its stored form.

docs/architecture.md describes the format. Devices are stored as ranges of minors, because a container that
manages MIG has over a hundred for each GPU, and an extended attribute holds at most 64 KiB.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field

from reconciler.base.errors import UnreadableError
from reconciler.core.container import Allocation, DockerFacts
from reconciler.core.devices import ANY, RWM, Device, Driver, Grant, Number
from reconciler.core.inventory import Gpu
from reconciler.core.nodes import DeviceNode, path_of

VERSION = 1
MAX_DEVICES = 16384
# Beside a grant's access bits: the v1 list allowed by default, so the grant removed a denial.
LIFTED_DENIAL = 8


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
    allotted: frozenset[DeviceNode] | None = None  # what their ids meant, once all were resolved
    pinned: frozenset[tuple[str, str]] = frozenset()  # an index or "all" in the config, and a PCI address
    vouched: bool = False  # the operator has run --trust-mounts
    destroyed: frozenset[DeviceNode] = frozenset()  # the given MIG instances that we have seen gone


class Cause(IntEnum):
    """Why a device was released. The values are stored in the kernel: never renumber them."""

    COMMAND = 0
    CLOSED = 1
    UNMOUNTED = 2
    PROGRAM = 3


@dataclass(frozen=True, slots=True)
class Access:
    """What we have seen others do to the container's access. `losses` keeps it."""

    released: Mapping[Number, Cause] = field(default_factory=dict)
    allowed: frozenset[Number] | None = None  # at our last look; None before the first
    mounted: frozenset[Number] = frozenset()  # the kept devices whose node we have seen as a mount
    dev_id: int = 0  # the mount id of the /dev that we saw them in
    added: frozenset[Number] = frozenset()  # someone else allowed them later, and they are not yet given
    made: frozenset[Number] = frozenset()  # those that were then given by a node that is not a mount


NO_ACCESS = Access()


class Loss(IntEnum):
    """Whether a rewrite has taken devices during this run. The values are stored in the kernel."""

    NONE = 0
    EXPLAINED = 1  # the unit did not list them, so adding them there prevents the next loss
    UNEXPLAINED = 2


class Child(NamedTuple):
    """A v1 child cgroup that lacks some of the container's devices, and not only through a shared loss."""

    had: frozenset[Number]
    unknown: frozenset[Number]  # the container had already lost them when we first saw the child


@dataclass(frozen=True, slots=True)
class Record:
    run: Run | None = None  # None for a configured cgroup, whose record lasts as long as the cgroup
    observation: Observation | None = None
    held: frozenset[str] = frozenset()  # the PCI addresses of a configured cgroup's GPUs
    # Our grants. Each maps to the access bits that its rule or entry had before we added to it.
    filter: Mapping[Grant, int] = field(default_factory=dict)  # in a v1 list; a v2 program records its own
    unit: Mapping[Grant, int] = field(default_factory=dict)  # in DeviceAllow=
    children: Mapping[int, Child | None] = field(default_factory=dict)  # by inode; None if it had everything
    restoring: frozenset[Number] = frozenset()  # the devices that a v1 repair has yet to pass on to them
    imported: int = 0  # the CRC-32 of the attribute that release 0.1.0 wrote, once that is merged in
    access: Access = NO_ACCESS
    # The kept devices that the unit's list had when we last read it, and the open ones that it lacked.
    listed: frozenset[Number] | None = None
    unlisted: frozenset[Number] = frozenset()
    loss: Loss = Loss.NONE
    docker: DockerFacts | None = None  # Docker's last answer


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
        **({"destroyed": _runs(seen.destroyed)} if seen.destroyed else {}),
    }
    access, alike = record.access, dict[Child | None, list[int]]()
    for inode, child in sorted(record.children.items()):
        alike.setdefault(child, []).append(inode)
    fields = {
        "v": VERSION,
        "run": record.run,
        "observation": observation,
        "held": sorted(record.held),
        "filter": _runs((g.driver, g.major, prior, g.minor) for g, prior in record.filter.items()),
        "unit": _runs((g.driver, g.major, prior, g.minor) for g, prior in record.unit.items()),
        "following": alike.get(None, []),
        # Format 1 requires "narrowed" and "repairing". During an upgrade the old daemon still runs, and would
        # replace a record that lacked them.
        "narrowed": sorted(inode for inode, child in record.children.items() if child),
        "children": [(inodes, *map(_runs, child)) for child, inodes in alike.items() if child],
        "repairing": bool(record.restoring),
        "restoring": _runs(record.restoring),
        "imported": record.imported,
        "released": _runs((cause, *number) for number, cause in access.released.items()),
        "allowed": None if access.allowed is None else _runs(access.allowed),
        "mounted": _runs(access.mounted),
        "dev_id": access.dev_id,
        "added": _runs(access.added),
        "made": _runs(access.made),
        "listed": None if record.listed is None else _runs(record.listed),
        "unlisted": _runs(record.unlisted),
        "loss": record.loss,
        "docker": record.docker,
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
_NumberRun = tuple[_Major, _Minor, _Minor]
_NodeRun = tuple[Driver, _Minor, _Minor]
_DeviceRun = tuple[Driver, _Major, _Minor, _Minor]
_GrantRun = tuple[Driver, _Major, Annotated[int, Field(ge=0, le=RWM | LIFTED_DENIAL)], _Minor, _Minor]


class _StoredObservation(BaseModel):
    given: list[_DeviceRun]
    unproven: list[_DeviceRun]
    gpus: list[tuple[str, _Minor, str]]
    allocations: tuple[Allocation, ...] | None
    allotted: list[_NodeRun] | None
    pinned: frozenset[tuple[str, str]]
    vouched: bool
    destroyed: list[_NodeRun] = []


class _Stored(BaseModel):
    """A key with a default is missing from the records of release 0.2.0."""

    run: Run | None
    observation: _StoredObservation | None
    held: frozenset[str]
    filter: list[_GrantRun]
    unit: list[_GrantRun]
    following: list[int]
    children: list[tuple[list[int], list[_NumberRun], list[_NumberRun]]] = []
    repairing: bool
    restoring: list[_NumberRun] = []
    imported: int
    released: list[tuple[Cause, _Major, _Minor, _Minor]] = []
    allowed: list[_NumberRun] | None = None
    mounted: list[_NumberRun] = []
    dev_id: int = 0
    added: list[_NumberRun] = []
    made: list[_NumberRun] = []
    listed: list[_NumberRun] | None = None
    unlisted: list[_NumberRun] = []
    loss: Loss = Loss.NONE
    docker: DockerFacts | None = None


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
        observation = _observation(stored.observation) if stored.observation else None
        unfinished = observation.given if observation and stored.repairing else ()
        return Record(
            run=stored.run,
            observation=observation,
            held=stored.held,
            filter=_grants(stored.filter),
            unit=_grants(stored.unit),
            children=_children(stored),
            restoring=_numbers(stored.restoring) or frozenset(device.pair for device in unfinished),
            imported=stored.imported,
            access=Access(
                {(major, minor): Cause(cause) for cause, major, minor in _expanded(stored.released)},
                None if stored.allowed is None else _numbers(stored.allowed),
                _numbers(stored.mounted),
                stored.dev_id,
                _numbers(stored.added),
                _numbers(stored.made),
            ),
            listed=None if stored.listed is None else _numbers(stored.listed),
            unlisted=_numbers(stored.unlisted),
            loss=stored.loss,
            docker=stored.docker,
        )
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise UnreadableError("it is damaged") from error


class _FirstFormat(BaseModel):
    """What release 0.1.0 stored: its grants on dynamic majors, and a configured cgroup's GPUs."""

    v: Literal[1]
    filter: list[tuple[Driver, _Major, _Minor]] = Field(max_length=MAX_DEVICES)
    unit: list[tuple[Driver, _Major, _Minor]] = Field(max_length=MAX_DEVICES)
    held: frozenset[str]


def decode_first_format(data: bytes) -> Record | None:
    """None if it cannot be read."""
    try:
        stored = _FirstFormat.model_validate_json(data)
    except ValueError:
        return None
    return Record(
        held=stored.held,
        filter={Grant(*row): 0 for row in stored.filter},
        unit={Grant(*row): 0 for row in stored.unit},
    )


class _StoredAllocations(BaseModel):
    v: Literal[1]
    allocations: tuple[Allocation, ...]


def encode_allocations(allocations: tuple[Allocation, ...]) -> bytes:
    return json.dumps({"v": VERSION, "allocations": allocations}, separators=(",", ":")).encode()


def decode_allocations(data: bytes) -> tuple[Allocation, ...]:
    """Empty if there are none, or if they cannot be read."""
    try:
        return _StoredAllocations.model_validate_json(data).allocations if data else ()
    except ValueError:
        return ()


def _observation(stored: _StoredObservation) -> Observation:
    return Observation(
        given=_devices(stored.given),
        unproven=_devices(stored.unproven),
        gpus=frozenset(Gpu(*row) for row in stored.gpus),
        allocations=stored.allocations,
        allotted=None if stored.allotted is None else _nodes(stored.allotted),
        pinned=stored.pinned,
        vouched=stored.vouched,
        destroyed=_nodes(stored.destroyed),
    )


def _children(stored: _Stored) -> dict[int, Child | None]:
    children: dict[int, Child | None] = dict.fromkeys(stored.following)
    for inodes, had, unknown in stored.children:
        children |= dict.fromkeys(inodes, Child(_numbers(had), _numbers(unknown)))
    return children


def _numbers(runs: list[_NumberRun]) -> frozenset[Number]:
    return frozenset((major, minor) for major, minor in _expanded(runs))


def _nodes(runs: list[_NodeRun]) -> frozenset[DeviceNode]:
    return frozenset(DeviceNode(Driver(driver), minor) for driver, minor in _expanded(runs))


def _devices(runs: list[_DeviceRun]) -> frozenset[Device]:
    return frozenset(
        Device(Driver(driver), major, minor, path_of(DeviceNode(Driver(driver), minor)))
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
