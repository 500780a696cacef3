"""A daemon with a stderr of the test's choosing. Its port is fixed, since its log may never say it."""

import contextlib
import socket


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def launched(bench, *, stderr=None, patch=(), **settings):
    """It does not wait for the daemon to be ready."""
    port = free_port()
    bench.configure(listen=f"127.0.0.1:{port}", **settings)
    daemon = bench.spawn(patch=patch, port=port, stderr=stderr)
    try:
        yield daemon
    finally:
        daemon.kill()
