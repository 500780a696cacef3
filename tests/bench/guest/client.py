"""Requests to the daemon, on the rig's own loopback."""

import os
import sys
import time

sys.path.insert(0, "/opt/rig")

import loopback

ADDRESS = ("127.0.0.1", loopback.PORT)


def get(route):
    status, body = loopback.get(route)
    if not status:
        raise ConnectionError(f"no answer to {route}")
    return status == 200, body


def metric(name):
    """Its lines in a whole scrape."""
    lines = get("/metrics")[1].splitlines(keepends=True)
    return "".join(line for line in lines if line.startswith((name + " ", name + "{")))


def wait_until_ready(pid):
    deadline = time.monotonic() + 120
    while os.path.exists(f"/proc/{pid}") and time.monotonic() < deadline:
        if loopback.get("/readyz")[0] == 200:
            return
        time.sleep(0.05)
    raise RuntimeError("the daemon did not become ready")
