"""Matches names against thousands of shell patterns without compiling them all."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

_WILDCARDS = re.compile(r"[*?]|\[!?\]?[^\]]*\]")


class Patterns:
    def __init__(self, patterns: Iterable[str]) -> None:
        # A name can match only if it holds each of the pattern's runs of plain text.
        self._patterns = [(max(_WILDCARDS.split(pattern), key=len), pattern) for pattern in patterns]

    def first_match(self, names: Sequence[str]) -> str | None:
        joined = "\n".join(names)
        for pattern in [pattern for longest, pattern in self._patterns if longest in joined]:
            has_text = all(text in joined for text in _WILDCARDS.split(pattern))
            if has_text and any(fnmatchcase(name, pattern) for name in names):
                return pattern
        return None
