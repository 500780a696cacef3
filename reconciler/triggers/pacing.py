"""State machines that decide when a repair may run. They do no I/O, and the time is passed in."""

from enum import Enum, auto
from math import inf


class Sign(Enum):
    """What was done to a cgroup, according to an event."""

    ATTACH = auto()  # a BPF program may have been attached
    DENY = auto()
    ALLOW = auto()
    READ = auto()
    LATE_READ = auto()  # a read long after the last write, under a runc that is known to read back
    FREEZE = auto()
    REPAIR = auto()  # our own repair
    CHILD = auto()  # a v1 child cgroup was made, or its list was written


class Writer(Enum):
    """What the writer of a v1 list seems to be doing.

    systemd, and runc up to rc10, write `a` to devices.deny and then each rule. runc from rc91 to rc95 reads
    the list, writes the difference, reads the list again, and fails unless it matches. With the systemd
    driver both of its reads come after systemd's writes, and only the freeze before them announces them.
    inotify may merge the two reads into one event, but runc then writes freezer.state once more.
    """

    IDLE = auto()
    WIPED = auto()  # one denial with no read or freeze before it, so no read-back will follow
    REWRITING = auto()  # more than one such denial
    LIST_READ = auto()  # by a monitor, or by runc as its update begins
    FROZEN = auto()  # both of runc's reads are due
    READ_ONCE = auto()  # the first of those reads has happened
    READ_BACK_DUE = auto()
    READ_IN_DOUBT = auto()  # a slow runc read back, or another writer went first and runc only now begins
    READ_BACK = auto()  # the update is over, except for a last write to freezer.state


_UPDATE_SIGNS = {Sign.READ: Writer.LIST_READ, Sign.FREEZE: Writer.FROZEN}
# An action that is not listed changes neither the state nor its age.
WRITER_TRANSITIONS: dict[Writer, dict[Sign, Writer]] = {
    Writer.IDLE: {Sign.DENY: Writer.WIPED, **_UPDATE_SIGNS},
    Writer.WIPED: {Sign.DENY: Writer.REWRITING, Sign.REPAIR: Writer.REWRITING, **_UPDATE_SIGNS},
    Writer.REWRITING: {Sign.DENY: Writer.REWRITING, Sign.REPAIR: Writer.REWRITING, **_UPDATE_SIGNS},
    Writer.LIST_READ: {Sign.DENY: Writer.READ_BACK_DUE, Sign.REPAIR: Writer.IDLE, **_UPDATE_SIGNS},
    Writer.FROZEN: {
        Sign.READ: Writer.READ_ONCE,
        Sign.DENY: Writer.FROZEN,
        Sign.ALLOW: Writer.FROZEN,
        Sign.FREEZE: Writer.FROZEN,
        Sign.REPAIR: Writer.IDLE,
    },
    Writer.READ_ONCE: {
        Sign.READ: Writer.READ_BACK,
        Sign.DENY: Writer.READ_BACK_DUE,
        Sign.ALLOW: Writer.READ_ONCE,
        Sign.FREEZE: Writer.IDLE,
        Sign.REPAIR: Writer.IDLE,
    },
    Writer.READ_BACK_DUE: {
        Sign.READ: Writer.READ_BACK,
        Sign.LATE_READ: Writer.READ_IN_DOUBT,
        Sign.DENY: Writer.READ_BACK_DUE,
        Sign.ALLOW: Writer.READ_BACK_DUE,
        Sign.FREEZE: Writer.FROZEN,
        Sign.REPAIR: Writer.IDLE,
    },
    Writer.READ_IN_DOUBT: {
        Sign.READ: Writer.READ_BACK,
        Sign.DENY: Writer.READ_BACK_DUE,
        Sign.ALLOW: Writer.READ_BACK_DUE,
        Sign.FREEZE: Writer.FROZEN,
        Sign.REPAIR: Writer.IDLE,
    },
    Writer.READ_BACK: {Sign.READ: Writer.LIST_READ, Sign.DENY: Writer.REWRITING, Sign.FREEZE: Writer.IDLE},
}
_MID_UPDATE = (Writer.FROZEN, Writer.READ_ONCE, Writer.READ_BACK_DUE)


class WriterGate:
    """Holds a v1 repair back until the cgroup's writer has finished."""

    QUIET = 0.0005
    BETWEEN_READS = 0.005
    BETWEEN_DENIALS = 0.010
    AFTER_LATE_READ = 0.1  # also after a first read, if the runc is known to be old
    PATIENCE = 0.25  # how long to wait for the writer's next step
    PATIENCE_WITH_OLD_RUNC = 1.0
    LONGEST = 4  # the total wait is at most this multiple of the patience
    MISSES = 2  # after this many waits time out, assume that the writer never reads back
    POLLING = 4  # after this many reads without a write, assume that the reader is a monitor

    def __init__(self) -> None:
        self.is_old_runc: bool | None = None  # None while its version is unknown
        self.needs_silence = True  # wait for the writer's last rule, which may change the repair
        self.state = Writer.IDLE
        self.updates = 0  # how many runc updates seem to have begun
        self._since = -inf
        self._last_write = -inf
        self._last_denial = -inf
        self._has_allowed_since = False  # since that denial; events in one batch have the same time
        self._reads = 0
        self._began_with_read = False  # and not with a freeze, which only runc does
        self._misses = 0
        self._held_since = inf

    @property
    def _patience(self) -> float:
        return self.PATIENCE_WITH_OLD_RUNC if self.is_old_runc else self.PATIENCE

    def _state_at(self, now: float) -> Writer:
        """Every state times out, because the writer may have died or may have been only a monitor."""
        if self.state in _MID_UPDATE:
            life = self._patience
        else:
            life = self.BETWEEN_DENIALS if self.state in (Writer.WIPED, Writer.REWRITING) else self.PATIENCE
        if now - self._since >= life:
            return Writer.IDLE
        if self.state == Writer.READ_IN_DOUBT and now - self._since >= self.AFTER_LATE_READ:
            # The gate has opened, so a grant may be our own, and a read is a first one.
            return Writer.LIST_READ
        return self.state

    def see(self, sign: Sign, now: float) -> None:
        if sign in _UPDATE_SIGNS and self.is_old_runc is False:
            return  # newer runc versions also freeze, but never read the list back
        state = self._state_at(now)
        if sign == Sign.READ:
            self._reads += 1
            if state in _MID_UPDATE or now - self._last_denial < self.BETWEEN_READS:
                self._misses = 0
            if state == Writer.READ_BACK_DUE and self._may_be_first_read(now):
                sign = Sign.LATE_READ
        elif sign in (Sign.DENY, Sign.ALLOW):
            self._last_write, self._reads, self._has_allowed_since = now, 0, sign == Sign.ALLOW
            self._last_denial = now if sign == Sign.DENY else self._last_denial
        if following := WRITER_TRANSITIONS[state].get(sign):
            self.updates += following in _MID_UPDATE and state not in _MID_UPDATE
            if following in (Writer.LIST_READ, Writer.FROZEN):
                self._began_with_read = following == Writer.LIST_READ
            self.state, self._since = following, now

    def _may_be_first_read(self, now: float) -> bool:
        """A monitor's read and systemd's writes look like the start of an update, but runc is quicker."""
        is_late = now - self._last_write > self.BETWEEN_READS
        return is_late and self._began_with_read and bool(self.is_old_runc)

    def read(self, now: float) -> None:
        self.see(Sign.READ, now)

    def wrote(self, now: float, *, denial: bool) -> None:
        self.see(Sign.DENY if denial else Sign.ALLOW, now)

    def froze(self, now: float) -> None:
        self.see(Sign.FREEZE, now)

    def repaired(self, began: float = inf) -> None:
        if self._since > began:
            return  # the next writer came while a thread was repairing
        self._misses += self.state in _MID_UPDATE
        self._last_denial = -inf
        self.state = WRITER_TRANSITIONS[self.state].get(Sign.REPAIR, self.state)

    def _awaits_reader_until(self) -> float:
        if self.state in _MID_UPDATE:
            return self._since + self._patience
        if self.state == Writer.READ_IN_DOUBT:
            return self._since + self.AFTER_LATE_READ
        is_opening = self.state == Writer.LIST_READ and self._reads < self.POLLING
        # On a busy node, runc can lose the CPU for tens of milliseconds after its first read.
        pause = self.AFTER_LATE_READ if self.is_old_runc else self.BETWEEN_READS
        return self._since + pause if is_opening else -inf

    def may_have_begun(self, now: float) -> bool:
        """Whether the list has just been read, as it is when an update begins."""
        return (
            self.state == Writer.LIST_READ
            and self._misses < self.MISSES
            and now < self._awaits_reader_until()
        )

    @property
    def saw_rewrite(self) -> bool:
        """Whether the last denial was followed by rules, as from systemd, or by runc's read-back."""
        return self._has_allowed_since or self.state == Writer.READ_BACK

    @property
    def saw_only_denials(self) -> bool:
        """Whether nothing came before or after the last denials, so that they are not runc's or systemd's."""
        return self.state in (Writer.WIPED, Writer.REWRITING) and not self._has_allowed_since

    def is_idle(self, now: float) -> bool:
        return now - self._last_write > self.PATIENCE and now >= self._awaits_reader_until()

    def opens_at(self, now: float) -> float:
        """Returns when the repair may run. The caller must ask again at that time.

        The limit on the total wait counts from the first call that returned a later time.
        """
        state = self._state_at(now)
        is_over = state == Writer.READ_BACK or (state == Writer.WIPED and not self.needs_silence)
        moment = self._last_write + (0 if is_over else self.QUIET)
        if self._misses < self.MISSES:
            moment = max(moment, self._awaits_reader_until())
        self._held_since = min(self._held_since, now)
        moment = min(moment, self._held_since + self.LONGEST * self._patience)
        if moment <= now:
            self._held_since = inf
        return moment


class Phase(Enum):
    NORMAL = auto()  # a loss is repaired at once
    FAILING = auto()  # the last repair failed, so the next waits unless the filter changes
    FIGHTING = auto()  # another program seems to undo each repair, so every repair waits


class RepairEvent(Enum):
    REPAIRED = auto()
    FAILED = auto()
    OFTEN_UNDONE = auto()
    SELDOM_UNDONE = auto()
    HELD = auto()  # the container has kept its devices for a second


# An event that is not listed does not change the phase.
BACKOFF_TRANSITIONS: dict[Phase, dict[RepairEvent, Phase]] = {
    Phase.NORMAL: {RepairEvent.FAILED: Phase.FAILING, RepairEvent.OFTEN_UNDONE: Phase.FIGHTING},
    Phase.FAILING: {
        RepairEvent.REPAIRED: Phase.NORMAL,
        RepairEvent.HELD: Phase.NORMAL,
        RepairEvent.OFTEN_UNDONE: Phase.FIGHTING,
    },
    Phase.FIGHTING: {RepairEvent.SELDOM_UNDONE: Phase.NORMAL, RepairEvent.HELD: Phase.NORMAL},
}


class Backoff:
    """Slows down for a container whose repairs are undone at once (a fight), or keep failing."""

    SHORT_LIFE = 0.010  # if a repair is undone this soon, we assume that another program is undoing it
    FIGHT = 8  # the score of quickly undone repairs at which a fight begins
    PEACE = 1.0
    FIRST, LONGEST = 0.05, 5.0

    def __init__(self) -> None:
        self.phase = Phase.NORMAL
        self.not_before = -inf
        self._repaired_at = -inf
        self._score = 0
        self._delay = 0.0

    @property
    def fighting(self) -> bool:
        return self.phase == Phase.FIGHTING

    def _after(self, event: RepairEvent) -> None:
        self.phase = BACKOFF_TRANSITIONS[self.phase].get(event, self.phase)
        if self.phase == Phase.NORMAL:
            self._delay, self.not_before = 0.0, -inf

    def _wait(self, since: float) -> None:
        self._delay = min(max(2 * self._delay, self.FIRST), self.LONGEST)
        self.not_before = since + self._delay

    def may_write(self, now: float, *, is_loss_known: bool) -> bool:
        """During a fight, a loss is recorded first and is repaired only after the back-off delay."""
        return not self.fighting or (is_loss_known and now >= self.not_before)

    def lost(self, when: float) -> None:
        life, self._repaired_at = when - self._repaired_at, -inf
        if life < self.SHORT_LIFE:
            self._score = min(self._score + 1, 2 * self.FIGHT)
        else:
            self._score = max(self._score - 2, 0) if life < self.PEACE else 0
        self._after(RepairEvent.OFTEN_UNDONE if self._score >= self.FIGHT else RepairEvent.SELDOM_UNDONE)
        if self.fighting:
            self._wait(when)

    def repaired(self, now: float) -> None:
        self._repaired_at = now
        self._after(RepairEvent.REPAIRED)

    def failed(self, now: float) -> None:
        self._after(RepairEvent.FAILED)
        self._wait(now)

    def holds(self, now: float) -> None:
        """Records that a check found all devices allowed."""
        if now - self._repaired_at >= self.PEACE:
            self._score = 0
            self._after(RepairEvent.HELD)


class NoiseBudget:
    """A token bucket that pauses reading when many events change nothing, so that they arrive in batches."""

    BURST = 64.0
    PER_SECOND = 10.0
    PAUSE = 0.005

    def __init__(self) -> None:
        self._left = self.BURST
        self._at = -inf

    def spend(self, now: float) -> bool:
        """Counts a wake-up that found nothing to do. Returns whether the budget is used up."""
        self._left = max(min(self._left + (now - self._at) * self.PER_SECOND, self.BURST) - 1, 0)
        self._at = now
        return self._left == 0

    def refill(self) -> None:
        self._left = self.BURST
