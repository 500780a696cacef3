"""Wipes containers and times what their probers see. Results are in milliseconds."""

import contextlib
import random
import subprocess
import time

from . import GAP, wipes
from .prober import Prober

CROWD_PAUSE = 0.001


def one_by_one(target, kind, count, period=0.0):
    """The time without devices after each wipe, and the number of wipes whose writer failed.

    Against a repairer with a `period`, the wipes are spread evenly over it.
    """
    wipe, outages, failures = getattr(wipes, kind), [], 0
    with Prober(target) as prober:
        prober.wait_for_peace(GAP)
        time.sleep(GAP)
        prober.take()
        for number in range(count):
            time.sleep(period * number / count + random.uniform(0, GAP / 10))
            failures += not wipe(target)
            time.sleep(GAP)
            wipes.settle(wipe)
            prober.wait_for_peace(GAP)
            if seen := prober.take():
                outages.append(sum(end - start for start, end in seen) / 1e6)
    return outages, failures


def with_restart(target, kind, count, period):
    """From the loss until `docker restart`, run when Docker calls the container unhealthy, has returned."""
    filters = [f"--filter=container={target['id']}", "--filter=event=health_status"]
    command = ["docker", "events", "--since=0", "--format={{.Status}}", *filters]
    outages = []
    with subprocess.Popen(
        ["timeout", str(30 * count), *command], stdout=subprocess.PIPE, text=True
    ) as events:

        def wait_for(health):
            if not any(line.split()[-1] == health for line in events.stdout):
                raise TimeoutError(f"the container never became {health}")

        try:
            for number in range(count):
                wait_for("healthy")
                with Prober(target) as prober:
                    prober.wait_for_peace(0)
                    time.sleep(period * (number + 0.5) / count)
                    getattr(wipes, kind)(target)
                    lost_at = prober.wait_for_loss()
                wait_for("unhealthy")
                subprocess.run(
                    ["docker", "restart", "--time=0", target["id"]], check=True, capture_output=True
                )
                outages.append((time.monotonic_ns() - lost_at) / 1e6)
            wait_for("healthy")
        finally:
            events.terminate()
    return outages


def all_at_once(targets, count):
    """For each daemon-reload, the (start, end) of every outage seen."""
    reloads = []
    with contextlib.ExitStack() as stack:
        probers = [stack.enter_context(Prober(target, CROWD_PAUSE)) for target in targets]

        def collect():
            time.sleep(5 * GAP)
            for prober in probers:
                prober.wait_for_peace(GAP)
            return [(start / 1e6, end / 1e6) for prober in probers for start, end in prober.take()]

        collect()
        for _ in range(count):
            wipes.daemon_reload(None)
            wipes.settle(wipes.daemon_reload)
            reloads.append(collect())
    return reloads
