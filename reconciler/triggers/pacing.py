"""State machines that decide when a repair may run. They do no I/O, and the time is passed in."""

from enum import Enum, auto
from math import inf

from reconciler.base.waiting import Backoff


class Sign(Enum):
    """What was done to a cgroup, according to an event."""

    ATTACH = auto()  # a BPF program may have been attached
    DENY = auto()
    ALLOW = auto()
    READ = auto()
    FREEZER = auto()  # freezer.state was opened
    CHILD = auto()  # a v1 child cgroup was made, or its list was written


class Update(Enum):
    """What the events say about an update by runc rc91 to rc95, which no repair may interrupt.

    That runc opens freezer.state, reads the list, denies what the spec lacks, and reads the list back (Set
    in libcontainer/cgroups/fs/devices.go). Only this exact sequence shows that it has finished. After any
    other, someone must look for its process.
    """

    NONE = auto()
    ANNOUNCED = auto()  # every other runc command opens freezer.state too
    READ_ONCE = auto()
    READ_BACK_DUE = auto()
    POSSIBLE = auto()


_ANNOUNCEMENT = {Sign.FREEZER: Update.ANNOUNCED}
# A sign that is not listed changes neither the state nor its age.
UPDATE_TRANSITIONS: dict[Update, dict[Sign, Update]] = {
    Update.NONE: {Sign.READ: Update.POSSIBLE, **_ANNOUNCEMENT},
    Update.ANNOUNCED: {Sign.READ: Update.READ_ONCE, **_ANNOUNCEMENT},
    Update.READ_ONCE: {Sign.READ: Update.POSSIBLE, Sign.DENY: Update.READ_BACK_DUE, **_ANNOUNCEMENT},
    Update.READ_BACK_DUE: {Sign.READ: Update.NONE, Sign.DENY: Update.READ_BACK_DUE, **_ANNOUNCEMENT},
    Update.POSSIBLE: {Sign.READ: Update.POSSIBLE, **_ANNOUNCEMENT},
}
_BETWEEN_READS = (Update.READ_ONCE, Update.READ_BACK_DUE)


class WriterGate:
    """Holds a v1 repair back until the cgroup's writer has finished.

    systemd, and runc up to rc10, write `a` to devices.deny and then each rule (cgroup_apply_devices in
    systemd's src/core/cgroup.c). A repair after the `a` stays, so a single denial needs no wait.
    """

    QUIET = 0.0005
    BETWEEN_READS = 0.005  # waiting this long for a read-back is cheaper than looking for runc's process
    BETWEEN_DENIALS = 0.010
    IDLE = 0.25
    LONGEST = 1.0  # the total wait
    MONITORED = 60.0  # for this long after a read that was not runc's, no read counts as a read-back

    def __init__(self) -> None:
        self.needs_silence = True  # wait for the writer's last rule, which may change the repair
        self.may_read_back = True  # its runtime may be one of those runcs
        self.update = Update.POSSIBLE  # it may have begun before we watched
        self.saw_rewrite = False  # the last denial was runc's, or was followed by rules as systemd's is
        self.refilled_at = -inf  # the time of the last denial that rules followed at once
        self._since = self._last_write = self._last_denial = self._last_stray_read = -inf
        self._is_over = self._is_single_denial = False
        self._may_overlap = False  # a runc began while an earlier one may not have finished
        self._held_since = inf

    @property
    def is_in_doubt(self) -> bool:
        """Whether an update may be under way."""
        return self.may_read_back and self.update is not Update.NONE

    @property
    def awaits_read_back(self) -> bool:
        return self.may_read_back and self.update is Update.READ_BACK_DUE

    def see(self, sign: Sign, now: float) -> None:
        following = UPDATE_TRANSITIONS[self.update].get(sign)
        if sign is Sign.DENY:
            self._is_single_denial = now - self._last_denial >= self.BETWEEN_DENIALS
            self._last_write = self._last_denial = now
            self.saw_rewrite = self._is_over = False
        elif sign is Sign.ALLOW:
            self.saw_rewrite, self._last_write, self._is_over = True, now, False
            if now - self._last_denial < self.LONGEST:
                self.refilled_at = self._last_denial
        elif following is Update.NONE:
            self.saw_rewrite = self._is_over = True
            if self._may_overlap or now - self._last_stray_read < self.MONITORED:
                following = Update.POSSIBLE
        elif sign is Sign.READ and self.update in (Update.NONE, Update.POSSIBLE):
            self._last_stray_read = now
        elif sign is Sign.FREEZER and self.update not in (Update.NONE, Update.ANNOUNCED):
            self._may_overlap = True
        if following:
            self.update, self._since = following, now

    def missed_events(self, now: float) -> None:
        self.update, self._since = Update.POSSIBLE, now

    def searched(self, began: float, *, found_update: bool) -> None:
        """Takes in the result of a search for runc's process."""
        if found_update:
            self.saw_rewrite = True
        elif self._since < began:
            self.update, self._may_overlap = Update.NONE, False

    def is_idle(self, now: float) -> bool:
        return now - self._last_write > self.IDLE

    def opens_at(self, now: float, silence: float) -> float:
        """Returns when the repair may run. The caller must ask again at that time.

        `silence` is the least wait after a write. The limit on the total wait counts from the first call
        that returned a later time.
        """
        is_over = self._is_over or (self._is_single_denial and not self.needs_silence)
        moment = self._last_write + max(silence, 0 if is_over else self.QUIET)
        if self.may_read_back and self.update in _BETWEEN_READS:
            moment = max(moment, self._since + self.BETWEEN_READS)
        self._held_since = min(self._held_since, now)
        moment = min(moment, self._held_since + self.LONGEST)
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
PHASE_TRANSITIONS: dict[Phase, dict[RepairEvent, Phase]] = {
    Phase.NORMAL: {RepairEvent.FAILED: Phase.FAILING, RepairEvent.OFTEN_UNDONE: Phase.FIGHTING},
    Phase.FAILING: {
        RepairEvent.REPAIRED: Phase.NORMAL,
        RepairEvent.HELD: Phase.NORMAL,
        RepairEvent.OFTEN_UNDONE: Phase.FIGHTING,
    },
    Phase.FIGHTING: {RepairEvent.SELDOM_UNDONE: Phase.NORMAL, RepairEvent.HELD: Phase.NORMAL},
}


class RepairPacer:
    """Slows down for a container whose repairs are undone at once (a fight), or keep failing."""

    SHORT_LIFE = 0.010  # if a repair is undone this soon, we assume that another program is undoing it
    FIGHT = 8  # the score of quickly undone repairs at which a fight begins
    PEACE = 1.0
    DELAY = 0.05, 5.0  # the first and the longest

    def __init__(self) -> None:
        self.phase = Phase.NORMAL
        self.not_before = -inf
        self._repaired_at = -inf
        self._score = 0
        self._backoff = Backoff(*self.DELAY)

    @property
    def fighting(self) -> bool:
        return self.phase == Phase.FIGHTING

    def _after(self, event: RepairEvent) -> None:
        self.phase = PHASE_TRANSITIONS[self.phase].get(event, self.phase)
        if self.phase == Phase.NORMAL:
            self._backoff.reset()
            self.not_before = -inf

    def _wait(self, since: float) -> None:
        self.not_before = since + self._backoff.next()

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
