"""The health of one data source, which the source updates each time it is used."""

import logging
from collections.abc import Callable
from enum import Enum, auto

from reconciler.base.errors import UnreadableError

log = logging.getLogger(__name__)


class Condition(Enum):
    UNUSED = auto()  # the node lacks it, or it has not been needed
    UP = auto()
    DOWN = auto()


class Health:
    def __init__(
        self, source: str, on_change: Callable[[], None] = lambda: None, *, is_logged: bool = True
    ) -> None:
        self.source = source
        self.condition = Condition.UNUSED
        self.reason = ""  # why it is down
        self._on_change = on_change
        self._is_logged = is_logged

    @property
    def is_used(self) -> bool:
        return self.condition != Condition.UNUSED

    @property
    def is_up(self) -> bool:
        return self.condition == Condition.UP

    @property
    def is_down(self) -> bool:
        return self.condition == Condition.DOWN

    def up(self) -> None:
        if self.is_down and self._is_logged:
            log.info("source %s is up again", self.source, extra={"source": self.source})
        self._become(Condition.UP, "")

    def down(self, reason: str) -> None:
        if not self.is_down and self._is_logged:
            log.warning("source %s is down: %s", self.source, reason, extra={"source": self.source})
        self._become(Condition.DOWN, reason)

    def unused(self) -> None:
        self._become(Condition.UNUSED, "")

    def report(self, problem: str) -> None:
        """Marks the source down if there is a problem, and up otherwise."""
        if problem:
            self.down(problem)
        else:
            self.up()

    def failed(self, reason: str) -> UnreadableError:
        """Marks the source down, and returns the error to raise."""
        self.down(reason)
        return UnreadableError(reason)

    def _become(self, condition: Condition, reason: str) -> None:
        if (condition, reason) != (self.condition, self.reason):
            self.condition, self.reason = condition, reason
            self._on_change()
