"""Asks the kubelet's container runtime what it is, over gRPC. Our pod cannot run the node's programs."""

import json
import os
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from reconciler.base import children
from reconciler.base.errors import UnreadableError, reason
from reconciler.config import Paths
from reconciler.sources.checkpoint import protobuf_fields, protobuf_strings

# A distribution's own containerd comes before the one that Docker may have brought.
SOCKETS = (
    "/run/crio/crio.sock",
    "/run/k3s/containerd/containerd.sock",  # RKE2 too
    "/run/k0s/containerd.sock",
    "/var/snap/microk8s/common/run/containerd.sock",
    "/run/containerd/containerd.sock",
)
_VERBOSE = b"\x08\x01"  # a StatusRequest


class CriRuntime(NamedTuple):
    name: str
    version: str
    has_cdi_on: bool | None = True  # None if it does not say


async def ask(paths: Paths, seconds: float) -> CriRuntime:
    """A child asks, because the HTTP/2 client is large. Raises UnreadableError."""
    answer: CriRuntime | Exception = UnreadableError("none of the known sockets exists")
    if sockets := [*filter(os.path.exists, map(paths.on_host, SOCKETS))]:
        (answer,) = (
            await children.run_calls({0: partial(_first_answer, sockets, seconds)}, 2 * seconds)
        ).values()
    if isinstance(answer, Exception):
        raise UnreadableError(f"cannot ask the kubelet's container runtime: {reason(answer)}")
    return answer


def _first_answer(sockets: list[str], seconds: float) -> CriRuntime:
    problem = ""
    for socket in sockets:
        try:
            return (
                _ask_crio(socket, seconds)
                if socket.endswith("crio.sock")
                else _ask_containerd(socket, seconds)
            )
        except UnreadableError as error:
            problem = str(error)
    raise UnreadableError(problem)


def _ask_crio(socket: str, seconds: float) -> CriRuntime:
    answer = _call(socket, "runtime.v1.RuntimeService/Version", seconds)
    return CriRuntime("CRI-O", protobuf_strings(answer).get(3, ""))


def _ask_containerd(socket: str, seconds: float) -> CriRuntime:
    version = protobuf_strings(_call(socket, "containerd.services.version.v1.Version/Version", seconds))
    has_cdi_on = None
    with suppress(UnreadableError):  # its CRI plugin may be off, or too old
        status = protobuf_fields(_call(socket, "runtime.v1.RuntimeService/Status", seconds, _VERBOSE))
        info = (protobuf_strings(entry) for number, entry in status if number == 2)
        for config in (json.loads(entry[2]) for entry in info if entry.get(1) == "config"):
            has_cdi_on = config.get("enableCDI") is not False
    return CriRuntime("containerd", version.get(1, ""), has_cdi_on)


def _call(socket: str, method: str, seconds: float, message: bytes = b"") -> bytes:
    """gRPC puts five bytes before a message: whether it is compressed, and its length."""
    import httpx2

    transport = httpx2.HTTPTransport(uds=socket, http1=False, http2=True)
    try:
        with httpx2.Client(transport=transport, timeout=seconds) as client:
            answer = client.post(
                f"http://localhost/{method}",
                content=len(message).to_bytes(5) + message,
                headers={"content-type": "application/grpc", "te": "trailers"},
            )
    except httpx2.HTTPError as error:
        raise UnreadableError(f"{socket}: {reason(error)}") from error
    if not answer.content:
        raise UnreadableError(f"{socket}: {answer.headers.get('grpc-message', 'the answer is empty')}")
    return answer.content[5:]
