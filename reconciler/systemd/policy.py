"""What a unit's DeviceAllow= means, and what can safely be added to it. Pure.

Any change makes systemd apply the unit's whole list again, which ends every grant made behind its back.
So before adding ours, we compare that list with what the kernel allows now. A device that only the
runtime's own record explains is carried along, because runc leaves such devices out of the unit when
/dev/char lacks their link. Any other difference is somebody else's doing, and we keep our hands off.
"""

import re
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

from reconciler.cgroup.filter import Actual
from reconciler.cgroup.goal import Goal
from reconciler.devices import (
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
    access_bits,
    access_letters,
    covered,
    witnesses,
)
from reconciler.model import Spec
from reconciler.nvidia.inventory import Inventory
from reconciler.systemd.bus import Entry, Unit

# From this version /dev/char/M:m and char-M are read as numbers, and need not exist.
NUMERIC_ENTRIES = 240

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


class ObstacleError(Exception):
    """Why the unit must be left as it is."""


class Change(NamedTuple):
    entries: tuple[Entry, ...]
    reset: bool  # the entries are the whole list
    added: tuple[Grant, ...] = ()


@dataclass(frozen=True)
class Policy:
    unit: Unit
    version: int
    inventory: Inventory
    node_at: Callable[[str], Request | None]  # the device at a path on the host

    @cached_property
    def rules(self) -> list[Rule]:
        listed = [rule for entry in self.unit.allow for rule in self._meaning(entry)]
        return listed if self.unit.policy == "strict" else listed + _CLOSED_POLICY

    def _meaning(self, entry: Entry) -> list[Rule]:
        path, access = entry[0], access_bits(entry[1] or "rwm")
        if (match := _BY_NUMBER.fullmatch(path)) and self.version >= NUMERIC_ENTRIES:
            return [Rule(_KINDS[match[1]], int(match[2]), int(match[3]), access)]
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
        return [device for device in devices if self.unit.filters and not covered(self.rules, device.request)]

    def addition(self, goal: Goal, spec: Spec, actual: Actual) -> Change:
        """Raises ObstacleError."""
        omitted = self.omits(goal.needed)
        paths = {
            grant: device.path
            for device in omitted
            for grant in goal.grants
            if grant.rule.names(device.request)
        }
        entries = [self._entry(grant.rule, path) for grant, path in paths.items()]
        entries += [self._entry(rule, "") for rule in self._carried(goal, spec, actual)]
        return Change(tuple(entries), reset=False, added=tuple(paths))

    def withdrawal(self, stale: Set[Grant], addition: Change | None) -> Change | None:
        """The list without our entries for old majors. None when it has none."""
        numbers = {grant.rule for grant in stale}
        kept = [entry for entry in self.unit.allow if numbers.isdisjoint(self._meaning(entry))]
        entries = (*kept, *(addition.entries if addition else ()))
        # With DevicePolicy=auto an empty list would switch the filter off.
        if len(kept) == len(self.unit.allow) or (not entries and self.unit.policy == "auto"):
            return None
        return Change(entries, reset=True, added=addition.added if addition else ())

    def _carried(self, goal: Goal, spec: Spec, actual: Actual) -> list[Rule]:
        points = sorted(actual.witnesses() | witnesses(self.rules) | {gpu.request for gpu in goal.gpus})
        ours = [grant.rule for grant in goal.grants]
        exclusive = {self.inventory.majors.get(driver) for driver in (Driver.GPU, Driver.CAPS)}
        carried: dict[Rule, int] = {}
        for point in points:
            major, minor = (ANY if n in (OTHER_MAJOR, OTHER_MINOR) else n for n in point[1:3])
            group = Rule(point.kind, major, minor, RWM)
            for bit in (READ, WRITE, MKNOD):
                request = point._replace(access=bit)
                now, then = actual.allows(request), covered(self.rules, request)
                described = group._replace(access=bit)
                if now == then or covered(ours, request) or not point.major:
                    continue
                if then:
                    # On v2 systemd's program is only one of those that must allow.
                    if actual.has_list:
                        raise ObstacleError(f"telling systemd would lift a denial of `{described}`")
                    continue
                recorded = spec.allows(request) or covered(_RUNTIME_DEFAULTS, request)
                whole = all(actual.allows(p._replace(access=bit)) for p in points if group.names(p))
                if not recorded or not whole or (bit != MKNOD and point.major in exclusive):
                    raise ObstacleError(f"telling systemd would end a grant that is not ours: `{described}`")
                carried[group] = carried.get(group, 0) | bit
        rules = [group._replace(access=access) for group, access in carried.items()]
        return [rule for rule in rules if not any(o != rule and o.covers(Request(*rule)) for o in rules)]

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
                # An entry for a listed path overwrites its permissions.
                listed = "".join(access or "rwm" for name, access in self.unit.allow if name == choice)
                return choice, access_letters(rule.access | access_bits(listed))
        raise ObstacleError(
            f"systemd {self.version} needs a node on the host for `{rule}`, and there is none"
        )
