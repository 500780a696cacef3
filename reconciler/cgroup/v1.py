"""cgroup v1: read `devices.list`, write `devices.allow`.

The kernel consults only a process's own cgroup, but keeps each list within its parent's: a denial
spreads to the children, a grant does not, and a grant beyond the parent's is refused (propagate_exception and
devcgroup_update_access in security/device_cgroup.c). So a repair writes from the top down, to the container's
own cgroups and to the children that shared the loss.

- A list that allows by default shows only `a *:* rwm` (devcgroup_seq_show), so its denials need a probe.
- A list does not say who wrote a rule. So each grant is recorded before it is made, and forgotten only after
  it has been withdrawn.
- What each child had is recorded at every look, because the next denial erases it.
"""

import errno
import os
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from reconciler.base.cached import cached
from reconciler.base.errors import GoneError, UnreadableError, is_exhaustion, reason
from reconciler.base.text import first_of
from reconciler.cgroup import probe
from reconciler.cgroup.directory import REMOVED, Directory, is_shield, read_whole
from reconciler.cgroup.recordstore import RecordStore
from reconciler.core.devices import (
    ANY,
    CHAR,
    EVERYTHING,
    RW,
    RWM,
    Device,
    Grant,
    Number,
    Request,
    Rule,
    Rules,
    grants_for,
    parse_list,
    witnesses,
)
from reconciler.core.filters import MAX_CHILDREN, DesiredFilter, ProgramLoad, RuleSet, Write
from reconciler.core.findings import Code, Finding
from reconciler.core.record import LIFTED_DENIAL, Child, Record
from reconciler.entitlement import losses
from reconciler.entitlement.drift import names

# A probe starts a process, so its answer is kept until the cgroup is written to or this many seconds pass.
PROBE_LIFE = 300.0
READ_ATTEMPTS = 3
LONG_LIST = 128  # rules

_READ_SIZE = 16384
_MAX_NAMED_CHILDREN = 8


class DeviceList(NamedTuple):
    directory: Directory
    child: str  # "." for the directory itself
    rules: Rules
    hidden: frozenset[Request] = frozenset()  # denials behind `a *:* rwm`
    known: Child | None = None  # for a child that does not get back all of the container's devices

    @property
    def cgroup(self) -> str:
        return os.path.normpath(f"{self.directory.cgroup}/{self.child}")

    def allows(self, request: Request) -> bool:
        return request not in self.hidden and self.rules.allows(request)

    def lacks(self, devices: Sequence[Device]) -> list[Device]:
        """Those that it should have, and does not."""
        known = self.known
        return [d for d in devices if not self.allows(d.request) and (not known or d.pair in known.had)]


class V1Layer:
    def __init__(self, chain: Sequence[Directory], store: RecordStore | None, devs: Sequence[str]) -> None:
        """`chain` lists the container's cgroups from the top down. Without a store they are only read."""
        self.chain = chain
        self.store = store
        self.last_plan: tuple[object, Rules, list[Write]] | None = None  # with what it was made from
        self._devs = devs
        self._lists: list[int] = []
        self._probed: tuple[float, tuple[Device, ...], frozenset[Request]] | None = None
        self._refused: frozenset[Request] = frozenset()  # by the parent, since the last read

    def read(self, desired: DesiredFilter) -> "V1View":
        # A refusal counts only for the read-back. The next check tries again, as nothing shows its end.
        refused, self._refused = self._refused, frozenset()
        for _ in range(READ_ATTEMPTS):
            own = self._read_own(desired)
            if not (self.store and desired.needed and self.has_children()):
                return V1View(self, desired, own, [], refused=refused)
            paths = list(self.chain[-1].descendants())
            plain = [path for path in paths if not is_shield(path)]
            found = list(_children(own[-1], plain))
            # If a denial arrived meanwhile, the children read last would seem restricted on purpose.
            if self._read_own(desired) == own:
                known = self._with_knowledge(own[-1], found, desired)
                return V1View(self, desired, own, known, len(paths) >= MAX_CHILDREN, refused)
        raise UnreadableError("the device list changes faster than its child cgroups can be read")

    def _read_own(self, desired: DesiredFilter) -> list[DeviceList]:
        try:
            # Kept open, so that a close of devices.list always means another reader.
            for directory in self.chain[len(self._lists) :]:
                self._lists.append(os.open("devices.list", os.O_RDONLY, dir_fd=directory.fd))
            own = [
                DeviceList(directory, ".", _read_list(fd))
                for directory, fd in zip(self.chain, self._lists, strict=True)
            ]
            if own[-1].rules.allows_by_default and self.store:
                own[-1] = own[-1]._replace(hidden=self._probe(desired))
        except OSError as error:
            if error.errno in REMOVED or not self.chain[-1].exists():
                raise GoneError from error
            raise UnreadableError(f"cannot read the device list: {reason(error)}") from error
        return own

    def has_children(self) -> bool:
        return os.fstat(self.chain[-1].fd).st_nlink > 2

    def forget_probe(self) -> None:
        self._probed = None

    def _probe(self, desired: DesiredFilter) -> frozenset[Request]:
        devices = tuple(dict.fromkeys(desired.needed + desired.released + desired.gpus))
        now = time.monotonic()
        if not self._probed or self._probed[1] != devices or now - self._probed[0] > PROBE_LIFE:
            self._probed = (now, devices, self.hidden_denials(self.chain[-1], devices))
        return self._probed[2]

    def hidden_denials(self, directory: Directory, devices: Sequence[Device]) -> frozenset[Request]:
        return probe.denied_devices(directory, devices, self._devs)

    def _with_knowledge(
        self, leaf: DeviceList, found: Sequence[tuple[int, DeviceList]], desired: DesiredFilter
    ) -> list[DeviceList]:
        """Adds what each child is known to have had, and records that before any repair."""
        assert self.store
        # A device that is released or in doubt may be needed again.
        devices = [
            d for d in {*desired.needed, *desired.released, *(desired.justified or ())} if d.minor != ANY
        ]
        record, needed = self.store.read(), {device.pair for device in devices}
        lost_now = {device.pair for device in leaf.lacks(devices)}
        lost = lost_now | (record.restoring & needed)
        known, lists = {}, []
        for inode, child in found:
            holds = {device.pair for device in devices if child.allows(device.request)}
            earlier = record.children.get(inode, losses.unseen_child(lost))
            known[inode] = losses.child_after_look(earlier, needed, holds, lost)
            lists.append(child._replace(known=known[inode]))
        # The kernel may still be passing the container's denial on to children that lacked nothing.
        restoring = lost_now.union(device.pair for child in lists for device in child.lacks(devices))
        self.store.update(children=known, restoring=frozenset(restoring if lists else ()))
        return lists

    def allow(self, target: DeviceList, grant: Grant) -> None:
        try:
            self._write(target, "devices.allow", grant.rule)
        except PermissionError:
            # A grant cannot exceed the parent's, which may be only the hook's `rw`.
            self._allow_rw(target, grant)

    def _allow_rw(self, target: DeviceList, grant: Grant) -> None:
        """A parent that allows by default hides its denials, so the kernel's refusal is the only sign."""
        request = Request(CHAR, grant.major, grant.minor)
        try:
            self._write(target, "devices.allow", grant.rule._replace(access=RW))
        except PermissionError as error:
            # The refusal of a whole major does not say which of its devices the parent denies.
            names_one_device = error.errno == errno.EPERM and grant.minor != ANY
            is_top = (target.directory, target.child) == (self.chain[0], ".")
            if request not in self._refused and not (
                names_one_device and is_top and _may_write(target.directory)
            ):
                raise
            self._refused |= {request}

    def withdraw(self, targets: Sequence[DeviceList], grant: Grant, prior: int) -> None:
        """Leaves the access that the rule had before we added to it."""
        for target in targets:
            self._write(target, "devices.deny", grant.rule._replace(access=RWM & ~prior))

    def _write(self, target: DeviceList, name: str, rule: Rule) -> None:
        self.forget_probe()
        try:
            target.directory.write(f"{target.child}/{name}", str(rule))
        except OSError as error:
            if error.errno not in REMOVED:
                raise

    def close(self) -> None:
        for fd in self._lists:
            os.close(fd)


def _may_write(directory: Directory) -> bool:
    """EPERM may also mean that we lack CAP_SYS_ADMIN, which the kernel checks before it parses a rule."""
    try:
        directory.write("devices.allow", "?")
    except OSError as error:
        return error.errno == errno.EINVAL
    return False


def _read_list(fd: int) -> Rules:
    """The kernel makes the whole list for each read, so a short read is all of it."""
    data = os.pread(fd, _READ_SIZE, 0)
    return parse_list(data if len(data) < _READ_SIZE else read_whole(fd))


def _children(leaf: DeviceList, paths: Sequence[str]) -> Iterator[tuple[int, DeviceList]]:
    """The lists of those that still exist, each with its cgroup's inode."""
    directory = leaf.directory
    for path in paths:
        try:
            inode = os.stat(path, dir_fd=directory.fd).st_ino
            rules = parse_list(directory.read(f"{path}/devices.list"))
        except OSError as error:
            if is_exhaustion(error):
                raise
        else:
            yield inode, DeviceList(directory, path, rules)


class Allow(NamedTuple):
    layer: V1Layer
    target: DeviceList
    grant: Grant

    @property
    def summary(self) -> str:
        return f"allow {self.grant.rule}"

    def run(self) -> None:
        self.layer.allow(self.target, self.grant)


class Withdraw(NamedTuple):
    layer: V1Layer
    targets: list[DeviceList]
    grant: Grant
    prior: int

    @property
    def summary(self) -> str:
        return f"withdraw {self.grant.rule}"

    def run(self) -> None:
        self.layer.withdraw(self.targets, self.grant, self.prior)


class RecordGrants(NamedTuple):
    store: RecordStore
    added: Mapping[Grant, int]
    gone: Set[Grant]

    @property
    def summary(self) -> str:
        return "record the reconciler's grants"

    def run(self) -> None:
        self.store.change_grants("filter", self.added, self.gone)


@dataclass(frozen=True)
class V1View:
    layer: V1Layer
    desired: DesiredFilter
    own: list[DeviceList]
    followers: list[DeviceList]  # its children, each of which follows it as far as it is known to have
    is_crowded: bool = False
    refused: frozenset[Request] = frozenset()  # by the parent, in the repair that this view reads back
    unsettled = False
    has_copies = lacks_systemds_program = False
    other_programs = ()

    @property
    def has_list(self) -> bool:
        return self.layer.store is not None

    @property
    def is_large(self) -> bool:
        rules = self.own[-1].rules
        return len(rules) > LONG_LIST or (
            rules.allows_by_default and bool(self.desired.needed or self.desired.gpus)
        )

    @property
    def child_cgroups(self) -> list[str]:
        return [child.cgroup for child in self.followers]

    @property
    def doubts(self) -> list[Finding]:
        found = []
        if self.is_crowded:
            message = f"only the container's first {MAX_CHILDREN} child cgroups are checked and repaired"
            found.append(Code.TOO_MANY_CGROUPS(message))
        needed = {device.pair for device in self.desired.needed}
        if unknown := {
            c.child: gaps for c in self.followers if c.known and (gaps := c.known.unknown & needed)
        }:
            numbers = frozenset[Number]().union(*unknown.values())
            found.append(
                Code.UNKNOWN_CHILD(
                    f"{names(d for d in self.desired.needed if d.pair in numbers)} cannot be opened in the "
                    f"container's child cgroup {first_of(sorted(unknown), _MAX_NAMED_CHILDREN)}, and what it "
                    "had before the loss is unknown"
                )
            )
        return found

    @property
    def fingerprint(self) -> Hashable:
        return tuple(entry[1:] for entry in self.own + self.followers)

    def allows(self, request: Request) -> bool:
        return self.own[-1].allows(request)

    def owner_allows(self, request: Request) -> bool:
        return self.allows(request)

    def declares(self, request: Request) -> bool:
        return not self.has_list or self.allows(request)

    def denier(self, device: Device) -> str | None:
        request = device.request
        for entry in (self.own[-1], *self.followers):
            if entry.allows(request) or (entry.known and device.pair not in entry.known.had):
                continue
            if request in self.refused and self._parent.allows_by_default:
                return f"a hidden denial in {self._parent_name}, which otherwise allows everything"
            if request in entry.hidden:
                return f"a hidden denial in {entry.cgroup}, which otherwise allows everything"
            cgroup = self._parent_name if self.layer.store and self.beyond_reach(device) else entry.cgroup
            return f"no rule gives rw in the devices.list of {cgroup}"
        return None

    def program_loads(self, denied: Sequence[Device]) -> list[ProgramLoad]:
        return []

    def beyond_reach(self, device: Device) -> bool:
        if self.allows(device.request):
            return False
        return (
            not self.layer.store or device.request in self.refused or not self._parent.allows(device.request)
        )

    def denied_above(self, devices: Sequence[Device]) -> set[Device]:
        hidden = frozenset[Request]()
        if self.has_list and self._parent.allows_by_default and self.own[0].cgroup.count("/") > 1:
            with closing(self.own[0].directory.child("..")) as parent:
                hidden = self.layer.hidden_denials(parent, devices)
        return {device for device in devices if device.request in hidden or self.beyond_reach(device)}

    @property
    def _parent_name(self) -> str:
        return "the parent cgroup " + os.path.dirname(self.own[0].cgroup)

    @cached
    def _parent(self) -> Rules:
        try:
            fd = os.open("../devices.list", os.O_RDONLY, dir_fd=self.own[0].directory.fd)
            try:
                return _read_list(fd)
            finally:
                os.close(fd)
        except OSError:
            return Rules([EVERYTHING])  # the write itself fails if the parent denies the device

    def witnesses(self) -> set[Request]:
        return witnesses(self.own[-1].rules)

    def named_minors(self, major: int) -> set[int]:
        return {rule.minor for rule in self.own[-1].rules if (rule.kind, rule.major) == (CHAR, major)} - {ANY}

    @cached
    def _record(self) -> Record:
        return self.layer.store.latest() if self.layer.store else Record()

    def rule_sets(self, majors: Set[int], started: int) -> list[RuleSet]:
        """The hook grants `rw`. A rule with `rwm` may be the first release's, which kept no record of it."""
        if not self.layer.store:
            return []
        rules = (rule for entry in self.own for rule in entry.rules if (rule.kind, rule.access) == (CHAR, RW))
        numbers = {(rule.major, rule.minor) for rule in rules if rule.major in majors}
        return [RuleSet(frozenset(numbers - {grant.number for grant in self._ours}))]

    @cached
    def _ours(self) -> Mapping[Grant, int]:
        """systemd copies the unit's entries into the list, so those are ours here too."""
        return {**self._record.unit, **self._record.filter}

    def _holders(self, grant: Grant) -> list[DeviceList]:
        """The container's own lists in which a grant of ours is in force."""
        prior = self._ours[grant]
        if prior & LIFTED_DENIAL and self.own[-1].rules.allows_by_default:
            return self.own[-1:]
        return [entry for entry in self.own if entry.rules.access_of(grant.rule) & ~prior]

    @cached
    def _ended(self) -> dict[Grant, tuple[Grant, ...]]:
        return {grant: rest for grant, rest in self.desired.ended(self._ours).items() if self._holders(grant)}

    def outlived(self) -> set[Grant]:
        return set(self._ended)

    def plan(self) -> list[Write]:
        """Every rewrite leaves the same list, so the plan of the last repair can usually be reused."""
        layer = self.layer
        if not layer.store:
            return []
        if self.followers or self.refused or self.own[-1].rules.allows_by_default:
            return self._make_plan(layer.store)
        basis = self.desired, self._record, self.own
        if layer.last_plan and layer.last_plan[0] == basis and layer.last_plan[1] == self._parent:
            return layer.last_plan[2]
        writes = self._make_plan(layer.store)
        if writes and all(isinstance(write, Allow) for write in writes) and not self._ended:
            layer.last_plan = basis, self._parent, writes
        return writes

    def _make_plan(self, store: RecordStore) -> list[Write]:
        """Records, allows, withdraws and forgets, in that order, so that a crash at any step is safe."""
        additions = [(entry, grant) for entry in self.own + self.followers for grant in self._lacking(entry)]
        additions += self._narrowings()
        recorded = self._record.filter
        added = {grant: self._prior(grant) for entry, grant in additions if entry.child == "."}
        writes: list[Write] = []
        if not added.items() <= recorded.items():
            writes.append(RecordGrants(store, added, frozenset()))
        writes += [Allow(self.layer, entry, grant) for entry, grant in additions]
        writes += [
            Withdraw(self.layer, self._holders(grant), grant, self._ours[grant]) for grant in self._ended
        ]
        # Forget the grants that we no longer maintain: a later rule with those numbers is not ours.
        unwanted = recorded.keys() - added.keys() - set(self.desired.grants)
        if gone := {grant for grant in unwanted if grant in self._ended or not self._holders(grant)}:
            writes.append(RecordGrants(store, {}, gone))
        return writes

    def _lacking(self, entry: DeviceList) -> Iterable[Grant]:
        """The grants that a list needs, and that the container's parent can give."""
        devices = entry.lacks(self.desired.needed)
        if devices and (self.refused or not self._parent.allows_by_default):
            devices = [device for device in devices if not self.beyond_reach(device)]
        if entry.known:  # a whole major would be more than it had
            return grants_for(devices, whole_major=False) if self.desired.grants else ()
        return self.desired.grants_of(sorted(devices, key=losses.repair_order)) if devices else ()

    def _prior(self, grant: Grant) -> int:
        """The access that others have given under the grant's numbers, which a withdrawal must leave."""
        if self.own[-1].rules.allows_by_default and grant.minor != ANY:
            return LIFTED_DENIAL
        access = 0
        for entry in self.own:
            access |= entry.rules.access_of(grant.rule)
        return self._ours.get(grant, access) if access & RW == RW else access

    def _narrowings(self) -> list[tuple[DeviceList, Grant]]:
        """The exact grants that each list needs before a grant of a whole major is taken from it."""
        wide = {grant: exact for grant, exact in self._ended.items() if exact}
        if not wide:
            return []
        leaf = self.own[-1]
        lists = self.own + [child for _, child in _children(leaf, list(leaf.directory.descendants()))]
        return [
            (entry, grant)
            for entry in lists
            for whole, exact in wide.items()
            for grant in exact
            if entry.rules.access_of(whole.rule) & RW == RW and entry.rules.access_of(grant.rule) & RW != RW
        ]
