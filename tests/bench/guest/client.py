"""Requests to the daemon, on the rig's own loopback."""

import contextlib
import os
import socket
import time

ADDRESS = ("127.0.0.1", 19195)


def get(route):
    with socket.create_connection(ADDRESS, timeout=30) as connection:
        connection.sendall(f"GET {route} HTTP/1.0\r\n\r\n".encode())
        with connection.makefile("rb") as stream:
            head, _, body = stream.read().partition(b"\r\n\r\n")
    return head.split()[1:2] == [b"200"], body.decode()


def metric(name):
    """Its lines in a whole scrape."""
    lines = get("/metrics")[1].splitlines(keepends=True)
    return "".join(line for line in lines if line.startswith((name + " ", name + "{")))


def wait_until_ready(pid):
    deadline = time.monotonic() + 120
    while os.path.exists(f"/proc/{pid}") and time.monotonic() < deadline:
        with contextlib.suppress(ConnectionError):
            if get("/readyz")[0]:
                return
        time.sleep(0.05)
    raise RuntimeError("the daemon did not become ready")
