"""One line for node-problem-detector, which cuts a plugin's output at 80 bytes."""

from reconciler.base.text import printable
from reconciler.core.status import State
from reconciler.output.report import CANNOT_TELL, DRIFT, Report

WIDTH = 80


def line(report: Report) -> str:
    def named(what: str, *states: State) -> str:
        labels = [container.label for container in report.containers if container.state in states]
        return f"{len(labels)} container(s) {what}: {', '.join(labels)}" if labels else ""

    if report.exit_status == DRIFT:
        text = named("lost GPU access", State.DRIFTED, State.FAILED)
    elif report.exit_status == CANNOT_TELL:
        down = ", ".join(source for source, up in report.sources.items() if not up)
        text = named("in an unknown state", State.UNKNOWN) or f"cannot tell; down: {down}"
    elif any(finding.code == "no-driver" for finding in report.findings):
        text = "no NVIDIA driver is loaded"
    else:
        text = (
            f"GPU access is intact in {sum(c.state != State.IGNORED for c in report.containers)} container(s)"
        )
    return fit(text)


def fit(text: str) -> str:
    text = printable(text).encode("ascii", "backslashreplace").decode()
    return text if len(text) <= WIDTH else text[: WIDTH - 3] + "..."
