"""The first release's `Tracked`, `Registry`, and the functions that changed a container in place."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from reconciler.base.errors import GoneError, UnreadableError
from reconciler.core.actual import Actual
from reconciler.core.findings import Finding
from reconciler.reconcile import evidence, registry, repair
from reconciler.reconcile import tracked as current
from reconciler.reconcile.inputs import inputs_of
from reconciler.reconcile.repair import Outcome
from reconciler.reconcile.state import Result
from reconciler.sources.host import Host
from reconciler.sources.tree import Site


class Step(NamedTuple):
    summary: str
    run: Callable[[], None]


def _replaced(value: Any, path: list[str], new: object) -> Any:
    return value._replace(**{path[0]: _replaced(getattr(value, path[0]), path[1:], new)}) if path else new


def _field(path: str) -> Any:
    """A released attribute, as a property that reads and writes its new place in the container's state."""

    def read(tracked: current.Tracked) -> object:
        value: object = tracked.state
        for name in path.split("."):
            value = getattr(value, name)
        return value

    def write(tracked: current.Tracked, value: object) -> None:
        tracked.state = _replaced(tracked.state, path.split("."), value)

    return property(read, write)


_FIELDS = (
    *("description", "docker", "allocations", "nvml", "held", "asked", "tenants"),
    *("container", "entitlement", "awaits", "ignored", "goal"),
    *("filter", "status", "fingerprint", "met", "losses", "is_old_runc", "fighting"),
    *("risk", "risk_is_stale", "protected"),
)


class Tracked(current.Tracked):
    description = _field("description")
    docker = _field("answers.docker")
    allocations = _field("result.seen.allocations")
    nvml = _field("answers.nvml")
    held = _field("result.seen.held")
    tenants = _field("tenants")
    container = _field("result.expectation.container")
    entitlement = _field("result.expectation.entitlement")
    awaits = _field("result.expectation.awaits")
    ignored = _field("result.expectation.ignored")
    goal = _field("result.expectation.goal")
    status = _field("result.status")
    fingerprint = _field("result.fingerprint")
    losses = _field("result.losses")
    is_old_runc = _field("unit.is_old_runc")
    fighting = _field("fighting")
    risk = _field("unit.risk")
    protected = _field("unit.protected")
    is_described = _field("is_described")
    is_guarded = _field("is_guarded")
    is_reported = _field("is_reported")

    def __init__(self, site: Site, found_at: float, *values: object, **named: object) -> None:
        super().__init__(site, found_at)
        if len(values) > len(_FIELDS) or named.keys() - set(_FIELDS[len(values) :]):
            raise TypeError(f"Tracked takes site, found_at, {', '.join(_FIELDS)}")
        self._asked: set[str] = set()
        self.tenants = set()
        for name, value in (dict(zip(_FIELDS, values, strict=False)) | named).items():
            setattr(self, name, value)

    @property
    def asked(self) -> set[str]:
        """The slow sources that have been queried. `update` also respects names that a caller adds."""
        answers = self.state.answers
        if answers.has_asked_docker:
            self._asked.add("docker")
        if answers.nvml_load:
            self._asked.add("nvml")
        return self._asked

    @asked.setter
    def asked(self, sources: set[str]) -> None:
        self._asked = sources

    @property
    def met(self) -> object:
        return self.state.goal if self.state.result.is_met else None

    @met.setter
    def met(self, goal: object) -> None:
        self.state = _replaced(self.state, ["result", "is_met"], goal is self.state.goal)

    @property
    def risk_is_stale(self) -> bool:
        return self.state.unit.revision != self.state.result.revision

    @risk_is_stale.setter
    def risk_is_stale(self, is_stale: bool) -> None:
        self.state = _replaced(
            self.state, ["unit", "revision"], -1 if is_stale else self.state.result.revision
        )

    def own_findings(self) -> list[Finding]:
        return self.state.own_findings()

    def findings(self) -> Iterator[Finding]:
        return self.state.findings()


class Registry(registry.Registry):
    def __init__(self, host: Host) -> None:
        super().__init__(host, Tracked)

    def scan(self) -> Iterator[current.Tracked]:
        yield from filter(None, self.walk())
        bundles, reads = self._unmatched.pending_reads(self._found_ids())
        for directory, read in reads.items():
            with suppress(OSError, UnreadableError):
                bundles[directory] = read()
        yield from self._store_unmatched(bundles)

    def try_read_description(self, tracked: current.Tracked) -> registry.DescribeResult | Exception:
        try:
            return self.read_description(tracked)
        except Exception as error:
            return error

    def describe(self, tracked: current.Tracked) -> None:
        described = self.try_read_description(tracked)
        if isinstance(described, registry.DescribeResult) and described.is_gone:
            raise GoneError
        self.store_description(tracked, described)


def keep(tracked: current.Tracked, result: Result) -> None:
    tracked.state = _replaced(tracked.state, ["result"], result)


def update(tracked: current.Tracked, host: Host) -> None:
    answers, asked = tracked.state.answers, getattr(tracked, "asked", ())
    if "docker" in asked and not answers.has_asked_docker:
        answers = answers._replace(has_asked_docker=True)
    if not answers.nvml_load and (answers.nvml or "nvml" in asked):
        answers = answers._replace(nvml_load=host.facts.driver_load)
    tracked.state = _replaced(tracked.state, ["answers"], answers)
    # The caller decides when the checkpoint is read, and may have changed any of the evidence.
    inputs, result = inputs_of(tracked, host)._replace(is_checkpoint_current=True), tracked.state.result
    keep(tracked, evidence.decided(result, inputs, result.seen._replace()))


def files_matter(tracked: current.Tracked, host: Host) -> bool:
    return bool(tracked.state.description) and inputs_of(tracked, host) != tracked.state.result.inputs


def record(
    tracked: current.Tracked, before: Actual, after: Actual, failure: Finding | None, *, write: bool
) -> Outcome:
    earlier = tracked.state.result
    result, outcome = repair.judged(earlier, before, after, failure, write=write, sweep=earlier.sweep)
    keep(tracked, result)
    return outcome
