"""A container's totals never fall, and count each loss once."""

from functools import reduce
from math import inf

import pytest

from reconciler.incidents.incident import Ending, Trigger, TriggerKind
from reconciler.incidents.totals import added

from .incidents import incident

RELOAD = Trigger(TriggerKind.DAEMON_RELOAD)


def totals_of(*incidents, gpus=4):
    totals = reduce(lambda totals, each: added(totals, each, gpus), incidents, None)
    return totals.incidents, totals.seconds, totals.gpu_seconds


def test_incidents_that_are_read_again_change_nothing():
    first, second = incident(10, seconds=2), incident(20, seconds=3, trigger=RELOAD, repeats=4)
    expected = {"unknown": 1, "daemon-reload": 5}, {"unknown": 2, "daemon-reload": 3}, 5
    assert totals_of(first, second) == totals_of(first, first, second, first, second) == expected


def test_an_ongoing_outage_grows_under_its_first_trigger_and_older_news_takes_nothing_back():
    def ongoing(seen_at):
        return incident(10, ending=Ending.ONGOING, ended_at=inf, is_end_exact=False, seen_at=seen_at)

    assert totals_of(ongoing(10), ongoing(40), ongoing(20)) == ({"unknown": 1}, {"unknown": 30}, 30)
    ended = incident(10, seconds=50, trigger=RELOAD)
    assert totals_of(ongoing(40), ended, ongoing(40)) == ({"unknown": 1}, {"unknown": 50}, 50)


@pytest.mark.parametrize(
    ("devices", "gpus"), [(("195:0", "195:3", "195:254", "195:255", "509:0"), 2), (("509:0", "509:1"), 4)]
)
def test_a_device_that_every_gpu_needs_takes_them_all(devices, gpus):
    assert totals_of(incident(10, seconds=3, devices=devices))[2] == 3 * gpus


def test_a_renamed_container_brings_no_incident_to_its_new_name():
    first, second = incident(10, seconds=2), incident(20, seconds=3)
    renamed = second._replace(subject=second.subject._replace(name="renamed"))
    assert totals_of(first, renamed) == totals_of(first, renamed, first, renamed) == totals_of(second)
