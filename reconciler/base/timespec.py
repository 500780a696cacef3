"""Parses the times of --since and --until, as journalctl does."""

import re
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from math import inf
from zoneinfo import ZoneInfo

from reconciler.base.errors import ReconcilerError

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


def parse_window(since: str | None, until: str | None, now: float) -> tuple[float, float]:
    """Returns two Unix times. Raises ReconcilerError."""
    start = -inf if since is None else parse_time("--since", since, now)
    end = inf if until is None else parse_time("--until", until, now)
    if end < start:
        raise ReconcilerError(
            f"--until {until!r} is earlier than --since {since!r}",
            "Give the earlier time to --since. A time without a day is today's, so last night is "
            '`--since "yesterday 22:00" --until 06:00`.',
        )
    return start, end


def parse_time(flag: str, text: str, now: float) -> float:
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
    raise ReconcilerError(f"{flag}: {text[:60]!r} is not a time", _HINT)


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
