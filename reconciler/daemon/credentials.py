"""The port's token and certificates. Their files are read in a thread, and again whenever they change.

A file that cannot be used admits nobody. Only the server's own certificate outlasts a bad file, so that the
probes survive a rotation that is half done.
"""

import asyncio
import hmac
import logging
import re
import ssl
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

from reconciler.base.errors import UnreadableError, reason
from reconciler.base.files import MIB, read_edited
from reconciler.base.threads import BlockingCalls
from reconciler.config import Http

T = TypeVar("T")

POLL = 5.0  # seconds

_HINT = "Mend the file, or [http] in the config. It needs no restart, and repairs continue in the meantime."

log = logging.getLogger(__name__)


class Credentials:
    def __init__(self, files: Http, seconds: float) -> None:
        self.tls: ssl.SSLContext | None = None
        self._files, self._seconds = files, seconds
        self._token = b""
        self._trusts_certificates = False
        self._reading = BlockingCalls[str, Any]()
        self._problems: dict[str, str] = {}
        self._loaded: tuple[list[str], ssl.SSLContext] | None = None

    def admit(self, authorization: str, *, has_certificate: bool) -> bool:
        """`has_certificate` says that the handshake has verified one."""
        if not (self._files.token_file or self._files.client_ca_file):
            return True
        scheme, _, offered = authorization.encode(errors="surrogateescape").partition(b" ")
        token = self._token if scheme.lower() == b"bearer" else b""
        has_token = bool(token) and hmac.compare_digest(offered.strip(), token)
        return has_token or (has_certificate and self._trusts_certificates)

    async def follow(self) -> NoReturn:
        while True:
            await asyncio.sleep(POLL)
            await self.refresh()

    async def refresh(self) -> None:
        if self._files.token_file:
            token = await self._read("token", partial(read_token, self._files.token_file))
            self._token = token.encode() if token else b""
        if self._files.cert_file:
            tls = await self._read("TLS files", self._read_tls)
            self.tls, self._trusts_certificates = tls or self.tls, bool(tls)

    async def _read(self, what: str, call: Callable[[], T]) -> T | None:
        found: T | Exception = await self._reading.run_one(what, call, self._seconds)
        problem = reason(found) if isinstance(found, Exception) else ""
        if problem != self._problems.get(what, ""):
            if problem:
                log.error("cannot use the port's %s: %s", what, problem, extra={"hint": _HINT})
            else:
                log.info("the port's %s can be used again", what)
        self._problems[what] = problem
        return None if isinstance(found, Exception) else found

    def _read_tls(self) -> ssl.SSLContext:
        files = self._files
        texts = [read(path) for path in (files.cert_file, files.key_file, files.client_ca_file) if path]
        if not self._loaded or self._loaded[0] != texts:
            self._loaded = texts, _context(files)
        return self._loaded[1]


def read(path: str) -> str:
    """Raises UnreadableError."""
    try:
        return read_edited(path, MIB)
    except (OSError, UnreadableError) as error:
        raise UnreadableError(f"{path}: {reason(error)}") from error


def read_token(path: str) -> str:
    """Raises UnreadableError."""
    token = read(path).strip()
    if not re.fullmatch(r"[!-~]{1,4096}", token):
        raise UnreadableError(f"{path} must hold one token of 1 to 4096 ASCII characters, without spaces")
    return token


def _context(files: Http) -> ssl.SSLContext:
    assert files.cert_file
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # With these no session is kept or resumed, so each client's certificate is checked each time.
    context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_3, 0
    try:
        # Without a password, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(files.cert_file, files.key_file, password="")
    except ssl.SSLError as error:
        raise UnreadableError(
            f"{files.cert_file} and {files.key_file} must be a certificate and its unencrypted key, "
            f"in PEM ({error.reason or 'they cannot be decoded'})"
        ) from error
    if files.client_ca_file:
        try:
            context.load_verify_locations(files.client_ca_file)
        except ssl.SSLError as error:
            raise UnreadableError(f"{files.client_ca_file} must hold CA certificates, in PEM") from error
        context.verify_mode = ssl.CERT_OPTIONAL  # probes have no certificate
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # the CA need not be a root
    return context
