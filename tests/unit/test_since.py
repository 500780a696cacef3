import time
from datetime import UTC, datetime

import pytest

from reconciler.base.errors import ReconcilerError
from reconciler.base.timespec import parse_time

# A Monday. Berlin's clocks went forward the day before.
NOW = datetime(2026, 3, 30, 10, 0, tzinfo=UTC).timestamp()


@pytest.fixture(autouse=True)
def berlin(monkeypatch):
    monkeypatch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    ("texts", "utc"),
    [
        (
            ["2h", "-2h", " 2 hours ago ", "2H", "1h60m", "1h 60min", "120 Minutes Ago", "7200s"],
            "03-30 08:00",
        ),
        (["1.5d", "36 hours ago"], "03-28 22:00"),
        (["1w", "7 days ago"], "03-23 10:00"),
        (["now", "NOW", f"@{NOW:.0f}"], "03-30 10:00"),
        (["today", "2026-03-30", "00:00", "Mon 2026-03-30"], "03-29 22:00"),
        (["yesterday", "Yesterday", "2026-03-29"], "03-28 23:00"),
        (["Mar 30 09:30:00", "2026-03-30 16:30 Asia/Tokyo"], "03-30 07:30"),
        (["yesterday UTC", "2026-03-29 utc"], "03-29 00:00"),
        (["9:30", "09:30:00", "today 9:30", "2026-03-30 09:30", "2026-03-30T09:30:00"], "03-30 07:30"),
        (["2026-03-30T07:30:00Z", "2026-03-30t07:30:00.000000000z", "2026-03-30 07:30 UTC"], "03-30 07:30"),
        (
            ["2026-03-30T02:30:00-05:00", "2026-03-30 02:30 -0500", "Mon 2026-03-30 09:30:00 CEST"],
            "03-30 07:30",
        ),
    ],
)
def test_times(texts, utc):
    expected = datetime.fromisoformat(f"2026-{utc}Z").timestamp()
    assert {text: parse_time("--since", text, NOW) for text in texts} == dict.fromkeys(texts, expected)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "2",
        "2x",
        "soon",
        "2026-13-01",
        "03/30/2026",
        "25:00",
        "today Mars/Olympus",
        "today ../Tokyo",
        "@",
        "1" * 999 + "h!",
        "\0",
    ],
)
def test_what_is_no_time_gets_examples(text):
    with pytest.raises(ReconcilerError, match="is not a time") as caught:
        parse_time("--since", text, NOW)
    assert "yesterday" in caught.value.hint
