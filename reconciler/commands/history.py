"""`reconciler history`: the stored incidents. It needs no daemon."""

from contextlib import suppress
from math import inf
from typing import NamedTuple

from reconciler.base import clock
from reconciler.base.errors import UnreadableError
from reconciler.base.text import similar
from reconciler.cgroup.directory import Hierarchy, detect_hierarchies
from reconciler.config import Config
from reconciler.incidents import historyfile, processes, store
from reconciler.output.report import incident_report
from reconciler.output.summary import HistoryReport, summarize


class Answer(NamedTuple):
    report: HistoryReport
    notes: list[str]  # for stderr


def history(config: Config, target: str | None, since: float = -inf, until: float = inf) -> Answer:
    """Lists each incident that may have overlapped the window, since not all times are exact."""
    paths = config.paths
    notes = [
        f"the history was damaged, so incidents may be missing; the old file is {path}"
        for path in historyfile.damaged_files(paths.history)
    ]
    with store.reading(paths.history, may_recover=True) as stored:
        found = stored.since(since) if target is None else stored.of(target.strip())
        if target and not found and (close := similar(target.strip(), stored.labels())):
            notes.append(f"no incident matches {target!r}; did you mean {' or '.join(close)}?")
    if obstacle := historyfile.obstacle(paths.history):
        notes.append(obstacle)
    elif not store.exists(paths.history):
        notes.append(
            f"{paths.history} has no history yet; the daemon creates one, and so does a repair by "
            "`reconciler once`"
        )

    within: tuple[Hierarchy, ...] = ()
    with suppress(UnreadableError):
        within = detect_hierarchies(paths.cgroup)
    found = [
        processes.as_it_stands(paths.proc, within, each)
        for each in found
        if each.booted_at + each.earliest_start <= until
    ]
    found = [incident for incident in found if incident.booted_at + incident.ended_at >= since]
    found.sort(key=lambda incident: (incident.booted_at + incident.lost_at, incident.number))
    now = clock.since_boot()
    reports = [incident_report(incident, now) for incident in found]
    return Answer(HistoryReport(incidents=reports, summary=summarize(reports)), notes)
