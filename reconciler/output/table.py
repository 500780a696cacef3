"""Reports for people. No cell is given to rich as a string, so nothing from a container is read as markup."""

from collections import Counter
from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding
from rich.segment import Segment, Segments
from rich.style import Style
from rich.table import Table
from rich.text import Text

from reconciler.base.text import printable
from reconciler.core.model import State
from reconciler.output.report import ContainerReport, FindingReport, Report

_STYLES: dict[str, str] = {
    State.OK: "green",
    State.REPAIRED: "cyan",
    State.DRIFTED: "red",
    State.FAILED: "bold red",
    State.UNKNOWN: "yellow",
    State.IGNORED: "dim",
    "error": "red",
    "warning": "yellow",
    "info": "dim",
}
_RISK = {True: "yes", False: "no", None: "?"}
_ABSENT = ("no-kubelet", "no-docker")
_UNBOUNDED = 10_000

_Cell = tuple[str, str]  # its text and its style


class _Console(Console):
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

    def show_rows(self, rows: Sequence[Sequence[_Cell]]) -> None:
        """The audit's table. rich's layout is slow, so it is used only when cells have to fold."""
        widths = [max(cell_len(text) for text, _ in column) + 2 for column in zip(*rows, strict=True)]
        if self.is_terminal and sum(widths) - 2 > self.width:
            table = _table(*(text for text, _ in rows[0]))
            for column in table.columns:
                column.no_wrap = column.header not in ("CONTAINER", "GPUS")
            for row in rows[1:]:
                table.add_row(*(_text(*cell) for cell in row))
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


def _text(value: str, style: str = "") -> Text:
    return Text(printable(value), style, overflow="fold")


def _table(*headers: str) -> Table:
    return Table(*headers, box=None, pad_edge=False, show_header=any(headers), header_style="bold")


def _pairs(rows: Iterable[tuple[Text, Text]]) -> Table:
    table = _table("", "")
    table.columns[0].no_wrap = True
    for row in rows:
        table.add_row(*row)
    return table


def _gpus(numbers: Iterable[str]) -> list[str]:
    minors = (number.partition(":") for number in numbers)
    return [minor for major, _, minor in minors if major == "195" and int(minor) < 254]


_AUDIT_HEADER = [(word, "bold") for word in ("CONTAINER", "STATE", "GPUS", "MISSING", "AT RISK", "EVIDENCE")]


def _audit_row(container: ContainerReport) -> list[_Cell]:
    isolated = _gpus(device.number for device in container.devices if device.isolated)
    gpus = ",".join(gpu + " (isolated)" * (gpu in isolated) for gpu in _gpus(container.expected))
    was_read = container.state not in (State.UNKNOWN, State.IGNORED)
    return [
        (printable(container.label), ""),
        (container.state, _STYLES[container.state]),
        (gpus or "-", ""),
        (f"{len(container.missing)} of {len(container.expected)}" if was_read else "?", ""),
        (_RISK[container.at_risk], ""),
        (container.evidence.partition(":")[0], ""),
    ]


def audit(report: Report) -> None:
    console = _Console()
    if report.containers:
        console.show_rows([_AUDIT_HEADER, *map(_audit_row, report.containers)])
        console.print()
    _findings(console, report.findings)
    console.print(_summary(report))


def _summary(report: Report) -> str:
    states = Counter(container.state for container in report.containers)
    counts = ", ".join(f"{states[state]} {state}" for state in State if states[state])
    text = f"GPU containers: {counts}." if counts else "No container holds a GPU."
    absent = [finding.message for finding in report.findings if finding.code in _ABSENT]
    return f"{text}\nOn this node {' and '.join(absent)}." if absent else text


def _findings(console: _Console, findings: Sequence[FindingReport]) -> None:
    """Those with the same cure are listed together, above it."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for finding in findings:
        if finding.code not in _ABSENT:
            groups.setdefault((finding.severity, finding.code, finding.hint), []).append(finding.message)
    for (severity, code, hint), messages in groups.items():
        console.print(Text.assemble((severity, _STYLES[severity]), " ", (code, "bold")))
        rows = [*((_text("-"), _text(message)) for message in messages), (_text(">"), _text(hint))]
        console.show(_pairs(rows), 2)
        console.print()


def explanation(report: Report) -> None:
    console = _Console()
    for container in report.containers:
        console.print(
            Text.assemble(_text(container.label, "bold"), ": ", (container.state, _STYLES[container.state]))
        )
        facts = {
            "id": container.id,
            "runtime": container.runtime,
            "cgroup": container.cgroup,
            "evidence": container.evidence,
            "at risk": f"{_RISK[container.at_risk]}: {container.risk}",
            "ignored": container.ignored_because,
        }
        rows = ((_text(key), _text(value)) for key, value in facts.items() if value)
        console.show(_pairs(rows), 2, whole_rows=True)
        console.print()
        _devices(console, container)
    _findings(console, report.findings)
    if all(finding.code in _ABSENT for finding in report.findings):
        at_risk = any(container.at_risk for container in report.containers)
        console.print("Run the daemon, or `reconciler once`, to protect it." if at_risk else "Nothing to do.")


def _devices(console: _Console, container: ContainerReport) -> None:
    if not container.devices:
        return
    table = _table("DEVICE", "NUMBER", "ACCESS", "EVIDENCE")
    deniers: dict[str, list[str]] = {}
    for device in container.devices:
        access = {True: ("allowed", "green"), False: ("denied", "red"), None: ("?", "")}[device.allowed]
        evidence = device.evidence + "; isolated" * device.isolated
        table.add_row(_text(device.path), _text(device.number), _text(*access), _text(evidence))
        if device.denied_by:
            deniers.setdefault(device.denied_by, []).append(device.number)
    console.show(table, 2, whole_rows=True)
    console.print()
    for denier, numbers in deniers.items():
        rows = [(_text("denied"), _text(" ".join(numbers))), (_text("by"), _text(denier))]
        console.show(_pairs(rows), 2, whole_rows=True)
        console.print()


def diagnosis(report: Report) -> None:
    console = _Console()
    console.show(
        _pairs((_text(key.replace("_", " "), "bold"), _text(value)) for key, value in report.node.items())
    )
    console.print()
    _findings(console, report.findings)
    console.print(_summary(report))
