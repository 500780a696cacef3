"""The v1 `devices.list` format."""

import re
from collections.abc import Iterable
from functools import lru_cache

from reconciler.devices import ANY, BLOCK, CHAR, EVERYTHING, Request, Rule, access_bits, covered
from reconciler.errors import UnreadableError

_LINE = re.compile(rb"([abc]) (\*|\d{1,10}):(\*|\d{1,10}) ([rwm]{0,3})")
_KINDS = {b"a": ANY, b"b": BLOCK, b"c": CHAR}


class Rules(tuple[Rule, ...]):
    """A list, with the verdicts asked of it so far."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._verdicts: dict[Request, bool] = {}
        self.allows_by_default = EVERYTHING in self

    def allows(self, request: Request) -> bool:
        verdict = self._verdicts.get(request)
        if verdict is None:
            verdict = self._verdicts[request] = covered(self, request)
        return verdict


@lru_cache(maxsize=256)
def parse(data: bytes) -> Rules:
    """Shared, because every wipe leaves the same list."""
    rules = []
    for line in data.splitlines():
        match = _LINE.fullmatch(line)
        if not match:
            raise UnreadableError(f"devices.list has a line that is not a rule: {line[:40]!r}")
        kind, major, minor, access = match.groups()
        major, minor = (ANY if number == b"*" else int(number) for number in (major, minor))
        rules.append(Rule(_KINDS[kind], major, minor, access_bits(access.decode())))
    return Rules(rules)
