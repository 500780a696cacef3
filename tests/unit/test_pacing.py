"""When repairs run, on a clock of our own."""

import pytest

from reconciler.triggers.pacing import (
    PHASE_TRANSITIONS,
    UPDATE_TRANSITIONS,
    NoiseBudget,
    Phase,
    RepairPacer,
    Sign,
    Update,
    WriterGate,
)

MS = 0.001
UPDATE = (Sign.FREEZER, Sign.READ, Sign.DENY, Sign.DENY, Sign.READ)


def gate_after(*signs, now=10, **settings):
    gate = WriterGate()
    vars(gate).update(settings)
    gate.searched(0, found_update=False)
    for sign in signs:
        gate.see(sign, now)
    return gate


def test_systemd_needs_only_a_silence():
    gate = gate_after(Sign.DENY)
    gate.see(Sign.ALLOW, 10 + 10.5 * MS)
    assert (gate.opens_at(10.0106, 0), gate.is_in_doubt) == (pytest.approx(10.011), False)


def test_an_update_is_in_doubt_until_its_read_back():
    for length in range(1, len(UPDATE)):
        assert gate_after(*UPDATE[:length]).is_in_doubt
    gate = gate_after(*UPDATE)
    assert (gate.opens_at(10, 0), gate.is_in_doubt, gate.saw_rewrite) == (10, False, True)


def test_no_time_ends_the_doubt():
    gate = gate_after(*UPDATE[:2])
    assert gate.opens_at(10, 0) == pytest.approx(10 + WriterGate.BETWEEN_READS)
    gate.see(Sign.DENY, 1000)
    assert (gate.opens_at(2000, 0) <= 2000, gate.is_in_doubt) == (True, True)


@pytest.mark.parametrize(
    "signs",
    [
        (Sign.READ, Sign.DENY, Sign.FREEZER, Sign.READ),
        (Sign.FREEZER, Sign.DENY, Sign.ALLOW, Sign.FREEZER, Sign.READ),
        (Sign.FREEZER, Sign.READ, Sign.READ, Sign.DENY, Sign.READ),
        (Sign.READ, *UPDATE),
        (Sign.FREEZER, Sign.READ, *UPDATE),
    ],
    ids=[
        "after a monitor and a wipe",
        "after systemd's writes",
        "a third read",
        "beside a monitor",
        "two at once",
    ],
)
def test_a_read_that_may_not_be_the_read_back_leaves_the_doubt(signs):
    assert gate_after(*signs).is_in_doubt


def test_a_search_ends_the_doubt_only_if_nothing_came_after_it_began():
    assert WriterGate().is_in_doubt
    gate = gate_after(Sign.FREEZER)
    gate.searched(9, found_update=False)
    gate.searched(11, found_update=True)
    assert gate.is_in_doubt
    gate.searched(11, found_update=False)
    assert not gate.is_in_doubt
    gate.missed_events(12)
    assert gate.is_in_doubt


def test_a_later_runcs_reads_hold_nothing():
    gate = gate_after(*UPDATE[:3], may_read_back=False, needs_silence=False)
    assert (gate.opens_at(10, 0), gate.is_in_doubt) == (10, False)


def test_only_a_single_unannounced_denial_is_repaired_without_a_silence():
    gate = gate_after(Sign.DENY, Sign.ALLOW, needs_silence=False)
    assert gate.opens_at(10, 0) == 10
    gate.see(Sign.DENY, 10 + MS)
    assert gate.opens_at(10 + MS, 0) == pytest.approx(10 + 1.5 * MS)


@pytest.mark.parametrize(("states", "table"), [(Update, UPDATE_TRANSITIONS), (Phase, PHASE_TRANSITIONS)])
def test_every_state_has_its_row_and_can_be_reached(states, table):
    assert set(table) == set(states) == {state for row in table.values() for state in row.values()}


@pytest.mark.parametrize("signs", [UPDATE[:2], (Sign.DENY,)])
def test_nobody_holds_the_gate_for_ever(signs):
    gate, now = gate_after(Sign.DENY), 10.0
    while gate.opens_at(now, 0) > now:
        now += MS / 4
        for sign in signs:
            gate.see(sign, now)
        assert now < 11.1


def fight(period, seconds=20):
    """Returns the backoff, and the repairs made, against a writer that wipes at that period."""
    backoff, repairs, is_lost = RepairPacer(), 0, False
    for tick in range(int(seconds / period)):
        now = 100 + tick * period
        if not is_lost:
            backoff.lost(now)
        is_lost = backoff.not_before > now + period - MS
        if not is_lost:
            backoff.repaired(max(now + MS, backoff.not_before))
            repairs += 1
    return backoff, repairs


@pytest.mark.parametrize("period", [2 * MS, 5 * MS, 9 * MS])
def test_a_wipe_every_few_milliseconds_is_a_fight(period):
    backoff, repairs = fight(period)
    assert backoff.fighting
    assert repairs < 25
    backoff.repaired(200)
    backoff.holds(201)
    assert not backoff.fighting


@pytest.mark.parametrize("period", [15 * MS, 30 * MS])
def test_a_wipe_every_few_tens_is_not(period):
    backoff, repairs = fight(period)
    assert (backoff.fighting, repairs) == (False, int(20 / period))


def test_noise_pauses_only_while_it_lasts():
    budget = NoiseBudget()
    pauses = [budget.spend(10 + tick * MS) for tick in range(200)]
    assert not any(pauses[:60])
    assert all(pauses[100:])
    assert not budget.spend(20)
