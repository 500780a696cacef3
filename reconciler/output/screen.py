"""Terminal output. Cells are never passed to rich as strings, so container names are not parsed as markup."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding
from rich.segment import Segment, Segments
from rich.style import Style
from rich.table import Table
from rich.text import Text

from reconciler.base.text import printable

YES_NO = {True: "yes", False: "no", None: "?"}
_UNBOUNDED = 10_000
_NARROWEST = 76  # on a narrower terminal rich would cut words, so whole rows wrap instead
# The columns that wrap on a narrow terminal.
_FOLDING = ("CONTAINER", "GPUS", "LOST", "OUTAGE", "PROCESSES")

Cell = tuple[str, str]  # its text and its style


class Screen(Console):
    def __init__(self) -> None:
        super().__init__(highlight=False, markup=False, emoji=False)
        if self.no_color:
            self._color_system = None  # rich would keep bold and dim

    def show(self, table: Table, indent: int = 0, *, whole_rows: bool = False) -> None:
        """With `whole_rows` a pipe gets each row on one line, for grep."""
        options = self.options.update(width=_UNBOUNDED if whole_rows and not self.is_terminal else self.width)
        for segments in self.render_lines(
            Padding(table, (0, 0, 0, indent), expand=False), options, pad=False
        ):
            line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            line.rstrip()
            self.print(line, soft_wrap=True)

    def show_rows(self, rows: Sequence[Sequence[Cell]]) -> None:
        """Prints a table whose first row is the header.

        rich's layout is slow, so it is used only to wrap cells.
        """
        widths = [max(cell_len(text) for text, _ in column) + 2 for column in zip(*rows, strict=True)]
        if self.is_terminal and sum(widths) - 2 > self.width >= _NARROWEST:
            table = grid(*(text for text, _ in rows[0]))
            for column in table.columns:
                column.no_wrap = column.header not in _FOLDING
                column.min_width = 10 if column.header == "LOST" else None
            for row in rows[1:]:
                table.add_row(*(plain(*cell) for cell in row))
            self.show(table)
            return
        segments = []
        for row in rows:
            for (text, style), width in zip(row, widths, strict=True):
                segments += [
                    Segment(text, Style.parse(style) if style else None),
                    Segment(" " * (width - cell_len(text))),
                ]
            segments[-1] = Segment.line()
        self.print(Segments(segments), crop=False)


def plain(value: str, style: str = "") -> Text:
    return Text(printable(value), style, overflow="fold")


def grid(*headers: str) -> Table:
    return Table(*headers, box=None, pad_edge=False, show_header=any(headers), header_style="bold")


def pairs(rows: Iterable[tuple[Text, Text]]) -> Table:
    table = grid("", "")
    table.columns[0].no_wrap = True
    for row in rows:
        table.add_row(*row)
    return table


def header(*words: str) -> list[Cell]:
    return [(word, "bold") for word in words]
