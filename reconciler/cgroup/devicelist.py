"""The v1 `devices.list` format."""

import re
from functools import lru_cache

from reconciler.devices import ANY, BLOCK, CHAR, Rule, access_bits
from reconciler.errors import UnreadableError

_LINE = re.compile(rb"([abc]) (\*|\d{1,10}):(\*|\d{1,10}) ([rwm]{0,3})")
_KINDS = {b"a": ANY, b"b": BLOCK, b"c": CHAR}


@lru_cache(maxsize=256)
def parse(data: bytes) -> tuple[Rule, ...]:
    rules = []
    for line in data.splitlines():
        match = _LINE.fullmatch(line)
        if not match:
            raise UnreadableError(f"devices.list has a line that is not a rule: {line[:40]!r}")
        kind, major, minor, access = match.groups()
        major, minor = (ANY if number == b"*" else int(number) for number in (major, minor))
        rules.append(Rule(_KINDS[kind], major, minor, access_bits(access.decode())))
    return tuple(rules)
