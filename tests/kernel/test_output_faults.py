"""HTTP clients, systemd's notification socket and the record misbehave, while a container is wiped."""

import contextlib
import os
import socket
import struct
import subprocess
from pathlib import Path

import pytest

from tests.patches import faults
from tests.support.crashes import uncrashed
from tests.support.waiting import PATIENCE, wait_until
from tests.trouble.checks import see_clean_exit, see_it_work, see_repair
from tests.trouble.switch import NOISE

pytestmark = pytest.mark.kernel

REQUEST = b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n"
BAD_REQUESTS = [
    NOISE,
    b"\r\n\r\n",
    b"GET /metrics HTTP/9.9\r\n\r\n",
    b"GET /\xff\x00 HTTP/1.1\r\nHost: localhost\r\n\r\n",
    b"GET http://[ HTTP/1.1\r\nHost: localhost\r\n\r\n",
    b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nContent-Length: -1\r\n\r\n",
    b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
    b"POST /metrics HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999999999\r\n\r\n",
    b"HEAD /missing HTTP/1.1\r\nHost: localhost\r\n\r\n",
    b"CONNECT localhost:1 HTTP/1.1\r\nHost: localhost\r\n\r\n",
]
RECORD = "trusted.gpu-cgroup-reconciler.record"


def never_read(client, _):
    client.sendall(REQUEST * 50)


def drip(client, step):
    client.sendall(REQUEST[step % len(REQUEST) :][:1])


def send_garbage(client, step):
    client.sendall(BAD_REQUESTS[step % len(BAD_REQUESTS)])


def reset(client, step):
    client.sendall(REQUEST[: len(REQUEST) - step % 3])
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    client.close()


def connect(stack, port):
    client = stack.enter_context(socket.socket())
    # A small window keeps most of an unread answer on the daemon's side.
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
    client.settimeout(PATIENCE)
    client.connect(("127.0.0.1", port))
    return client


def sockets(daemon):
    """Other descriptors may grow by one for each ancestor cgroup, when something first lists that."""
    return sum(path.is_socket() for path in Path(f"/proc/{daemon.process.pid}/fd").iterdir())


def test_bad_http_clients_stop_nothing_and_leave_nothing_behind(v2):
    container = v2.gpu_container(0)
    daemon = v2.daemon()
    see_it_work(daemon, container)
    before = sockets(daemon)
    manners = never_read, drip, send_garbage, reset
    for misbehave in manners:
        print(misbehave.__name__)
        with contextlib.ExitStack() as stack:
            clients = [connect(stack, daemon.port) for _ in range(20)]
            for step in range(3):
                for number, client in enumerate(clients):
                    with contextlib.suppress(OSError):  # either side may have hung up by now
                        misbehave(client, step + number)
                see_it_work(daemon, container)
        wait_until(lambda: sockets(daemon) <= before, "the clients' sockets to be closed")

    with contextlib.ExitStack() as stack:
        for misbehave in manners:
            misbehave(connect(stack, daemon.port), 0)
        see_it_work(daemon, container)
        see_clean_exit(daemon)


def test_empty_lines_before_a_request_are_skipped(v2):
    with socket.create_connection(("127.0.0.1", v2.daemon().port), PATIENCE) as client:
        client.sendall(b"\r\n\r\n" + REQUEST)
        assert client.recv(15) == b"HTTP/1.1 200 OK"


class NotifySocket:
    def __init__(self, path):
        self.path = path
        self.open()

    def open(self):
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.bind(str(self.path))

    def close(self):
        self._socket.close()
        self.path.unlink(missing_ok=True)

    def fill(self):
        """A sender can run out of room before the receiver does, so it takes fresh ones until none fits."""
        sent = True
        while sent:
            sent = False
            with (
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sender,
                contextlib.suppress(BlockingIOError),
            ):
                while True:
                    sent = sender.sendto(b"filler", str(self.path))

    def take(self):
        messages = []
        with contextlib.suppress(BlockingIOError):
            while True:
                messages += self._socket.recv(4096).decode().split()
        return messages


@pytest.mark.parametrize(
    ("begin", "end"),
    [(NotifySocket.fill, NotifySocket.take), (NotifySocket.close, NotifySocket.open)],
    ids=["full", "gone"],
)
def test_a_notification_socket_in_trouble_stops_nothing(v2, monkeypatch, begin, end):
    container = v2.gpu_container(0)
    with contextlib.closing(NotifySocket(v2.root / "notify")) as systemd:
        monkeypatch.setenv("NOTIFY_SOCKET", str(systemd.path))
        # The daemon then has something to send during each of the checks below.
        monkeypatch.setenv("WATCHDOG_USEC", "20000")
        daemon = v2.daemon()
        wait_until(lambda: "READY=1" in systemd.take(), "READY=1")

        begin(systemd)
        for _ in range(3):
            see_it_work(daemon, container)
        end(systemd)
        wait_until(lambda: "WATCHDOG=1" in systemd.take(), "WATCHDOG=1")

        begin(systemd)
        see_clean_exit(daemon)


def test_a_record_that_cannot_be_saved_is_reported_and_saved_later(bench):
    flag, not_kept = bench.root / "refused", 'findings{code="record-not-kept"}'
    neighbour = bench.gpu_container(0)
    bench.configure(sweep_interval=0.2)
    daemon = bench.daemon(patch=faults.attributes_full(flag))
    flag.touch()
    newcomer = bench.healthy(1)
    daemon.wait_for(not_kept, 1)
    see_repair(newcomer, 1)
    see_it_work(daemon, neighbour)
    assert RECORD not in os.listxattr(newcomer.path)

    flag.unlink()
    daemon.wait_for(not_kept, 0)
    assert RECORD in os.listxattr(newcomer.path)

    # The newcomer's loss is recorded a moment after its repair, so it too may have the finding again.
    flag.touch()
    latest = bench.healthy(2)
    wait_until(lambda: f"id={latest.id[:12]} code=record-not-kept" in daemon.log, "the finding to return")
    see_clean_exit(daemon)


@pytest.mark.parametrize("output", ["table", "json"])
def test_a_report_that_cannot_be_written_is_an_error_with_its_cause(v2, output):
    v2.gpu_container(0)
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            v2.command("once", "-o", output), stdout=full, stderr=subprocess.PIPE, text=True
        )
    uncrashed(done)
    assert (done.returncode, "cannot write the output: No space left" in done.stderr) == (2, True)
