"""cgroup v1: read `devices.list`, write `devices.allow`.

The kernel consults only a process's own cgroup, but keeps each list within its parent's: a denial
spreads to the children, a grant does not, and a grant beyond the parent's is refused. So a repair
writes from the top down, to the container's own cgroups and to the children that follow them.
"""

import os
import re
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from reconciler.cgroup import devicelist, probe
from reconciler.cgroup.devicelist import Rules
from reconciler.cgroup.directory import REMOVED, Directory, read_whole
from reconciler.cgroup.goal import Goal, Step
from reconciler.cgroup.ledger import Ledger
from reconciler.devices import (
    ANY,
    DYNAMIC_DRIVERS,
    EVERYTHING,
    RW,
    RWM,
    Device,
    Grant,
    Request,
    Rule,
    witnesses,
)
from reconciler.errors import GoneError, UnreadableError, reason

# A probe forks, so its answer is kept until the cgroup is written to or this many seconds pass.
PROBE_LIFE = 300.0

_NESTED_CONTAINER = re.compile(r"[0-9a-f]{64}")


class DeviceList(NamedTuple):
    directory: Directory
    child: str  # "." for the directory itself
    rules: Rules
    hidden: frozenset[Request] = frozenset()  # denials behind `a *:* rwm`

    @property
    def cgroup(self) -> str:
        return os.path.normpath(f"{self.directory.cgroup}/{self.child}")

    def allows(self, request: Request) -> bool:
        return request not in self.hidden and self.rules.allows(request)

    def lacks(self, devices: Sequence[Device]) -> list[Device]:
        return [device for device in devices if not self.allows(device.request)]


class V1Layer:
    def __init__(self, chain: Sequence[Directory], ledger: Ledger | None, devs: Sequence[str]) -> None:
        """`chain` runs from the container's top cgroup to its processes'. With no ledger it is not ours."""
        self.chain = chain
        self.ledger = ledger
        self._devs = devs
        self._lists: list[int] = []
        self._probed: tuple[float, tuple[Request, ...], frozenset[Request]] | None = None
        self._follows: dict[str, bool] = {}
        self._mid_repair = True  # an earlier daemon may have died between a parent and its children

    def read(self, goal: Goal) -> "V1View":
        try:
            # Kept open, so that a close of devices.list always means another reader.
            for directory in self.chain[len(self._lists) :]:
                self._lists.append(os.open("devices.list", os.O_RDONLY, dir_fd=directory.fd))
            own = [
                DeviceList(directory, ".", devicelist.parse(read_whole(fd)))
                for directory, fd in zip(self.chain, self._lists, strict=True)
            ]
            if own[-1].rules.allows_by_default and self.ledger:
                own[-1] = own[-1]._replace(hidden=self._probe(goal))
        except OSError as error:
            if error.errno in REMOVED or not self.chain[-1].exists():
                raise GoneError from error
            raise UnreadableError(f"cannot read the device list: {reason(error)}") from error
        followers = self._followers(own[-1], goal.needed) if self.ledger and goal.needed else []
        return V1View(self, goal, own, followers)

    def forget_probe(self) -> None:
        self._probed = None

    def _probe(self, goal: Goal) -> frozenset[Request]:
        requests = tuple(dict.fromkeys(device.request for device in goal.needed + goal.gpus))
        now = time.monotonic()
        if not self._probed or self._probed[1] != requests or now - self._probed[0] > PROBE_LIFE:
            paths = (dev + d.path.removeprefix("/dev") for dev in self._devs for d in goal.needed + goal.gpus)
            self._probed = (now, requests, probe.denied(self.chain[-1], requests, paths))
        return self._probed[2]

    def _followers(self, leaf: DeviceList, needed: Sequence[Device]) -> list[DeviceList]:
        """The children that lack a device only because their parent lost it, and those that lack none."""
        found: dict[str, DeviceList] = {}
        follows = {}
        wiped = bool(leaf.lacks(needed))
        # The hook grants `rw`, so `rwm` is the trace of a repair.
        resumed = (
            self._mid_repair and not wiped and any(Rule(*d.request[:3], RWM) in leaf.rules for d in needed)
        )
        for path in leaf.directory.descendants():
            parent = os.path.dirname(path)
            if (parent and parent not in found) or _NESTED_CONTAINER.search(path):
                continue
            try:
                rules = devicelist.parse(leaf.directory.read(f"{path}/devices.list"))
            except OSError:
                continue
            child = DeviceList(leaf.directory, path, rules)
            if not child.lacks(needed):
                follows[path] = True
            elif wiped or resumed:
                follows[path] = self._follows.get(path, _apart(rules, needed) == _apart(leaf.rules, needed))
            else:
                follows[path] = False  # the container took the device from this child on purpose
            if follows[path]:
                found[path] = child
        self._follows = follows
        self._mid_repair = wiped or any(child.lacks(needed) for child in found.values())
        return list(found.values())

    def allow(self, target: DeviceList, grant: Grant) -> None:
        assert self.ledger
        if grant.driver in DYNAMIC_DRIVERS and grant not in self.ledger.last.filter:
            self.ledger.note("filter", add=[grant])
        try:
            self._write(target, "devices.allow", grant.rule)
        except PermissionError:
            # The parent may have only the hook's `rw` to give.
            self._write(target, "devices.allow", grant.rule._replace(access=RW))

    def withdraw(self, targets: Sequence[DeviceList], grant: Grant) -> None:
        assert self.ledger
        for target in targets:
            self._write(target, "devices.deny", grant.rule)
        self.ledger.note("filter", drop=[grant])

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


def _apart(rules: Sequence[Rule], needed: Sequence[Device]) -> set[Rule]:
    """The rules that are about other drivers."""
    majors = {device.major for device in needed}
    return {rule for rule in rules if rule.major not in majors}


@dataclass(frozen=True)
class V1View:
    layer: V1Layer
    goal: Goal
    own: list[DeviceList]
    followers: list[DeviceList]
    unsettled = False

    @property
    def fingerprint(self) -> Hashable:
        return tuple(entry[1:] for entry in self.own + self.followers)

    def allows(self, request: Request) -> bool:
        return self.own[-1].allows(request)

    def owner_allows(self, request: Request) -> bool:
        return self.allows(request)

    def denier(self, device: Device) -> str | None:
        request = device.request
        for entry in (self.own[-1], *self.followers):
            if entry.allows(request):
                continue
            if request in entry.hidden:
                return f"a hidden denial in {entry.cgroup}, which otherwise allows everything"
            cgroup = entry.cgroup
            if self.layer.ledger and self.beyond_reach(device):
                cgroup = "the parent cgroup " + os.path.dirname(self.own[0].cgroup)
            return f"no rule gives rw in the devices.list of {cgroup}"
        return None

    def beyond_reach(self, device: Device) -> bool:
        if self.allows(device.request):
            return False
        return not self.layer.ledger or not self._parent.allows(device.request)

    @cached_property
    def _parent(self) -> Rules:
        try:
            return devicelist.parse(self.own[0].directory.read("../devices.list"))
        except OSError:
            return Rules([EVERYTHING])  # the write will tell

    def witnesses(self) -> set[Request]:
        return witnesses(self.own[-1].rules)

    def plan(self) -> list[Step]:
        if not self.layer.ledger:
            return []
        steps = []
        for grant in self.layer.ledger.load().filter:
            if grant.is_stale(self.goal.majors):
                listed = [e for e in self.own if any(rule[:3] == grant.rule[:3] for rule in e.rules)]
                holders = [] if any(wanted.rule == grant.rule for wanted in self.goal.grants) else listed
                steps.append(Step(f"withdraw {grant.rule}", partial(self.layer.withdraw, holders, grant)))
        for entry in self.own + self.followers:
            lacking = [device for device in entry.lacks(self.goal.needed) if not self.beyond_reach(device)]
            for grant in dict.fromkeys(self._grant_for(device) for device in lacking):
                steps.append(Step(f"allow {grant.rule}", partial(self.layer.allow, entry, grant)))
        return steps

    def _grant_for(self, device: Device) -> Grant:
        return next(g for g in self.goal.grants if g.major == device.major and g.minor in (device.minor, ANY))
