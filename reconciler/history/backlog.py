"""The incidents that wait in memory until the history can be written."""

from collections import Counter

from reconciler.core.incident import Incident, merged

PER_CONTAINER = 200
MAX_INCIDENTS = 2000

_Key = tuple[object, float]


def key_of(incident: Incident) -> _Key:
    """A key that is the same for all of this process's updates about one loss."""
    return incident.subject.key, incident.found_at


class Backlog:
    def __init__(self) -> None:
        self._waiting: dict[_Key, Incident] = {}
        self._last: dict[object, _Key] = {}
        self._counts = Counter[object]()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, incident: Incident) -> bool:
        """Returns whether there was room."""
        key, container = key_of(incident), incident.subject.key
        if earlier := self._waiting.get(key):
            self._waiting[key] = merged(earlier, incident)
            return True
        if len(self._waiting) >= MAX_INCIDENTS:
            return False
        self._waiting[key] = incident
        self._counts[container] += 1
        last, self._last[container] = self._last.get(container), key
        if last and self._counts[container] > PER_CONTAINER:
            # Over the limit, the new incident replaces the previous one and counts it as a repeat.
            self._waiting[key] = incident._replace(repeats=self._waiting.pop(last).repeats + 1)
        return True

    def waiting(self) -> list[Incident]:
        return list(self._waiting.values())

    def clear(self) -> None:
        self._waiting.clear()
        self._last.clear()
        self._counts.clear()
