"""What must stay flat. Readings are taken at rest, with only the long-lived containers on the node."""

import os
import statistics
import time
from pathlib import Path

from reconciler.cgroup.recordstore import RECORD_ATTRIBUTE
from tests.bench.guest import processes
from tests.rig import wait_until

from . import actions
from .service import HISTORY_MEGABYTES

HISTORY = "/var/lib/gpu-cgroup-reconciler"
MEMORY = "anonymous memory, KiB"
HISTORY_SIZE = "history, KiB"
# A restart of the daemon resets these, so only the readings of the last daemon are compared.
OF_THE_PROCESS = (MEMORY, "descriptors", "inotify watches", "threads", "processes")
# In KiB. Python's lists of free tuples and the daemon's caches are bounded, but take many minutes to fill.
# The memory benchmark has many more events, so it finds smaller leaks.
MEMORY_GROWTH = 2048
# The file passes its limit by one batch of incidents before the oldest are removed.
HISTORY_LIMIT = 1.25 * 1024 * HISTORY_MEGABYTES


def take(node):
    """Every container has just been through a reload, so that each reading finds the same state."""
    for workload in list(node.short_lived):
        node.remove(workload)
    node.settle()
    actions.rewrite_all(node)
    node.settle()
    _check_the_daemons_view(node)
    # A scrape's socket or a write to the history may still be open. A leak is in every sample.
    samples = []
    for _ in range(3):
        time.sleep(0.3)
        wait_until(lambda: not processes.is_working(node.service.host_pid), "the daemon to rest")
        samples.append(_of_the_process(node) | _of_the_cgroups(node) | _of_the_history(node))
    return {name: min(sample[name] for sample in samples) for name in samples[0]}


def _check_the_daemons_view(node):
    def is_up_to_date():
        report = node.service.report()
        listed = {entry["id"] for entry in report.containers}
        return all(report["sources"].values()) and listed <= {each.container.id for each in node.workloads}

    wait_until(is_up_to_date, lambda: f"every source up, and no container that left: {node.service.report()}")
    for name in ("check_failures_total", 'repairs_total{result="failed"}', "incidents_dropped_total"):
        value = node.rig.reconciler.metric(name)
        assert value == 0, f"{name} is {value}"


def _of_the_process(node):
    pid = node.service.host_pid
    held = processes.holdings(pid)
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    # Resident memory also counts pages of files. The kernel drops those and reads them again as it likes.
    memory = sum(int(status[key].split()[0]) for key in ("RssAnon", "VmSwap"))
    threads = int(status["Threads"])
    values = memory, held["descriptors"], held["watches"], threads, held["processes"]
    return dict(zip(OF_THE_PROCESS, values, strict=True))


def _of_the_cgroups(node):
    """Each is a sum over the long-lived containers."""
    rig, containers = node.rig, [each.container for each in node.long_lived]
    records = [
        os.getxattr(rig.path(container.directory), RECORD_ATTRIBUTE)
        for container in containers
        if RECORD_ATTRIBUTE in container.attributes()
    ]
    reading = {"records, bytes": sum(map(len, records))}
    filters = sum(len(container.filter()) for container in containers)
    if rig.version == 1:
        return reading | {"rules in devices.list": filters}
    for workload in node.long_lived:
        wrong = sorted(workload.container.unit_devices() & workload.forbidden)
        assert not wrong, f"the unit of {workload.container.name} lists {wrong}"
    entries = sum(len(container.unit_property("DeviceAllow")) for container in containers)
    return reading | {"attached BPF programs": filters, "DeviceAllow entries": entries}


def _of_the_history(node):
    folder = node.rig.path(HISTORY)
    damaged = sorted(path.name for path in folder.glob("*damaged*"))
    assert not damaged, f"the history was damaged: {damaged}"
    return {HISTORY_SIZE: sum(path.stat().st_size for path in folder.glob("history.db")) // 1024}


def first_and_last(whole_run, last_daemon):
    """Maps each name to its first and last figure. Each is the median of up to three readings."""
    pairs = {}
    for name in whole_run[0]:
        series = [reading[name] for reading in (last_daemon if name in OF_THE_PROCESS else whole_run)]
        count = min(3, len(series) // 2)
        pairs[name] = statistics.median_high(series[:count]), statistics.median_low(series[-count:])
    return pairs


def check_flat(pairs):
    grown = []
    for name, (first, last) in pairs.items():
        limit = {MEMORY: first + MEMORY_GROWTH, HISTORY_SIZE: HISTORY_LIMIT}.get(name, first)
        if last > limit:
            grown.append(f"{name} went from {first} to {last}, and the limit is {limit:.0f}")
    assert not grown, "; ".join(grown)
