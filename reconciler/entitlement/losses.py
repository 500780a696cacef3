"""Tells a wipe from a decision. Pure.

A wipe is an owner applying a list that never knew the devices, and we repair it. A decision is someone
taking a device away on purpose, and the device is then released. Any one of these shows a decision:

1. A GPU or MIG instance is closed while nvidiactl stays open, and what is left is not simply what the OCI
   spec allows or what the unit lists.
2. Root has unmounted the node, or removed one that was added later, and the device is closed, or open only
   through our repair.
3. The denying program is not systemd's, and also denies a device outside our scope that the spec allows.

The first two need the device to have been open at our last look. So one that we could not restore, or were
not yet sure of, is never taken for a decision. A denial by a parent cgroup is never one either.

A released device is kept again when someone else allows it, or detaches the program that denied it.

On v1 a denial spreads to the children and erases what they had, so only an earlier look can tell what each
gets back. A child that lacks a device while the container has it was narrowed on purpose.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from reconciler.core import nodes
from reconciler.core.container import Container, Mounts, Spec
from reconciler.core.devices import (
    ANY,
    CHAR,
    NO_SUCH_DEVICE,
    OTHER_MINOR,
    Device,
    Grant,
    Number,
    Request,
    witnesses,
)
from reconciler.core.filters import ActualFilter, Verdicts
from reconciler.core.inventory import Inventory
from reconciler.core.nodes import OPEN_CONTROL, DeviceNode
from reconciler.core.record import Access, Cause, Child, Record
from reconciler.entitlement.model import Entitlement

_NULL = Request(CHAR, 1, 3)

_NOTHING = frozenset[Number]()


class Look(NamedTuple):
    """A container at one moment."""

    container: Container
    entitlement: Entitlement
    inventory: Inventory
    actual: ActualFilter
    record: Record
    mounts: Mounts | None  # None if they were not read
    created_at: float  # in seconds since boot


class Judgement(NamedTuple):
    access: Access
    is_final: bool  # False if a writer that is midway through a v1 list could have left the same
    wants_description: bool  # it is not final either until the spec and the nodes have been read again


_WITHOUT_DEVICES = Judgement(Access(allowed=frozenset()), is_final=True, wants_description=False)


class _Changes(NamedTuple):
    """How the filter differs from our last look."""

    named: set[Number]  # NVIDIA's devices that it has a rule for by their exact number
    allowed: set[Number]
    arrived: set[Number]  # closed then, and allowed by someone else now
    judged: list[Device]  # the kept devices, less those that the unit never let through
    had: list[Device]  # those of them that were open then
    lost: list[Device]  # those of them that are closed now
    singled_out: list[Device]  # those of them whose loss neither an owner's list nor a parent explains


def is_rewritten(actual: ActualFilter, *, after_rewrite: bool) -> bool:
    """Whether an owner has applied its whole list. A v1 list without /dev/null is in the middle of that."""
    return after_rewrite or not actual.allows(_NULL)


def is_plain_wipe(
    known: Access,
    needed: Sequence[Device],
    actual: ActualFilter,
    *,
    after_rewrite: bool,
    is_runtimes: Callable[[Verdicts], bool],
) -> bool:
    """Whether a whole list was applied and took even nvidiactl. Its repair need not wait for `judge`."""
    if not known.allowed or OPEN_CONTROL[1:3] not in known.allowed or actual.allows(OPEN_CONTROL):
        return False
    return is_rewritten(actual, after_rewrite=after_rewrite) and all(
        all(program.allows(device.request) for device in needed) or is_runtimes(program)
        for program in actual.other_programs
    )


def judge(known: Access, look: Look) -> Judgement:
    named, injection = _named_by_rules(look), look.container.injection
    if not (named or known.released or known.added or _kept(look.entitlement)):
        return _WITHOUT_DEVICES  # as for most containers on a node
    changes = _changes(known, look, named)
    mounted, unmounted = _mounts(known, _kept(look.entitlement), look.mounts)
    released = {
        number: cause
        for number, cause in known.released.items()
        if number not in changes.arrived
        and (cause != Cause.PROGRAM or _a_program_denies(number, look.actual))
    }
    if not look.entitlement.is_standing_order:
        vetoed = {number for number, cause in known.released.items() if cause == Cause.PROGRAM}
        released |= _closed_meanwhile(vetoed - released.keys(), look)
        released |= _decisions(changes, unmounted | (known.made & injection.removed_nodes), look)
    access = Access(
        released,
        allowed=frozenset(changes.allowed | changes.arrived),
        mounted=(mounted | unmounted).difference(released),
        dev_id=look.mounts.dev_id if look.mounts else known.dev_id,
        added=_added(known, changes, look),
        made=(known.made | (known.added & injection.late_nodes)).difference(mounted, released),
    )
    # An update by Podman changes the spec too, so its program may only seem to deny what the spec allows.
    may_have_new_spec = look.container.runtime == "podman" and not released.keys() <= known.released.keys()
    wants_description = may_have_new_spec or any(device.pair in access.made for device in changes.lost)
    may_be_midway = bool(changes.singled_out) and look.actual.has_list
    return Judgement(access, not (wants_description or may_be_midway), wants_description)


def _changes(known: Access, look: Look, named: set[Number]) -> _Changes:
    actual, kept = look.actual, _kept(look.entitlement)
    ours = {*(device.pair for device in kept), *known.released}
    watched = ours | named
    allowed = {number for number in watched if actual.allows(Request(CHAR, *number))}
    earlier = watched if known.allowed is None else known.allowed
    arrived = {number for number in watched - earlier if _others_allow(number, look)}
    if _lacks_units_filter(look):  # what opens then has not been allowed
        arrived -= ours
        allowed &= earlier | arrived
    judged = [device for device in kept if device.pair in allowed or not _is_left_out_of_unit(device, look)]
    had = [device for device in judged if device.pair in earlier]
    lost = [device for device in had if device.pair not in allowed]
    is_explained = not lost or _is_an_owners_list(kept, allowed, look.container, look.record)
    singled_out = [] if is_explained else _not_by_a_parent(lost, actual)
    return _Changes(named, allowed, arrived, judged, had, lost, singled_out)


def _lacks_units_filter(look: Look) -> bool:
    """The owner has lifted it, perhaps only for a moment. Up to 249 systemd also does in each reload."""
    if look.actual.has_list:
        return look.record.listed is not None and look.actual.allows(NO_SUCH_DEVICE)
    return bool(look.container.unit_lists) and look.actual.lacks_systemds_program


def _decisions(changes: _Changes, removed: Set[Number], look: Look) -> dict[Number, Cause]:
    """The three kinds of evidence, in the order in which this module's docstring lists them."""
    actual = look.actual
    closed = changes.singled_out if actual.allows(OPEN_CONTROL) else ()
    found = {
        device.pair: Cause.PROGRAM if _a_program_denies(device.pair, actual) else Cause.CLOSED
        for device in closed
        if nodes.is_exclusive(_node(device))
    }
    found |= dict.fromkeys(_denied([d for d in changes.had if d.pair in removed], look), Cause.UNMOUNTED)
    return found | dict.fromkeys(_vetoed(changes.judged, look), Cause.PROGRAM)


def _closed_meanwhile(kept_again: Set[Number], look: Look) -> dict[Number, Cause]:
    """Applies the first test when a program that denied nvidiactl too is gone, since it hid any decision."""
    if OPEN_CONTROL[1:3] not in kept_again or not look.actual.allows(OPEN_CONTROL):
        return {}
    devices = [device for device in look.entitlement.released if device.pair in kept_again]
    allowed = {device.pair for device in devices if look.actual.allows(device.request)}
    if _is_an_owners_list(devices, allowed, look.container, look.record):
        return {}
    closed = [d for d in devices if d.pair not in allowed and nodes.is_exclusive(_node(d))]
    return {device.pair: Cause.CLOSED for device in _not_by_a_parent(closed, look.actual)}


def _added(known: Access, changes: _Changes, look: Look) -> frozenset[Number]:
    # A wipe takes the rule of a device that was added too, so we then look for its node once more.
    is_wiped = not changes.singled_out if changes.lost else not look.actual.allows(OPEN_CONTROL)
    waiting = known.added & ((known.allowed or set()) if is_wiped else changes.allowed)
    new = changes.arrived
    if known.allowed is None and not look.container.spec.hook and look.container.runtime != "config":
        # An agent may have been quicker than our first look. Beside a hook the rule could be from 0.1.0.
        unexplained = (n for n in changes.allowed if not look.container.spec.allows(Request(CHAR, *n)))
        new = {number for number in unexplained if _others_allow(number, look)}
    added = waiting | (new & changes.named)
    given = (*look.entitlement.devices, *(look.record.observation.given if look.record.observation else ()))
    return added.difference(device.pair for device in given)


def repair_order(device: Device) -> tuple[bool, bool]:
    """nvidiactl is written last, so that a repair that stops midway does not look like a decision.

    The other shared devices come first. While one of them is open, no wipe has come between our writes.
    """
    return _node(device) == nodes.CONTROL, nodes.is_exclusive(_node(device))


def after_repair(
    known: Access, entitlement: Entitlement, spec: Spec, actual: ActualFilter, written: Sequence[Device]
) -> Access:
    """A device that we have just written counts as open, even if someone closed it before the read-back.

    That does not hold if a wipe may have come before we wrote nvidiactl, which leaves what a decision does.
    """
    if known.allowed is None:
        return known
    devices = (*_kept(entitlement), *entitlement.released)
    numbers = known.added.union(device.pair for device in devices)
    closed = {number for number in numbers if not actual.allows(Request(CHAR, *number))}
    opened = {device.pair for device in written if not actual.beyond_reach(device)}
    first = (d.pair for d in written if not any(repair_order(d)) and not spec.allows(d.request))
    may_be_wiped = OPEN_CONTROL[1:3] in opened and (OPEN_CONTROL[1:3] in closed or closed.issuperset(first))
    allowed = (known.allowed | opened) - (closed if may_be_wiped else closed - opened)
    return known if allowed == known.allowed else replace(known, allowed=allowed)


def by_unit(record: Record, container: Container, kept: Sequence[Device], listed: Set[Number]) -> Access:
    """Applies the first test to a unit's list that someone has changed.

    On v1 systemd denies everything before it writes the new list. If we repair at that moment, the filter no
    longer shows what the list left out.
    """
    known, numbers = record.access, {device.pair for device in kept}
    is_changed = record.listed is not None and record.listed & numbers != listed
    if (
        not is_changed
        or OPEN_CONTROL[1:3] not in listed
        or _is_an_owners_list(kept, listed, container, record)
    ):
        return known
    closed = {d.pair: Cause.CLOSED for d in kept if d.pair not in listed and nodes.is_exclusive(_node(d))}
    return replace(known, released=closed | dict(known.released)) if closed else known


def by_command(known: Access, devices: Iterable[Device], *, undo: bool) -> Access:
    numbers = {device.pair for device in devices}
    if undo:
        return replace(known, released={n: c for n, c in known.released.items() if n not in numbers})
    released = dict(known.released) | dict.fromkeys(numbers, Cause.COMMAND)
    return replace(known, released=released, mounted=known.mounted - numbers, made=known.made - numbers)


def _kept(entitlement: Entitlement) -> list[Device]:
    """The devices that we restore, or would once a doubt has ended."""
    return [d for d in (*entitlement.devices, *entitlement.absent, *entitlement.unproven) if d.minor != ANY]


def _node(device: Device) -> DeviceNode:
    return DeviceNode(device.driver, device.minor)


def _named_by_rules(look: Look) -> set[Number]:
    """The devices of NVIDIA's drivers that the filter names by their exact number."""
    actual = look.actual
    numbers = actual.named_numbers(look.inventory.majors.values())
    whole = {major for major in dict(numbers) if actual.allows(Request(CHAR, major, OTHER_MINOR))}
    exact = [number for number in numbers if number[0] not in whole]
    return {device.pair for device in look.inventory.numbered(exact)} if exact else set()


def _covers(grants: Mapping[Grant, int], number: Number) -> bool:
    return any(grant.major == number[0] and grant.minor in (ANY, number[1]) for grant in grants)


def _others_allow(number: Number, look: Look) -> bool:
    """Whether the device is open without any grant of ours."""
    is_ours = _covers(look.record.filter, number) or _covers(look.record.unit, number)
    return not is_ours and look.actual.owner_allows(Request(CHAR, *number))


def _a_program_denies(number: Number, actual: ActualFilter) -> bool:
    return not all(program.allows(Request(CHAR, *number)) for program in actual.other_programs)


def _is_left_out_of_unit(device: Device, look: Look) -> bool:
    """Whether systemd's first program denies it. The hook may have patched that for other devices."""
    loads = look.actual.program_loads([device])
    return any(
        each.denies and each.has_systemds_rules and each.loaded_at <= look.created_at for each in loads
    )


def _is_an_owners_list(
    kept: Sequence[Device], allowed: Set[Number], container: Container, record: Record
) -> bool:
    """Whether what is left is just what the runtime or systemd leaves when it applies its own list.

    The unit's first list may lack some of the spec's devices, and its latest one a device added since.
    """

    def devices_that(test: Callable[[Device], bool]) -> set[Number]:
        return {device.pair for device in kept if test(device)}

    def listed(paths: Set[str]) -> set[Number]:
        return devices_that(lambda device: device.path in paths or f"/dev/char/{device.number}" in paths)

    left = devices_that(lambda device: device.pair in allowed)
    in_spec = devices_that(lambda device: container.spec.allows(device.request))
    at_first = [listed(paths) for paths in container.unit_lists]
    at_last = devices_that(lambda device: device.pair not in record.unlisted)
    return left in (set(), in_spec, at_last, *at_first, *(each & in_spec for each in at_first))


def _not_by_a_parent(lost: Sequence[Device], actual: ActualFilter) -> list[Device]:
    above = actual.denied_above(lost) if lost else set()
    return [device for device in lost if device not in above]


def have_mounts_changed(known: Access, entitlement: Entitlement, mounts: Mounts | None) -> bool:
    mounted, _ = _mounts(known, _kept(entitlement), mounts)
    return mounts is not None and (mounted, mounts.dev_id) != (known.mounted, known.dev_id)


def _mounts(
    known: Access, kept: Sequence[Device], mounts: Mounts | None
) -> tuple[frozenset[Number], frozenset[Number]]:
    """The devices that are mounted, and those that root has unmounted. A tenant can only get a new /dev."""
    if not mounts:
        return known.mounted, frozenset()
    found = set(mounts.nodes.values())
    mounted = frozenset(device.pair for device in kept if _node(device) in found)
    return mounted, known.mounted - mounted if mounts.dev_id == known.dev_id else frozenset()


def _denied(devices: Sequence[Device], look: Look) -> list[Number]:
    """Those that are closed, or open only through our repair."""
    actual = look.actual
    denied = [d for d in devices if _covers(look.record.filter, d.pair) or not actual.owner_allows(d.request)]
    return [device.pair for device in _not_by_a_parent(denied, actual)]


def _vetoed(kept: Sequence[Device], look: Look) -> list[Number]:
    vetoed = []
    for program in look.actual.other_programs:
        denied = [device.pair for device in kept if not program.allows(device.request)]
        if denied and not allows_the_spec(program, look.container.spec, look.entitlement, look.inventory):
            vetoed += denied
    return vetoed


def allows_the_spec(program: Verdicts, spec: Spec, entitlement: Entitlement, inventory: Inventory) -> bool:
    """A runtime's program allows all that the spec does outside our scope. Any other is another agent's."""
    points = program.witnesses() | witnesses(rule for _, rule in spec.rules)
    denied = [point for point in points if not program.allows(point) and spec.allows(point)]
    ours = {device.pair for device in (*_kept(entitlement), *entitlement.released)} if denied else ()
    return all(p.kind == CHAR and (p.major in inventory.majors.values() or p[1:3] in ours) for p in denied)


def unseen_child(lost: Set[Number]) -> Child:
    """What we know of a child before our first look at it."""
    return Child(_NOTHING, frozenset(lost))


def child_after_look(
    known: Child | None, needed: Set[Number], holds: Set[Number], lost: Set[Number]
) -> Child | None:
    """`lost` has the devices that the container lacks, or has yet to pass on. None means every device."""
    had = frozenset(holds | (lost & known.had if known else lost))
    unknown = (known.unknown & needed) - holds if known else _NOTHING
    return None if had == needed else Child(had, unknown)
