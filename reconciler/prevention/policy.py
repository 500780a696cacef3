"""What a unit's DeviceAllow= means, and what can safely be added to it or taken from it. Pure.

Any change makes systemd apply the unit's whole list again, which removes every grant that it does not
know of. So before any change, we compare that list with what the kernel allows now. A device that the OCI
spec allows and the unit lacks is added too, because runc leaves a device out of the unit when /dev/char
lacks its link. Any other difference comes from another program, and we then leave the unit unchanged.

systemd removes an entry only by replacing the whole list, which would erase a change that the owner made at
the same moment. So every change of ours appends. An entry for a listed path overwrites its permissions, and
cannot have none, so we end a grant by leaving it only `m`, which opens nothing.

The sources are cgroup_apply_devices in systemd's src/core/cgroup.c, and bus_cgroup_set_property in
src/core/dbus-cgroup.c.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from reconciler.base.cached import cached
from reconciler.core.container import Spec
from reconciler.core.devices import (
    ANY,
    BLOCK,
    CHAR,
    MKNOD,
    OTHER_MAJOR,
    OTHER_MINOR,
    READ,
    RW,
    RWM,
    WRITE,
    Device,
    Driver,
    Grant,
    Request,
    Rule,
    Rules,
    access_bits,
    access_letters,
    covered,
    witnesses,
)
from reconciler.core.filters import ActualFilter, DesiredFilter
from reconciler.core.inventory import Inventory
from reconciler.sources.unitfiles import Entry

# From this version /dev/char/M:m and char-M are read as numbers, and need not exist.
NUMERIC_ENTRIES = 240
UNSAVED = "systemd could not save the unit's DeviceAllow= list, as happens when /run is full"

_KINDS = {"char": CHAR, "block": BLOCK}
_WORDS = {kind: word for word, kind in _KINDS.items()}
_BY_NUMBER = re.compile(r"/dev/(char|block)/([0-9]+):([0-9]+)")
_BY_CLASS = re.compile(r"(char|block)-(.+)")

# null, zero, full, random, urandom, tty and ptmx
_PSEUDO = [Rule(CHAR, *number, RWM) for number in ((1, 3), (1, 5), (1, 7), (1, 8), (1, 9), (5, 0), (5, 2))]
_CLOSED_POLICY = [*_PSEUDO, Rule(CHAR, 136, ANY, RW)]
# What runc and crun allow whatever the spec says: those, the console, ptys, tun, and making any node.
_RUNTIME_DEFAULTS = [
    *_PSEUDO,
    *(Rule(CHAR, *number, RWM) for number in ((5, 1), (136, ANY), (10, 200))),
    Rule(ANY, ANY, ANY, MKNOD),
]


class Unit(NamedTuple):
    name: str
    cgroup: str
    policy: str
    allow: tuple[Entry, ...]
    has_pinned_program: bool = False

    @property
    def filters(self) -> bool:
        return self.policy != "auto" or bool(self.allow)

    def is_same_as(self, other: "Unit | None") -> bool:
        """The order of the entries does not count, because a reload may reverse it."""
        return (
            other is not None and other._replace(allow=self.allow) == self and {*other.allow} == {*self.allow}
        )


def _numbered(entry: Entry) -> Rule | None:
    """The meaning of an entry such as /dev/char/1:3."""
    match = _BY_NUMBER.fullmatch(entry[0])
    return (
        Rule(_KINDS[match[1]], int(match[2]), int(match[3]), access_bits(entry[1] or "rwm"))
        if match
        else None
    )


def _group_of(witness: Request) -> Rule:
    """The group of devices that a sample request represents."""
    major, minor = (ANY if n in (OTHER_MAJOR, OTHER_MINOR) else n for n in (witness.major, witness.minor))
    return Rule(witness.kind, major, minor, RWM)


class ObstacleError(Exception):
    """Why the unit must be left as it is."""


class Change(NamedTuple):
    entries: tuple[Entry, ...]
    added: tuple[Grant, ...] = ()
    prior: tuple[int, ...] = ()  # for each of those, the access that its entry already had
    withdrawn: tuple[Grant, ...] = ()

    def applied_to(self, unit: Unit) -> Unit:
        return unit._replace(allow=tuple((dict(unit.allow) | dict(self.entries)).items()))


def crossing(before: Unit, change: Change, after: Unit) -> tuple[Entry, ...] | None:
    """The whole list that takes our change back, if the owner changed the unit between our read and our call.

    systemd cannot make a change depend on the old list. If one of our entries is missing, the owner came
    after us and has had the last word. If the owner only added entries, ours are in no conflict with them.
    """
    listed, earlier = dict(after.allow), dict(before.allow)
    ours = {path for path, _ in change.entries}
    has_only_grown = after.policy == before.policy and earlier.keys() <= listed.keys()
    if has_only_grown or not ours <= listed.keys():
        return None
    return tuple(entry for entry in after.allow if entry[0] not in ours)


@dataclass(frozen=True)
class Policy:
    unit: Unit
    version: int
    inventory: Inventory
    node_at: Callable[[str], Request | None]  # the device at a path on the host

    @cached
    def rules(self) -> Rules:
        listed = [rule for entry in self.unit.allow for rule in self._meaning(entry)]
        return Rules(listed if self.unit.policy == "strict" else listed + _CLOSED_POLICY)

    def _meaning(self, entry: Entry) -> list[Rule]:
        if self.version >= NUMERIC_ENTRIES and (rule := _numbered(entry)):
            return [rule]
        path, access = entry[0], access_bits(entry[1] or "rwm")
        if not (match := _BY_CLASS.fullmatch(path)):
            node = self.node_at(path)
            return [Rule(*node[:3], access)] if node else []
        kind, name = _KINDS[match[1]], match[2]
        if name == "*" or (name.isdecimal() and self.version >= NUMERIC_ENTRIES):
            return [Rule(kind, ANY if name == "*" else int(name), ANY, access)]
        drivers = [r for r in self.inventory.registered if r.kind == kind and fnmatchcase(r.name, name)]
        return [Rule(kind, driver.major, ANY, access) for driver in drivers]

    def omits(self, devices: Iterable[Device]) -> list[Device]:
        """The devices that systemd's next rewrite takes away."""
        return [device for device in devices if self.unit.filters and not self.rules.allows(device.request)]

    def would_end(self, spec: Spec, actual: ActualFilter) -> list[Rule]:
        """The access to any device that systemd's next rewrite takes away, if it was given on purpose."""
        ended = []
        for point in sorted(actual.witnesses() | witnesses(self.rules)) if self.unit.filters else ():
            requests = (point._replace(access=bit) for bit in (READ, WRITE))
            lost = [each for each in requests if actual.allows(each) and not self.rules.allows(each)]
            if point.major and any(
                spec.allows(each) or not covered(_RUNTIME_DEFAULTS, each) for each in lost
            ):
                ended.append(_group_of(point)._replace(access=sum(each.access for each in lost)))
        return ended

    def addition(self, desired: DesiredFilter, spec: Spec, actual: ActualFilter) -> Change:
        """Raises ObstacleError."""
        paths = {
            grant: device.path for grant, device in desired.grants_of(self.omits(desired.needed)).items()
        }
        return self._adding(paths, self._carried(desired, spec, actual))

    def _adding(self, paths: Mapping[Grant, str], carried: Iterable[Rule]) -> Change:
        entries = [self._entry(grant.rule, path) for grant, path in paths.items()]
        prior = tuple(self._listed_access(path) for path, _ in entries)
        entries += [self._entry(rule, "") for rule in carried]
        return Change(tuple(entries), added=tuple(paths), prior=prior)

    @cached
    def _whole_entries(self) -> dict[Rule, str]:
        """The entries that we could have written, by the rule that each stands for."""
        found = {}
        for entry in self.unit.allow:
            is_numeric = _BY_NUMBER.fullmatch(entry[0]) or entry[0].removeprefix("char-").isdecimal()
            if len(meaning := set(self._meaning(entry))) == 1 and (
                is_numeric or self.version < NUMERIC_ENTRIES
            ):
                found[meaning.pop()] = entry[0]
        return found

    def lists(self, grant: Grant) -> bool:
        """Whether the entry that we wrote for a grant is still there, as we wrote it."""
        return grant.rule in self._whole_entries

    def _endings(self, priors: Mapping[Grant, int]) -> tuple[Entry, ...]:
        """What puts those entries of ours back at the access that they had before."""
        listed = filter(self.lists, priors)
        return tuple((self._whole_entries[g.rule], access_letters(priors[g] or MKNOD)) for g in listed)

    def unsaved(self, saved: tuple[Entry, ...], ours: Iterable[Grant]) -> tuple[Entry, ...]:
        """The entries for those grants, in force or ended, that differ from the saved ones."""
        paths = {
            self._whole_entries.get(g.rule._replace(access=bits)) for g in ours for bits in range(RWM + 1)
        }
        on_disk = {(path, access_bits(access)) for path, access in saved}
        listed = (entry for entry in self.unit.allow if entry[0] in paths)
        return tuple(entry for entry in listed if (entry[0], access_bits(entry[1])) not in on_disk)

    def without(self, priors: Mapping[Grant, int]) -> "Policy":
        return replace(self, unit=Change(self._endings(priors)).applied_to(self.unit))

    def revision(
        self,
        desired: DesiredFilter,
        spec: Spec,
        actual: ActualFilter,
        ours: Mapping[Grant, int],
        *,
        adding: bool,
    ) -> Change:
        """Ends those of our entries that no longer apply. Raises ObstacleError.

        A narrowed grant leaves exact entries in its place. With `adding`, so does every needed device.
        """
        ended = desired.ended(ours)
        priors = {grant: ours[grant] for grant in ended}
        rest = self.without(priors)
        narrower = {grant for grants in ended.values() for grant in grants}
        paths = {
            grant: device.path
            for device in rest.omits(desired.justified or ())
            if (grant := Grant(device.driver, device.major, device.minor)) in narrower
        }
        if adding:
            paths |= {
                grant: device.path for grant, device in desired.grants_of(rest.omits(desired.needed)).items()
            }
        change = rest._adding(paths, rest._carried(desired, spec, actual, [*ended, *narrower]))
        entries = dict(self._endings(priors)) | dict(change.entries)
        return change._replace(entries=tuple(entries.items()), withdrawn=tuple(sorted(ended)))

    def _carried(
        self, desired: DesiredFilter, spec: Spec, actual: ActualFilter, changing: Iterable[Grant] = ()
    ) -> list[Rule]:
        """The rules to add as well, so that a change takes no other device away. Raises ObstacleError."""
        points = sorted(actual.witnesses() | witnesses(self.rules) | {gpu.request for gpu in desired.gpus})
        ended = (rule for rule in self._whole_entries if rule.access == MKNOD and rule.major != ANY)
        ours = Rules([*(grant.rule for grant in (*desired.grants, *changing)), *ended])
        exclusive = {self.inventory.majors.get(driver) for driver in (Driver.GPU, Driver.CAPS)}
        carried: dict[Rule, int] = {}
        for point in points:
            group = _group_of(point)
            for bit in (READ, WRITE, MKNOD):
                request = point._replace(access=bit)
                allowed_now, allowed_after = actual.allows(request), self.rules.allows(request)
                if allowed_now == allowed_after or ours.allows(request) or not point.major:
                    continue
                described = self._difference(group, point, actual)
                if allowed_after:
                    # On v2 systemd's program is only one of those that must allow.
                    if actual.has_list and not self._is_left_by_expansion(request):
                        raise ObstacleError(f"changing the unit would lift a denial of `{described}`")
                    continue
                recorded = spec.allows(request) or covered(_RUNTIME_DEFAULTS, request)
                whole = all(actual.allows(p._replace(access=bit)) for p in points if group.names(p))
                if not recorded or not whole or (bit != MKNOD and point.major in exclusive):
                    raise ObstacleError(
                        f"changing the unit would remove another program's grant: `{described}`"
                    )
                carried[group] = carried.get(group, 0) | bit
        rules = [group._replace(access=access) for group, access in carried.items()]
        return [rule for rule in rules if not any(o != rule and o.covers(Request(*rule)) for o in rules)]

    def _is_left_by_expansion(self, request: Request) -> bool:
        """Before 240 systemd writes `char-*` as one rule for each major that /proc/devices has then.

        So what a runtime's `char-* m` leaves closed after a reload is nobody's denial.
        """
        anywhere = request._replace(major=OTHER_MAJOR, minor=OTHER_MINOR)
        has_driver = any(entry[:2] == request[:2] for entry in self.inventory.registered)
        is_harmless = request.access == MKNOD or not has_driver
        return self.version < NUMERIC_ENTRIES and is_harmless and self.rules.allows(anywhere)

    def _difference(self, group: Rule, point: Request, actual: ActualFilter) -> Rule:
        """The access to a group of devices on which the kernel and the unit disagree."""
        requests = (point._replace(access=bit) for bit in (READ, WRITE, MKNOD))
        return group._replace(
            access=sum(r.access for r in requests if actual.allows(r) != self.rules.allows(r))
        )

    def _entry(self, rule: Rule, path: str) -> Entry:
        word = _WORDS[rule.kind]
        numeric = self.version >= NUMERIC_ENTRIES
        if rule.major == ANY:
            choices = [f"{word}-*"] if rule.minor == ANY else []
        elif rule.minor == ANY:
            names = [r.name for r in self.inventory.registered if r[:2] == rule[:2]]
            choices = [f"{word}-{name}" for name in ([rule.major] if numeric else names)]
        else:
            choices = [f"/dev/{word}/{rule.major}:{rule.minor}", path]
        for choice in filter(None, choices):
            if set(self._meaning((choice, "rwm"))) == {rule._replace(access=RWM)}:
                return choice, access_letters(rule.access | self._listed_access(choice))
        raise ObstacleError(
            f"systemd {self.version} needs a node on the host for `{rule}`, and there is none"
        )

    def _listed_access(self, path: str) -> int:
        return access_bits("".join(access or "rwm" for name, access in self.unit.allow if name == path))
