"""When a repair may run. Pure: the time is passed in."""

from enum import Enum, auto
from math import inf


class Sign(Enum):
    """What an event says that somebody did to a cgroup."""

    ATTACH = auto()  # perhaps
    DENY = auto()
    ALLOW = auto()
    READ = auto()
    FREEZE = auto()


class WriterGate:
    """Holds a v1 repair back until the cgroup's writer has finished.

    systemd, and runc up to rc10, write `a` and then each rule: a short silence is enough. runc from rc91
    reads the list, writes the difference, reads the list again, and fails unless it matches. So a denial
    that follows another process's read is held until the next read. With the systemd driver both of runc's
    reads come after systemd's writes, and only the freeze before them announces them. inotify may merge
    the two into one event, but runc then writes freezer.state once more, which ends the update.
    """

    QUIET = 0.0005
    BETWEEN_READS = 0.005
    PATIENCE = 0.25  # for the writer's next step
    PATIENCE_WITH_OLD_RUNC = 1.0
    LONGEST = 4  # times the patience, in all
    MISSES = 2  # waits in vain, after which this container's writer is taken not to read back
    POLLING = 4  # reads with no write between, after which the reader is taken for a monitor

    def __init__(self) -> None:
        self.is_old_runc: bool | None = None  # None while its version is unknown
        self._last_write = -inf
        self._last_denial = -inf
        self._opening_read = -inf
        self._last_step = -inf  # of a writer whose reads are due
        self._reads_due = 0
        self._awaited_read = -inf  # the latest, unless the writer has moved on
        self._reads = 0
        self._misses = 0
        self._held_since = inf

    @property
    def _patience(self) -> float:
        return self.PATIENCE_WITH_OLD_RUNC if self.is_old_runc else self.PATIENCE

    def _is_awaited(self, now: float) -> bool:
        return self._reads_due > 0 and now - self._last_step < self._patience

    def see(self, sign: Sign, now: float) -> None:
        if sign == Sign.READ:
            self.read(now)
        elif sign == Sign.FREEZE:
            self.froze(now)
        elif sign != Sign.ATTACH:
            self.wrote(now, denial=sign == Sign.DENY)

    def read(self, now: float) -> None:
        self._reads += 1
        is_awaited = self._is_awaited(now)
        if is_awaited or now - self._last_denial < self.BETWEEN_READS:
            self._misses = 0
        self._reads_due = self._reads_due - 1 if is_awaited else 0
        self._opening_read, self._awaited_read = (-inf, now) if is_awaited else (now, -inf)
        self._last_step = now

    def wrote(self, now: float, *, denial: bool) -> None:
        self._last_write, self._reads = now, 0
        if denial:
            self._last_denial, self._awaited_read = now, -inf
        if self._is_awaited(now):
            self._last_step = now
        elif denial and now - self._opening_read < self.PATIENCE:
            self._last_step, self._reads_due = now, 1

    def froze(self, now: float) -> None:
        if now - self._awaited_read < self.PATIENCE:
            self._awaited_read, self._reads_due = -inf, 0
        elif self.is_old_runc is not False:  # later ones freeze too, but never read
            self._opening_read, self._last_step, self._reads_due = -inf, now, 2

    def is_idle(self, now: float) -> bool:
        is_reading = self._reads < self.POLLING and now - self._opening_read < self.BETWEEN_READS
        return now - self._last_write > self.PATIENCE and not is_reading and not self._is_awaited(now)

    def opens_at(self, now: float) -> float:
        """Ask again at that moment: the waiting is counted from the first time that it says to wait."""
        moment = self._last_write + self.QUIET
        if self._misses < self.MISSES:
            if self._reads_due:
                moment = max(moment, self._last_step + self._patience)
            if self._reads < self.POLLING:
                moment = max(moment, self._opening_read + self.BETWEEN_READS)
        self._held_since = min(self._held_since, now)
        moment = min(moment, self._held_since + self.LONGEST * self._patience)
        if moment <= now:
            self._held_since = inf
        return moment

    def repaired(self) -> None:
        self._misses += self._reads_due > 0
        self._reads_due = 0
        self._opening_read = self._last_denial = -inf


class Backoff:
    """Slows down for a container whose repairs are undone at once (a fight), or keep failing."""

    SHORT_LIFE = 0.010  # a repair that lasts less was fought
    FIGHT = 8  # that many more short lives than long ones
    PEACE = 1.0
    FIRST, LONGEST = 0.05, 5.0

    def __init__(self) -> None:
        self.not_before = -inf
        self._repaired_at = -inf
        self._score = 0
        self._delay = 0.0

    @property
    def fighting(self) -> bool:
        return self._score >= self.FIGHT

    def lost(self, when: float) -> None:
        life, self._repaired_at = when - self._repaired_at, -inf
        if life < self.SHORT_LIFE:
            self._score = min(self._score + 1, 2 * self.FIGHT)
        else:
            self._score = max(self._score - 2, 0) if life < self.PEACE else 0
        if self.fighting:
            self._wait(when)

    def repaired(self, now: float) -> None:
        self._repaired_at = now
        if not self.fighting:
            self._delay = 0.0

    def failed(self, now: float) -> None:
        self._wait(now)

    def holds(self, now: float) -> None:
        """The devices are there."""
        if now - self._repaired_at >= self.PEACE:
            self._score, self._delay, self.not_before = 0, 0.0, -inf

    def _wait(self, since: float) -> None:
        self._delay = min(max(2 * self._delay, self.FIRST), self.LONGEST)
        self.not_before = since + self._delay


class NoiseBudget:
    """Says when to stop listening for a moment, so that events which change nothing come in batches."""

    BURST = 64.0
    PER_SECOND = 10.0
    PAUSE = 0.005

    def __init__(self) -> None:
        self._left = self.BURST
        self._at = -inf

    def spend(self, now: float) -> bool:
        """Counts a fruitless wake-up. Returns whether the budget is used up."""
        self._left = max(min(self._left + (now - self._at) * self.PER_SECOND, self.BURST) - 1, 0)
        self._at = now
        return self._left == 0

    def refill(self) -> None:
        self._left = self.BURST
