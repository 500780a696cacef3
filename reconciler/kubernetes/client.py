"""The requests to the API server, made with lightkube. Only child.py imports this."""

import signal
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any, NoReturn

import httpx2
import msgspec
from lightkube import ApiError, Client, KubeConfig
from lightkube.config.client_adapter import verify_cluster
from lightkube.models.authorization_v1 import ResourceAttributes, SelfSubjectAccessReviewSpec
from lightkube.resources.authorization_v1 import SelfSubjectAccessReview
from lightkube.resources.core_v1 import Event
from lightkube.types import PatchType

from reconciler import __version__
from reconciler.base.errors import UnreadableError, reason
from reconciler.kubernetes.kubeconfig import Context

# These statuses may concern only one Event, for example if its namespace is gone or over its quota.
_REJECTIONS = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.FORBIDDEN,
    HTTPStatus.NOT_FOUND,
    HTTPStatus.UNPROCESSABLE_ENTITY,
)


class RefusedError(UnreadableError):
    def __init__(self, error: ApiError) -> None:
        self.status = error.response.status_code
        # Only a Status is quoted, because a proxy's error page might repeat our token.
        message = error.status.message if error.status.status == "Failure" else ""
        super().__init__(f"the API server answers {self.status}: {(message or 'no reason is given')[:300]}")
        retry_after = error.response.headers.get("Retry-After", "")
        self.retry_after = float(retry_after) if retry_after.isdecimal() else 0.0


class _Transport(httpx2.HTTPTransport):
    """Adds `tls-server-name`, and a limit on the whole request. httpx2's own limit is on each read."""

    def __init__(self, tls: ssl.SSLContext, server_name: str | None, seconds: float) -> None:
        super().__init__(verify=tls)
        self._server_name, self._seconds = server_name, seconds

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        server = request.url.netloc.decode()

        def give_up(*_: object) -> NoReturn:
            raise UnreadableError(f"cannot reach the API server at {server}: no answer in time")

        request.extensions["sni_hostname"] = self._server_name
        request.headers["User-Agent"] = f"gpu-cgroup-reconciler/{__version__}"
        signal.signal(signal.SIGALRM, give_up)
        signal.setitimer(signal.ITIMER_REAL, self._seconds)
        try:
            response = super().handle_request(request)
            response.read()
        except httpx2.ProtocolError:
            raise UnreadableError(f"the answer from {server} is cut short, or is not HTTP") from None
        except httpx2.RequestError as error:
            raise UnreadableError(f"cannot reach the API server at {server}: {reason(error)}") from error
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        return response


def connect(context: Context, seconds: float) -> Client:
    """The client follows no redirect and uses no proxy, so the token goes only to the named server."""
    # lightkube hands keys to OpenSSL in temporary files. This place is on no disk, and a pod can write there.
    tempfile.tempdir = "/dev/shm"
    config = KubeConfig.from_one(cluster=context.cluster, user=context.user)
    try:
        tls = verify_cluster(context.cluster, context.user, str)
    except ssl.SSLError:
        raise UnreadableError(
            "the CA is not in PEM, or the client certificate and key are not a pair in PEM"
        ) from None
    # From Python 3.13 the default is stricter than Go, and rejects the CA of older clusters.
    tls.verify_flags = tls.verify_flags & ~ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    transport = _Transport(tls, context.server_name, seconds)
    return Client(config, timeout=httpx2.Timeout(None), trust_env=False, transport=transport)


@contextmanager
def _request() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise RefusedError(error) from error
    except (msgspec.DecodeError, RecursionError):
        raise UnreadableError("the answer is not from a Kubernetes API server") from None


def check_permissions(api: Client) -> None:
    """Uses SelfSubjectAccessReview, which needs no permission and stores nothing."""
    for verb in ("create", "patch"):
        spec = SelfSubjectAccessReviewSpec(
            resourceAttributes=ResourceAttributes(resource="events", verb=verb)
        )
        with _request():
            status = api.create(SelfSubjectAccessReview(spec=spec)).status
        if not (status and status.allowed):
            raise UnreadableError(f"the credentials may not {verb} events in every namespace")


def write(api: Client, body: dict[str, Any], *, is_created: bool) -> str:
    """Returns why this Event was rejected, or "". Raises UnreadableError if every Event would fail."""
    try:
        _create_or_update(api, body, is_created=is_created)
    except RefusedError as refusal:
        if refusal.status in _REJECTIONS:
            with suppress(UnreadableError):
                check_permissions(api)
                return str(refusal)
        raise
    return ""


def _create_or_update(api: Client, body: dict[str, Any], *, is_created: bool) -> None:
    def create() -> None:
        api.create(msgspec.convert(body, Event))

    def update() -> None:
        name, namespace = body["metadata"]["name"], body["metadata"]["namespace"]
        changes = {key: body[key] for key in ("count", "lastTimestamp", "message")}
        api.patch(Event, name, changes, namespace=namespace, patch_type=PatchType.MERGE)

    first, second = (update, create) if is_created else (create, update)
    with _request():
        try:
            first()
        except ApiError as error:
            # An Event may have expired, or have been created by a request whose answer was lost.
            if error.response.status_code != (HTTPStatus.NOT_FOUND if is_created else HTTPStatus.CONFLICT):
                raise
            second()
