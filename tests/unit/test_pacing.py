"""When repairs run, on a clock of our own."""

import pytest

from reconciler.triggers.pacing import (
    BACKOFF_TRANSITIONS,
    WRITER_TRANSITIONS,
    Backoff,
    NoiseBudget,
    Phase,
    Sign,
    Writer,
    WriterGate,
)

MS = 0.001


def test_systemd_needs_only_a_silence():
    gate = WriterGate()
    gate.wrote(10, denial=True)
    gate.wrote(10.5 * MS + 10, denial=False)
    assert gate.opens_at(10.0106) == pytest.approx(10.011)


def test_runc_is_awaited_until_it_has_read_back():
    gate = WriterGate()
    gate.read(10)
    gate.wrote(10 + MS, denial=True)
    assert gate.opens_at(10.1) > 10.1  # it may have lost the CPU
    gate.read(10.11)
    assert gate.opens_at(10.11) <= 10.11


@pytest.mark.parametrize("is_update", [True, False], ids=["an update begins", "a slow read-back"])
def test_a_late_read_after_a_monitors_read_and_a_wipe_may_be_runcs_first(is_update):
    gate = WriterGate()
    gate.is_old_runc = True
    gate.read(10)
    gate.wrote(10.1, denial=True)
    gate.read(10.3)
    assert gate.opens_at(10.3) == pytest.approx(10.3 + WriterGate.AFTER_LATE_READ)
    if is_update:
        gate.wrote(10.31, denial=False)
        assert gate.opens_at(10.5) > 10.5
        gate.wrote(10.5, denial=True)
        gate.read(10.5 + MS)
    assert gate.opens_at(10.5 + MS) <= 10.5 + MS


def test_our_own_slow_repair_after_a_late_read_is_not_taken_for_runcs_writes():
    gate = WriterGate()
    gate.is_old_runc = True
    gate.read(10)
    gate.wrote(10, denial=True)
    gate.read(10.02)
    began = gate.opens_at(10.02)
    assert gate.opens_at(began) <= began
    gate.wrote(began + MS, denial=False)
    gate.repaired(began=began)
    gate.read(began + 2 * MS)
    gate.wrote(began + 3 * MS, denial=True)
    assert gate.opens_at(began + 0.1) > began + 0.1


def test_an_old_runc_that_stalls_after_its_first_read_is_awaited():
    gate = WriterGate()
    gate.is_old_runc = True
    gate.read(10)
    assert gate.opens_at(10.05) > 10.05
    assert gate.opens_at(10.2) <= 10.2


def test_an_update_that_began_during_a_slow_repair_is_still_awaited():
    gate = WriterGate()
    gate.read(10.01)
    assert gate.may_have_begun(10.011)
    gate.wrote(10.012, denial=True)
    gate.repaired(began=10)
    assert gate.opens_at(10.1) > 10.1


def test_a_freeze_announces_both_of_runcs_reads():
    gate = WriterGate()
    gate.froze(10)
    gate.wrote(10.002, denial=True)
    assert gate.opens_at(10.01) > 10.01
    gate.read(10.02)
    assert gate.opens_at(10.1) > 10.1
    gate.read(10.11)
    assert gate.opens_at(10.11) <= 10.11


def test_a_slow_update_by_an_old_runc_is_sat_out():
    gate = WriterGate()
    gate.is_old_runc = True
    steps = (Sign.FREEZE, Sign.DENY, Sign.ALLOW, Sign.FREEZE, Sign.READ, Sign.DENY)
    for number, sign in enumerate(steps):
        now = 10 + 0.6 * number
        gate.see(sign, now)
        assert gate.opens_at(now + 0.59) > now + 0.59
    gate.see(Sign.READ, 13.6)
    assert gate.opens_at(13.6) <= 13.6


@pytest.mark.parametrize("reads", [1, 2], ids=["merged reads", "both reads"])
def test_rc93s_last_freezer_write_ends_its_update(reads):
    gate = WriterGate()
    gate.is_old_runc = True
    for now in (10, 10.1):
        for sign in (Sign.FREEZE, Sign.DENY, Sign.ALLOW, Sign.FREEZE):
            gate.see(sign, now)
            assert gate.opens_at(now + MS) > now + MS
        for sign in (*[Sign.READ] * reads, Sign.FREEZE):
            gate.see(sign, now + 2 * MS)
        assert gate.opens_at(now + 2 * MS) <= now + 2 * MS
        gate.repaired()


def test_a_later_runcs_freeze_holds_nothing():
    gate = WriterGate()
    gate.is_old_runc = False
    gate.froze(10)
    gate.wrote(10, denial=True)
    assert gate.opens_at(10.001) <= 10.001


def test_a_read_before_a_later_runtimes_rewrite_holds_nothing():
    gate = WriterGate()
    gate.is_old_runc, gate.needs_silence = False, False
    gate.read(10)
    gate.wrote(10.1, denial=True)
    assert gate.opens_at(10.1) <= 10.1


def test_only_a_single_unannounced_denial_is_repaired_without_a_silence():
    gate = WriterGate()
    gate.is_old_runc, gate.needs_silence = True, False
    gate.wrote(10, denial=True)
    gate.wrote(10, denial=False)
    assert (gate.state, gate.opens_at(10)) == (Writer.WIPED, 10)
    gate.repaired()
    gate.wrote(10 + MS, denial=True)
    assert (gate.state, gate.opens_at(10 + MS)) == (Writer.REWRITING, pytest.approx(10 + 1.5 * MS))
    assert gate.opens_at(10.1) <= 10.1
    gate.read(20)
    gate.wrote(20, denial=True)
    assert (gate.state, gate.opens_at(20)) == (Writer.READ_BACK_DUE, 21)


@pytest.mark.parametrize(("states", "table"), [(Writer, WRITER_TRANSITIONS), (Phase, BACKOFF_TRANSITIONS)])
def test_every_state_has_its_row_and_can_be_reached(states, table):
    assert set(table) == set(states) == {state for row in table.values() for state in row.values()}


@pytest.mark.parametrize("announce", [WriterGate.read, WriterGate.froze])
def test_a_writer_that_never_reads_back_is_soon_no_longer_awaited(announce):
    gate, waits = WriterGate(), []
    for now in (10, 20, 30, 40):
        announce(gate, now)
        gate.wrote(now, denial=True)
        moment = gate.opens_at(now)
        assert gate.opens_at(moment) <= moment
        waits.append(round(moment - now, 4))
        gate.repaired()
    assert waits == [0.25, 0.25, MS / 2, MS / 2]


@pytest.mark.parametrize("pester", [WriterGate.read, lambda gate, now: gate.wrote(now, denial=True)])
def test_nobody_holds_the_gate_for_ever(pester):
    gate, now = WriterGate(), 10.0
    gate.wrote(now, denial=True)
    while gate.opens_at(now) > now:
        now += MS / 4
        pester(gate, now)
        assert now < 11.1


def fight(period, seconds=20):
    """Returns the backoff, and the repairs made, against a writer that wipes at that period."""
    backoff, repairs, is_lost = Backoff(), 0, False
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
