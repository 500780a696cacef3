"""`reconciler history`: the stored incidents. It needs no daemon."""

from contextlib import suppress
from math import inf
from typing import NamedTuple

from reconciler.base import clock, suggest
from reconciler.base.errors import UnreadableError
from reconciler.cgroup import hierarchy
from reconciler.config import Config
from reconciler.history import file, reader
from reconciler.output.incidents import HistoryReport, incident_report
from reconciler.sources import suspects


class Answer(NamedTuple):
    report: HistoryReport
    notes: list[str]  # for stderr


def history(config: Config, target: str | None, since: float = -inf) -> Answer:
    paths = config.paths
    notes = [
        f"the history was damaged, so incidents may be missing; the old file is {path}"
        for path in file.damaged_files(paths.history)
    ]
    with reader.reading(paths.history, may_recover=True) as stored:
        found = stored.since(since) if target is None else stored.of(target.strip())
        if target and not found and (close := suggest.similar(target.strip(), stored.labels())):
            notes.append(f"no incident matches {target!r}; did you mean {' or '.join(close)}?")
    if obstacle := file.obstacle(paths.history):
        notes.append(obstacle)
    elif not reader.exists(paths.history):
        notes.append(
            f"{paths.history} has no history yet; the daemon creates one, and so does a repair by "
            "`reconciler once`"
        )

    within: tuple[hierarchy.Hierarchy, ...] = ()
    with suppress(UnreadableError):
        within = hierarchy.detect(paths.cgroup)
    found = [suspects.as_it_stands(paths.proc, within, incident) for incident in found]
    found = [incident for incident in found if incident.booted_at + incident.ended_at >= since]
    found.sort(key=lambda incident: (incident.booted_at + incident.lost_at, incident.number))
    now = clock.since_boot()
    reports = [incident_report(incident, suspects.running(paths.proc, incident), now) for incident in found]
    return Answer(HistoryReport(incidents=reports), notes)
