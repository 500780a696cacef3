"""Requests to the daemon, from inside its own network namespace."""

import socket

PORT = 19195


def get(route, port=PORT, method="GET"):
    """The status and the body. The status is 0 if nothing answers."""
    try:
        with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
            connection.sendall(f"{method} {route} HTTP/1.0\r\n\r\n".encode())
            with connection.makefile("rb") as stream:
                head, _, body = stream.read().partition(b"\r\n\r\n")
    except OSError:
        return 0, ""
    return int(head.split()[1]) if head else 0, body.decode()
