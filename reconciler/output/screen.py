"""Lays text out. A terminal gets lines that fit it, and a pipe gets each row and message whole, for grep.

All text is escaped here and reaches rich as segments, so a container's name is never parsed as markup.
"""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from reconciler.base.text import printable
from reconciler.output.wrapping import wrap

NOTHING = "-"
_NAME = "CONTAINER"
_GAP = 2
_UNBOUNDED = 2**31

Cell = str | tuple[str, str]  # its text, or that and its style


class Screen:
    def __init__(self) -> None:
        self._console = console = Console()
        if console.no_color:
            console._color_system = None  # rich would keep bold and dim
        self._width = console.width if console.is_terminal else _UNBOUNDED

    def say(self, *cells: Cell, indent: int = 0) -> None:
        """Prints the cells as one line. The last one wraps, in line with its own start."""
        self._print(self._line([_styled(cell) for cell in cells], indent))

    def pairs(self, rows: Iterable[tuple[str, str]], indent: int = 0, style: str = "") -> None:
        listed = list(rows)
        width = max((cell_len(key) for key, _ in listed), default=0) + _GAP
        for key, value in listed:
            self.say((key.ljust(width), style), value, indent=indent)

    def table(self, headers: Sequence[str], rows: Iterable[Sequence[Cell]], indent: int = 0) -> None:
        """While the rows do not fit, the widest column leaves them for a line of its own.

        The container's name goes above its row. Any other column goes below, and the first one never does.
        """
        cells = [[(header, "bold") for header in headers], *([*map(_styled, row)] for row in rows)]
        widths = {
            index: max(cell_len(text) for text, _ in column) + _GAP
            for index, column in enumerate(zip(*cells, strict=True))
        }
        name = headers.index(_NAME) if _NAME in headers else None
        movable = [index for index in sorted(widths, key=widths.__getitem__) if index or index == name]
        above = None
        while movable and indent + sum(widths.values()) - _GAP > self._width:
            del widths[index := movable.pop()]
            if index == name:
                above, indent = name, indent + _GAP
        below = [index for index in range(len(headers)) if index != above and index not in widths]

        segments = []
        for row in cells:
            if above is not None:
                segments += self._line([row[above]], indent - _GAP)
            padded = [(_padded(row[index][0], width), row[index][1]) for index, width in widths.items()]
            segments += self._line(padded, indent)
            for index in below if row is not cells[0] else ():
                if row[index][0] != NOTHING:
                    segments += self._line([(f"{headers[index]}: ", "dim"), row[index]], indent + _GAP)
        self._print(segments)

    def _line(self, cells: Sequence[tuple[str, str]], indent: int) -> list[Segment]:
        *lead, (text, style) = cells or [("", "")]
        start, text = indent + sum(cell_len(each) for each, _ in lead), text.rstrip()
        if start + cell_len(text) > self._width:
            text = wrap(text, self._width, start, start)
        parts = [(" " * indent, ""), *lead, (text, style), ("\n", "")]
        return [Segment(each, Style.parse(style) if style else None) for each, style in parts]

    def _print(self, segments: list[Segment]) -> None:
        self._console.print(Segments(segments), crop=False)


def counted(number: int, noun: str, plural: str = "s") -> str:
    return f"{number} {noun}{plural * (number != 1)}"


def _styled(cell: Cell) -> tuple[str, str]:
    text, style = (cell, "") if isinstance(cell, str) else cell
    return printable(text), style


def _padded(text: str, width: int) -> str:
    return text + " " * (width - cell_len(text))
