"""Ways to keep the daemon busy with something else.

Each is a context manager that starts one disturbance without waiting for it. It gives a function that
says whether the outcome is there to be seen.
"""

import contextlib
import itertools
import json
import os
import secrets
import signal
import socket
import subprocess
import time
from pathlib import Path

from . import systemd, wipes
from .client import ADDRESS

EXCLUDES = 4096
LATE_START = 0.3
FORMS = ("job-{}", "team-{}/trainer-0", "batch-{}-*", "*/eval-{}-?", "/lab-{}.slice/*-[0-9].scope", "{}")

# The hook grants in the order asked for, so a cache of earlier programs does not help with the next.
_gpu_orders = itertools.cycle(itertools.permutations("0123"))


@contextlib.contextmanager
def protect(_pid, options, image_and_command):
    """Starts a container on all four GPUs. It is over when the container's unit lists a GPU."""
    visible = f"--env=NVIDIA_VISIBLE_DEVICES={','.join(next(_gpu_orders))}"
    command = ["docker", "run", "--detach", "--network=host", visible, *options, *image_and_command]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as docker:
        ids = []

        def is_protected():
            if docker.poll() is None:
                return False
            assert docker.returncode == 0, "the large container did not start"
            ids.extend(docker.stdout.read().split())
            return any(
                "195:" in path or "nvidia" in path for path in systemd.listed(f"docker-{ids[0]}.scope")
            )

        yield is_protected
    subprocess.run(["docker", "rm", "--force", *ids], check=True, stdout=subprocess.DEVNULL)


@contextlib.contextmanager
def repair(_pid, directory):
    """Has systemd wipe another container, which leaves the hook's program attached for the daemon to read."""
    wipes.set_property({"directory": directory})
    yield _after_a_late_start()


@contextlib.contextmanager
def sighup(pid, config):
    """Reloads a config with new excludes, half of them globs, none of which matches a container."""
    kept = [line for line in Path(config).read_text().splitlines(True) if not line.startswith("exclude")]
    excludes = [FORMS[number % len(FORMS)].format(secrets.token_hex(6)) for number in range(EXCLUDES)]
    Path(config).write_text(f"exclude = {json.dumps(excludes)}\n{''.join(kept)}")
    os.kill(pid, signal.SIGHUP)
    yield _after_a_late_start()


@contextlib.contextmanager
def scrape(_pid):
    """Asks for /metrics. It is over when the whole answer has come."""
    answer = bytearray()
    with socket.create_connection(ADDRESS) as connection:
        connection.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        connection.setblocking(False)

        def is_answered():
            try:
                while chunk := connection.recv(1 << 20):
                    answer.extend(chunk)
            except BlockingIOError:
                return False
            assert answer.split(None, 2)[1:2] == [b"200"], f"/metrics answered {bytes(answer[:80])}"
            return True

        yield is_answered


def _after_a_late_start():
    """Asking the daemon would be a disturbance of its own, so its counters are checked only at the end."""
    earliest = time.monotonic() + LATE_START
    return lambda: time.monotonic() > earliest
