"""The v1 `devices.list` format."""

import re
from collections.abc import Iterable
from functools import lru_cache

from reconciler.base.errors import UnreadableError
from reconciler.core.devices import ANY, BLOCK, CHAR, EVERYTHING, Request, Rule, access_bits, covered

_LINE = re.compile(rb"([abc]) (\*|\d{1,10}):(\*|\d{1,10}) ([rwm]{0,3})")
_KINDS = {b"a": ANY, b"b": BLOCK, b"c": CHAR}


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


@lru_cache(maxsize=64)
def shared(rules: tuple[Rule, ...]) -> Rules:
    """Cached, because most units list the same devices."""
    return Rules(rules)


@lru_cache(maxsize=256)
def parse(data: bytes) -> Rules:
    """Cached, because every rewrite leaves the same list."""
    rules = []
    for line in data.splitlines():
        match = _LINE.fullmatch(line)
        if not match:
            raise UnreadableError(f"devices.list has a line that is not a rule: {line[:40]!r}")
        kind, major, minor, access = match.groups()
        major, minor = (ANY if number == b"*" else int(number) for number in (major, minor))
        rules.append(Rule(_KINDS[kind], major, minor, access_bits(access.decode())))
    return Rules(rules)
