"""Devices, device cgroup rules and lists of them, and the access requests that the rules decide."""

import re
from collections.abc import Iterable, Mapping
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from reconciler.base.errors import UnreadableError

# The kernel's BPF_DEVCG_* values, which v1 shares.
BLOCK, CHAR = 1, 2
MKNOD, READ, WRITE = 1, 2, 4
RW = READ | WRITE
RWM = RW | MKNOD

ANY = -1

Number = tuple[int, int]  # a character device's major and minor

# Numbers that no driver uses. They stand for "every number that the filter does not name".
OTHER_MAJOR, OTHER_MINOR = 4093, 1048571


# Where the kernel picks dynamic majors from.
DYNAMIC_MAJORS = frozenset((*range(234, 255), *range(384, 512)))

_LINE = re.compile(rb"([abc]) (\*|\d{1,10}):(\*|\d{1,10}) ([rwm]{0,3})")
_LETTERS = {ANY: "a", BLOCK: "b", CHAR: "c"}
_KINDS = {letter.encode(): kind for kind, letter in _LETTERS.items()}


def access_bits(letters: str) -> int:
    return READ * ("r" in letters) | WRITE * ("w" in letters) | MKNOD * ("m" in letters)


def access_letters(bits: int) -> str:
    return "r" * bool(bits & READ) + "w" * bool(bits & WRITE) + "m" * bool(bits & MKNOD)


class Driver(IntEnum):
    """The driver that owns a device's major. The values are stored in the kernel: never renumber them."""

    GPU = 1
    UVM = 2
    CAPS = 3
    IMEX = 4
    NVSWITCH = 5
    NVLINK = 6
    FS = 7
    GDRDRV = 8
    DRM = 9
    TEGRA = 10
    INFINIBAND = 11


FIXED_MAJORS = {Driver.GPU: 195, Driver.DRM: 226}

# Drivers whose major changes with each module load, by their names in /proc/devices.
DYNAMIC_DRIVERS = {
    Driver.UVM: "nvidia-uvm",
    Driver.CAPS: "nvidia-caps",
    Driver.IMEX: "nvidia-caps-imex-channels",
    Driver.NVSWITCH: "nvidia-nvswitch",
    Driver.NVLINK: "nvidia-nvlink",
    Driver.FS: "nvidia-fs",
    Driver.GDRDRV: "gdrdrv",
}


class Request(NamedTuple):
    """An attempt to access one device, which a device filter allows or denies."""

    kind: int
    major: int
    minor: int
    access: int = RW


NO_SUCH_DEVICE = Request(CHAR, OTHER_MAJOR, OTHER_MINOR)  # only a filter that allows by default allows it


class Rule(NamedTuple):
    """A set of requests. The kind, major and minor may each be ANY."""

    kind: int
    major: int
    minor: int
    access: int

    def names(self, request: Request) -> bool:
        return (
            self.major in (ANY, request.major)
            and self.minor in (ANY, request.minor)
            and self.kind in (ANY, request.kind)
        )

    def covers(self, request: Request) -> bool:
        return not request.access & ~self.access and self.names(request)

    def __str__(self) -> str:
        kind, major, minor, access = self
        numbers = f"{'*' if major == ANY else major}:{'*' if minor == ANY else minor}"
        return f"{_LETTERS[kind]} {numbers} {access_letters(access)}"


EVERYTHING = Rule(ANY, ANY, ANY, RWM)


def covered(rules: Iterable[Rule], request: Request) -> bool:
    """One rule must hold every bit asked for (match_exception in security/device_cgroup.c)."""
    return any(rule.covers(request) for rule in rules)


def witnesses(rules: Iterable[Rule]) -> set[Request]:
    """Returns one sample request for each group of devices that the rules can distinguish."""
    return {
        Request(
            kind,
            OTHER_MAJOR if rule.major == ANY else rule.major,
            OTHER_MINOR if rule.minor == ANY else rule.minor,
        )
        for rule in rules
        for kind in (BLOCK, CHAR)
        if rule.kind in (ANY, kind)
    }


class Device(NamedTuple):
    """A character device, with its current major and minor."""

    driver: Driver
    major: int
    minor: int
    path: str

    @property
    def number(self) -> str:
        return f"{self.major}:{'*' if self.minor == ANY else self.minor}"

    @property
    def pair(self) -> Number:
        return self.major, self.minor

    @property
    def request(self) -> Request:
        return Request(CHAR, self.major, self.minor)


class Grant(NamedTuple):
    """A rule that a repair adds. It includes the driver, so that a change of the major can be detected."""

    driver: Driver
    major: int
    minor: int

    @property
    def number(self) -> Number:
        return self.major, self.minor

    @property
    def rule(self) -> Rule:
        return Rule(CHAR, self.major, self.minor, RWM)

    def is_stale(self, majors: Mapping[Driver, int] | None) -> bool:
        """Whether the driver's major has changed. False if `majors` is None: /proc/devices was unreadable."""
        return majors is not None and self.driver in DYNAMIC_DRIVERS and majors.get(self.driver) != self.major


def grants_for(devices: Iterable[Device], *, whole_major: bool) -> tuple[Grant, ...]:
    wide = (Driver.GPU, Driver.UVM) if whole_major else ()
    return tuple(sorted({Grant(d.driver, d.major, ANY if d.driver in wide else d.minor) for d in devices}))


class Rules(tuple[Rule, ...]):
    """A list of rules, with a cache of its verdicts."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._verdicts: dict[Request, bool] = {}
        self.allows_by_default = EVERYTHING in self
        # A container that manages MIG has hundreds of rules, so those for one device are looked up.
        self._wide = [rule for rule in self if ANY in (rule.kind, rule.major, rule.minor)]
        self._by_number: dict[tuple[int, int, int], list[Rule]] = {}
        for rule in self:
            self._by_number.setdefault((rule.kind, rule.major, rule.minor), []).append(rule)

    def allows(self, request: Request) -> bool:
        verdict = self._verdicts.get(request)
        if verdict is None:
            exact = self._by_number.get((request.kind, request.major, request.minor), [])
            verdict = self._verdicts[request] = covered(exact + self._wide, request)
        return verdict

    def access_of(self, rule: Rule) -> int:
        """The access in the entry with exactly that rule's numbers. The kernel keeps one at most."""
        listed = self._by_number.get((rule.kind, rule.major, rule.minor))
        return listed[0].access if listed else 0


@lru_cache(maxsize=256)
def parse_list(data: bytes) -> Rules:
    """Reads a v1 devices.list. It is cached, because every rewrite leaves the same list."""
    rules = []
    for line in data.splitlines():
        match = _LINE.fullmatch(line)
        if not match:
            raise UnreadableError(f"devices.list has a line that is not a rule: {line[:40]!r}")
        kind, major, minor, access = match.groups()
        major, minor = (ANY if number == b"*" else int(number) for number in (major, minor))
        rules.append(Rule(_KINDS[kind], major, minor, access_bits(access.decode())))
    return Rules(rules)
