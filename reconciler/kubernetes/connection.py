"""A verified connection to the API server. It blocks, so it belongs in a thread."""

import json
import socket
import ssl
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from typing import Any, NamedTuple

from reconciler import __version__
from reconciler.base.errors import UnreadableError, reason
from reconciler.base.files import MIB
from reconciler.kubernetes.credentials import Credentials

_CONTENT_TYPES = {"POST": "application/json", "PATCH": "application/merge-patch+json"}


class Answer(NamedTuple):
    status: int
    body: Mapping[str, Any]  # empty unless it is a JSON object
    retry_after: float


class Connection(HTTPConnection):
    """It follows no redirect and uses no proxy, so the token goes only to the server that was named."""

    def __init__(self, credentials: Credentials, seconds: float) -> None:
        server = credentials.server
        super().__init__(server.hostname or "", server.port or (443 if credentials.tls else 80), seconds)
        self._credentials = credentials
        self._seconds = seconds

    def connect(self) -> None:
        super().connect()
        if tls := self._credentials.tls:
            # If the handshake fails, a later request must not find the unencrypted socket in `self.sock`.
            plain, self.sock = self.sock, None
            with plain:
                self.sock = tls.wrap_socket(plain, server_hostname=self._credentials.server_name or self.host)

    def ask(self, method: str, path: str, document: Mapping[str, object]) -> Answer:
        """Raises UnreadableError if no whole answer comes in time."""
        server = self._credentials.server.netloc
        try:
            return self._exchange(method, self._credentials.server.path.rstrip("/") + path, document)
        except ssl.SSLCertVerificationError as error:
            raise UnreadableError(
                f"the certificate of {server} is not trusted: {error.verify_message}"
            ) from error
        except (OSError, ValueError) as error:
            raise UnreadableError(f"cannot reach the API server at {server}: {reason(error)}") from error
        except HTTPException as error:
            raise UnreadableError(f"the answer from {server} is cut short, or is not HTTP") from error

    def _exchange(self, method: str, path: str, document: Mapping[str, object]) -> Answer:
        headers = {
            "Accept": "application/json",
            "Content-Type": _CONTENT_TYPES[method],
            "User-Agent": f"gpu-cgroup-reconciler/{__version__}",
        }
        if token := self._credentials.token:
            headers["Authorization"] = f"Bearer {token}"
        self.request(method, path, json.dumps(document).encode(), headers)
        with _deadline(self.sock, self._seconds), self.getresponse() as response:
            text = response.read(MIB)
        retry_after = response.getheader("Retry-After", "")
        return Answer(
            response.status, _as_object(text), float(retry_after) if retry_after.isdecimal() else 0.0
        )


@contextmanager
def _deadline(connected: socket.socket, seconds: float) -> Iterator[None]:
    """Limits the whole response.

    The socket's timeout applies to each read, so a slow server could evade it.
    """
    is_late = threading.Event()

    def cut() -> None:
        is_late.set()
        with suppress(OSError):
            socket.socket.shutdown(connected, socket.SHUT_RDWR)  # bypasses the TLS layer, which is in use

    timer = threading.Timer(seconds, cut)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if is_late.is_set():
            raise TimeoutError


def _as_object(text: bytes) -> Mapping[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), dict):
            return found
    return {}
