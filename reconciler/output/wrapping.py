"""Wraps text for a terminal, without splitting anything that a reader would copy or search for."""

import re
from collections.abc import Iterable, Iterator

from rich.cells import cell_len

# A line may end after a space, or after a comma in a list such as nvidia0,nvidia1.
_WORD = re.compile(
    r"""(?:
        `[^`]*`                              # a command
      | "\w[^"]{,24}"                        # a short quotation, such as an argument
      | \d-\d\d\ \d\d:                       # a date with its time
      | \d\ (?:ms|s|min|h|days|inside)\b     # a number with its unit
      | ,(?![a-z]) | [^ ,]
    )+,?\ * | ,\ *""",
    re.VERBOSE,
)


def wrap(text: str, width: int, start: int = 0, indent: int = 0) -> str:
    """The text begins in column `start`, and its further lines in column `indent`.

    A word that is too long for that takes room from the indent.
    """
    lines, column = [""], start
    for word in _pieces(_WORD.findall(text), width):
        length = cell_len(word.rstrip())
        if column and column + length > width:
            column = max(min(indent, width - length), 0)
            lines.append(" " * column)
        lines[-1] += word
        column += cell_len(word)
    return "\n".join(line.rstrip() for line in lines)


def _pieces(words: Iterable[str], width: int, marks: str = "/-") -> Iterator[str]:
    """Only a word that is wider than the terminal is divided: after its slashes, or else its hyphens.

    A command never is. The terminal folds it, and so it is still copied as one line.
    """
    for word in words:
        if marks and cell_len(word.rstrip()) > width and "`" not in word:
            yield from _pieces(re.split(f"(?<=.{marks[0]})(?=[^ ])", word), width, marks[1:])
        else:
            yield word
