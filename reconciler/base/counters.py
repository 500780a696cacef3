"""The daemon's counters and histograms. docs/monitoring.md is the reference."""

from prometheus_client import CollectorRegistry, Counter, Histogram

PREFIX = "gpu_cgroup_"
REGISTRY = CollectorRegistry()


def _counter(name: str, text: str, *labels: str) -> Counter:
    return Counter(PREFIX + name, text, labels, registry=REGISTRY)


def _by_result(name: str, text: str, good: str, bad: str) -> tuple[Counter, Counter]:
    counter = _counter(name, text, "result")
    return counter.labels(good), counter.labels(bad)


DRIFTS = _counter("drift", "Times that a container was found to have lost devices.")
REPAIRS, FAILED_REPAIRS = _by_result("repairs", "Repairs attempted.", "repaired", "failed")
PREVENTIONS, FAILED_PREVENTIONS = _by_result(
    "preventions", "Calls to systemd to change a unit's DeviceAllow= list.", "applied", "failed"
)
PREVENTED_LOSSES = _counter(
    "losses_prevented", "Rewrites that would have taken a container's GPUs without our DeviceAllow= entries."
)
PREVENTION_RESETS = _counter(
    "prevention_resets", "Times that a container's devices were removed from its unit's DeviceAllow= list."
)
FIGHTS = _counter("fights", "Times that another program began to undo every repair of a container.")
OVERFLOWS = _counter(
    "inotify_overflows", "Times that the inotify queue overflowed, so that all containers were checked again."
)
FAILURES = _counter("check_failures", "Unexpected errors. Each failed check is retried.")
DROPPED_LINES = _counter(
    "log_lines_dropped", "Log lines that were dropped because they could not be written to stderr."
)
INCIDENTS = _counter("incidents", "Incidents, by trigger.", "trigger")
DROPPED_INCIDENTS = _counter(
    "incidents_dropped", "Incidents that were dropped while the history could not be written."
)
REFUSALS = _counter("refusals", "Opens of a GPU device that the observer saw refused. Repeats are left out.")
DROPPED_REFUSALS = _counter("refusals_dropped", "Refusals that the observer had no room to note.")
SIGNALS = _counter("signals", "Signals sent to processes that were refused a GPU.", "signal")
WRITTEN_EVENTS, DROPPED_EVENTS = _by_result(
    "events", "Kubernetes Events, by whether they were written or dropped.", "written", "dropped"
)
RELOADS, REFUSED_RELOADS = _by_result("config_reloads", "Reloads of the config.", "applied", "refused")

REPAIR_SECONDS = Histogram(
    PREFIX + "repair_duration_seconds",
    "Time from reading a container's device rules to verifying the repair.",
    buckets=(0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5),
    registry=REGISTRY,
)
OUTAGE_SECONDS = Histogram(
    PREFIX + "outage_duration_seconds",
    "Time from a container's loss of its devices to the end of the outage.",
    buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 1, 5, 15, 60, 300, 1800, 7200, 86400),
    registry=REGISTRY,
)
