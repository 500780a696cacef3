"""Merges repeated notices into one Event, and rate-limits each pod's Events. It does no I/O.

The limits are client-go's. client-go discards an Event that is over the limit. We delay it instead, so that
the final count and message still arrive. Times called `now` are monotonic.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from reconciler.kubernetes.notices import Notice

FOLD_TIME = 600.0  # a notice after a longer silence begins a new Event
BURST, REFILL_TIME = 25, 300.0  # writes for one pod and reason
LONGEST_WAIT = 3600.0  # the API server would have deleted the Event by then
MAX_EVENTS = 1024  # Events and limits that are remembered

_LONGEST_PREFIX = 230  # the pod's name is cut to this, because an Event's name is also limited to 253


class Event(NamedTuple):
    name: str
    notice: Notice  # the latest
    first_at: float  # Unix time
    times: int
    is_combined: bool  # its notices had different messages
    noticed_at: float  # monotonic
    is_created: bool = False


@dataclass(slots=True)
class Delivery:
    """The result of sending a batch of Events."""

    written: list[Event] = field(default_factory=list)
    rejected: list[tuple[Event, str]] = field(default_factory=list)  # never retried; each has its reason
    left: list[Event] = field(default_factory=list)  # not written; the first is the one that failed
    problem: str = ""  # with the server or the credentials
    retry_after: float = 0.0


def _merge_key(notice: Notice) -> object:
    """Notices with the same key share an Event.

    The key includes `asks_for_restart`, so that a later "no restart needed" cannot overwrite a request to
    restart.
    """
    return notice.pod, notice.container, notice.reason, notice.trigger, notice.asks_for_restart


def _limit_key(notice: Notice) -> object:
    return notice.pod, notice.reason


class Outbox:
    def __init__(self, on_drop: Callable[[], None]) -> None:
        """`on_drop` is called for each Event that is discarded before its latest update was written."""
        self._on_drop = on_drop
        self._events: dict[str, Event] = {}  # by name, the least recently noticed first
        self._current: dict[object, str] = {}  # for each kind, the Event that takes the next notice
        self._waiting: dict[str, None] = {}  # names, in the order of writing
        self._refilled_at: dict[object, float] = {}  # when each limit allows a whole burst again
        self._last_number = 0

    def add(self, notice: Notice, now: float) -> None:
        last = self._events.get(self._current.get(_merge_key(notice), ""))
        if last and now - last.noticed_at <= FOLD_TIME:
            is_combined = last.is_combined or last.notice.message != notice.message
            event = last._replace(
                notice=notice, times=last.times + 1, is_combined=is_combined, noticed_at=now
            )
            del self._events[event.name]
        else:
            event = Event(self._new_name(notice), notice, notice.at, 1, False, now)
        self._events[event.name], self._current[_merge_key(notice)] = event, event.name
        self._waiting[event.name] = None
        if len(self._events) > MAX_EVENTS:
            self._forget(next(iter(self._events)))

    def _new_name(self, notice: Notice) -> str:
        self._last_number = max(time.time_ns(), self._last_number + 1)
        return f"{notice.pod.name[:_LONGEST_PREFIX].rstrip('.-')}.{self._last_number:x}"

    def due(self, now: float, most: int) -> list[Event]:
        """The next Events to write. They stay queued until `settle` is called."""
        self._expire(now)
        found: list[Event] = []
        refilled_at = dict(self._refilled_at)
        for name in self._waiting:
            event = self._events[name]
            key = _limit_key(event.notice)
            if len(found) < most and _allowed_at(refilled_at.get(key, -inf)) <= now:
                refilled_at[key] = max(refilled_at.get(key, now), now) + REFILL_TIME
                found.append(event)
        return found

    def next_due_at(self) -> float | None:
        keys = {_limit_key(self._events[name].notice) for name in self._waiting}
        return min((_allowed_at(self._refilled_at.get(key, -inf)) for key in keys), default=None)

    def settle(self, delivery: Delivery, now: float) -> None:
        for event in delivery.written:
            self._note_written(event, now)
        for event, _ in delivery.rejected:
            self._forget(event.name)
        # Move the failed Event to the back, so that it cannot block the others.
        if delivery.left and (failed := delivery.left[0].name) in self._waiting:
            self._waiting[failed] = self._waiting.pop(failed)

    def _note_written(self, written: Event, now: float) -> None:
        key = _limit_key(written.notice)
        self._refilled_at[key] = max(self._refilled_at.pop(key, now), now) + REFILL_TIME
        if len(self._refilled_at) > MAX_EVENTS:
            del self._refilled_at[next(iter(self._refilled_at))]
        if event := self._events.get(written.name):
            self._events[event.name] = event._replace(is_created=True)
            del self._waiting[event.name]
            if event.times > written.times:
                self._waiting[event.name] = None

    def _forget(self, name: str) -> None:
        if event := self._events.pop(name, None):
            if self._current.get(_merge_key(event.notice)) == name:
                del self._current[_merge_key(event.notice)]
            if name in self._waiting:
                del self._waiting[name]
                self._on_drop()

    def _expire(self, now: float) -> None:
        for event in list(self._events.values()):
            if now - event.noticed_at > (LONGEST_WAIT if event.name in self._waiting else FOLD_TIME):
                self._forget(event.name)


def _allowed_at(refilled_at: float) -> float:
    """When a token bucket that is full at the given time has its first token."""
    return refilled_at - (BURST - 1) * REFILL_TIME
