"""The orders of events that a real node cannot be made to produce on demand."""

import pytest

from reconciler.daemon import incidents
from reconciler.incidents.cause import Circumstances, PropertyChange, Reload, Traces, earliest_trace, verdict
from reconciler.incidents.traces import requester

from .incidents import incident

LOST = 1000.0
SYSTEMDS = Circumstances(since=100, is_timed=True, by_systemd=True)
ON_V2 = SYSTEMDS._replace(has_program=True)
DEFERRED = Reload(200, may_be_deferred=True)


def weight(at):
    return PropertyChange(at, "docker-1.scope", "CPUWeight")


@pytest.mark.parametrize(
    ("known", "traces", "kind"),
    [
        (SYSTEMDS, Traces([Reload(999.5)]), "daemon-reload"),
        (SYSTEMDS, Traces([Reload(900)]), "unknown"),
        (SYSTEMDS, Traces([Reload(1000.01)]), "unknown"),
        (SYSTEMDS._replace(since=999.7), Traces([Reload(999.5)]), "unknown"),
        (SYSTEMDS._replace(by_systemd=False), Traces([Reload(999.5)], [weight(999.9)]), "unknown"),
        (SYSTEMDS, Traces([Reload(995)], [weight(999.99)]), "unit-change"),
        (SYSTEMDS, Traces([Reload(999.5)], [weight(999)]), "daemon-reload"),
        (SYSTEMDS, Traces([Reload(999.5)], [weight(1000.01)], 1000.02), "daemon-reload"),
        (SYSTEMDS, Traces([], [weight(999.99)], 1000.2), "runtime-update"),
        (SYSTEMDS, Traces([], [weight(999.99)], 999.8), "unit-change"),
        (SYSTEMDS, Traces([], [weight(999.99)], 1007), "runtime-update"),
        (SYSTEMDS, Traces([], [weight(999.99)], 1100), "unit-change"),
        (SYSTEMDS, Traces([], [weight(999.99)], 500, running_runcs=[999]), "unknown"),
        (SYSTEMDS, Traces([], [weight(999.99)], 500, running_runcs=[900, 1001]), "unit-change"),
        (SYSTEMDS, Traces([], [weight(999.99)], None, running_runcs=[999]), "unit-change"),
        (
            SYSTEMDS,
            Traces([], [weight(999.99), PropertyChange(1000.3, "u", "CPUQuota")], 1000.4),
            "unit-change",
        ),
        (SYSTEMDS, Traces([], [weight(1000.5)], 50), "unit-change"),
        (SYSTEMDS, Traces([], [weight(1000.5)], 1000.6), "unknown"),
        (SYSTEMDS, Traces([], [], 1000.01), "unknown"),
        (SYSTEMDS._replace(is_old_runc=True), Traces([], [], 1000.01), "runtime-update"),
        (SYSTEMDS._replace(is_old_runc=True), Traces([], [], 999), "unknown"),
        (SYSTEMDS._replace(is_old_runc=True, since=999.996), Traces([], [], 999.995), "runtime-update"),
        (SYSTEMDS._replace(is_old_runc=True, since=999.5), Traces([], [], 999.499), "unknown"),
        (ON_V2, Traces([DEFERRED]), "daemon-reload"),
        (ON_V2, Traces([Reload(200)]), "unknown"),
        (ON_V2._replace(since=300), Traces([DEFERRED]), "unknown"),
        (ON_V2._replace(by_systemd=False), Traces([DEFERRED]), "unknown"),
        (SYSTEMDS, Traces([DEFERRED]), "unknown"),
        (ON_V2, Traces([DEFERRED], [weight(1000.01)]), "unit-change"),
        (ON_V2, Traces([DEFERRED], [weight(1000.5)], 50), "unit-change"),
    ],
)
def test_a_trigger_needs_its_own_trace_at_the_right_time(known, traces, kind):
    assert verdict(incident(LOST, booted_at=0), known, traces).trigger.kind == kind


def test_a_list_that_was_found_without_devices_is_dated_by_the_first_reload():
    found = incident(LOST, booted_at=0, good_at=100, is_exact=False)
    answer = verdict(found, SYSTEMDS._replace(is_timed=False), Traces([Reload(50), Reload(300), Reload(600)]))
    assert (answer.trigger.kind, answer.trigger.at, answer.lost_by) == ("daemon-reload", 300, 300)


def test_a_deferred_reload_is_looked_for_but_does_not_date_the_loss():
    assert earliest_trace(incident(LOST, booted_at=0), ON_V2) < DEFERRED.at
    found = incident(LOST, booted_at=0, good_at=100, is_exact=False)
    answer = verdict(found, ON_V2, Traces([DEFERRED, DEFERRED._replace(at=600)]))
    assert (answer.trigger.kind, answer.trigger.at, answer.lost_by) == ("daemon-reload", 200, None)


@pytest.mark.parametrize(
    ("request_line", "caller"),
    [
        (
            "Reload requested from client PID 7 ('systemctl') (unit a@b.service)...",
            ("systemctl (PID 7)", "a@b.service"),
        ),
        ("Reexecution requested from client PID 7 ('systemctl')...", ("systemctl (PID 7)", None)),
        ("Reloading requested from client PID 7 ('') (unit x.y)')...", ("') (unit x.y) (PID 7)", None)),
        ("Reloading nginx.service - requested from client PID 7...", None),
    ],
)
def test_the_caller_of_a_reload(request_line, caller):
    entries = [(1.0, request_line), (1.001, "Reloading..."), (1.5, "Reloading...")]
    assert requester(entries, Reload(1.001)) == caller
    assert requester(entries, Reload(1.5)) is None  # a SIGHUP, which names nobody


def test_an_event_after_a_freeze_may_be_an_old_one(monkeypatch):
    now = 100.0
    monkeypatch.setattr(incidents.time, "monotonic", lambda: now)
    monkeypatch.setattr(incidents.asyncio, "sleep", lambda seconds: Sleep())

    class Sleep:
        def __await__(self):
            yield

    watch = incidents.StallDetector()
    beating = watch.run()
    beating.send(None)
    now = 101.9
    assert watch.stalled_since(now) is None
    now = 109.0
    beating.send(None)
    assert (watch.stalled_since(now), watch.stalled_since(99.0)) == (100.0, None)
    now = 110.0
    assert watch.stalled_since(now) is None
    beating.close()


@pytest.mark.parametrize(("saved_at", "kind"), [(1000.2, "runtime-update"), (1004, "unknown")])
def test_an_update_long_after_an_unseen_change_is_not_blamed_for_it(saved_at, kind):
    unseen = incident(LOST, booted_at=0, is_exact=False, good_at=500)
    trigger = verdict(unseen, ON_V2, Traces([], [weight(999.99)], saved_at)).trigger
    assert (trigger.kind, (trigger.at or 0) <= LOST) == (kind, True)
