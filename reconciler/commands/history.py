"""`reconciler history`: the stored incidents. It needs no daemon."""

import re
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from math import inf
from typing import NamedTuple
from zoneinfo import ZoneInfo

from reconciler.base import clock
from reconciler.base.errors import ReconcilerError, UnreadableError
from reconciler.base.text import similar
from reconciler.cgroup.directory import Hierarchy, detect_hierarchies
from reconciler.config import Config
from reconciler.incidents import historyfile, processes, store
from reconciler.output.report import HistoryReport, incident_report

_DAY = 86400
# As in systemd.time(7), where "m" is minutes and "M" is months.
_UNITS = {
    name: seconds
    for names, seconds in (
        ("ms msec", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", _DAY),
        ("w week weeks", 7 * _DAY),
        ("M month months", 30.44 * _DAY),
        ("y year years", 365.25 * _DAY),
    )
    for name in names.split()
}
_SPAN = r"([0-9]++(?:\.[0-9]+)?) ?([a-zA-Z]++) ?"
_DAYS_BACK = {"today": 0, "yesterday": 1, "tomorrow": -1}
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]* ")
_HINT = (
    'Give a duration such as 2h or "30 min ago", or a time such as today, yesterday, 2026-03-14, '
    '"2026-03-14 09:30" or an RFC 3339 timestamp.'
)


class Answer(NamedTuple):
    report: HistoryReport
    notes: list[str]  # for stderr


def history(config: Config, target: str | None, since: float = -inf) -> Answer:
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
    found = [processes.as_it_stands(paths.proc, within, incident) for incident in found]
    found = [incident for incident in found if incident.booted_at + incident.ended_at >= since]
    found.sort(key=lambda incident: (incident.booted_at + incident.lost_at, incident.number))
    now = clock.since_boot()
    reports = [incident_report(incident, now) for incident in found]
    return Answer(HistoryReport(incidents=reports), notes)


def parse_since(text: str, now: float) -> float:
    """Returns a Unix time. A time without a zone is local. Raises ReconcilerError."""
    words = " ".join(text.split())
    with suppress(ValueError, KeyError, OverflowError, OSError):
        if span := re.fullmatch(rf"-?((?:{_SPAN})+)", re.sub(r"(?i) ago$", "", words)):
            parts = re.findall(_SPAN, span[1])
            return now - sum(
                float(count) * (_UNITS.get(unit) or _UNITS[unit.lower()]) for count, unit in parts
            )
        if re.fullmatch(r"@[0-9]+(\.[0-9]+)?", words):
            return float(words[1:])
        return now if words.lower() == "now" else _moment(words, now).timestamp()
    raise ReconcilerError(f"--since: {text[:60]!r} is not a time", _HINT)


def _moment(words: str, now: float) -> datetime:
    start, _, last = words.rpartition(" ")
    zone = ZoneInfo(last) if start and "/" in last else UTC if last.upper() == "UTC" else None
    # systemctl prints times with the weekday and the local zone's name.
    words = _WEEKDAY.sub("", (start if zone or last.upper() in time.tzname else words).lower())
    today = datetime.fromtimestamp(now, zone).date()
    day, _, clock = words.partition(" ")
    if day in _DAYS_BACK:
        words = f"{today - timedelta(days=_DAYS_BACK[day])} {clock or '00:00'}"
    elif re.match(r"[0-9]{1,2}:", words):
        words = f"{today} {words}"
    elif day in _MONTHS:  # as the journal prints it, without a year
        month, (date, _, clock) = _MONTHS.index(day) + 1, clock.partition(" ")
        year = today.year - ((month, int(date)) > (today.month, today.day))
        words = f"{year}-{month:02}-{int(date):02} {clock or '00:00'}"
    if not re.match(r"[0-9]{4}-", words):
        raise ValueError("a date begins with its year")
    # journalctl takes an hour of one digit, and a space before an offset.
    words = re.sub(r" (?=[+-][0-9])", "", re.sub(r"(?<= )(?=[0-9]:)", "0", words))
    moment = datetime.fromisoformat(words.upper())
    return moment.replace(tzinfo=moment.tzinfo or zone)
