"""Writes a batch of Events to the API server. It blocks, so it belongs in a thread."""

import os
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from http import HTTPStatus

from reconciler.base.errors import UnreadableError
from reconciler.config import Config
from reconciler.kubernetes import credentials
from reconciler.kubernetes.connection import Answer, Connection
from reconciler.kubernetes.notices import LOST, PodReference
from reconciler.kubernetes.outbox import Delivery, Event

COMPONENT = "gpu-cgroup-reconciler"

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
# These statuses may concern only one Event, for example if its namespace is gone or over its quota.
_REJECTIONS = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.FORBIDDEN,
    HTTPStatus.NOT_FOUND,
    HTTPStatus.UNPROCESSABLE_ENTITY,
)


class _RefusedError(UnreadableError):
    def __init__(self, answer: Answer) -> None:
        message = str(answer.body.get("message", ""))[:300] or "no reason is given"
        super().__init__(f"the API server answers {answer.status}: {message}")
        self.retry_after = answer.retry_after


def deliver(config: Config, events: Sequence[Event]) -> Delivery:
    """Writes the Events. If there are none, it only checks the connection and the permissions."""
    delivery, listed = Delivery(left=list(events)), _listed_pods(config.paths.pod_logs)
    try:
        access = credentials.load(config.kubernetes.kubeconfig)
        with closing(Connection(access, config.source_timeout)) as connection:
            if not events:
                _check_permissions(connection)
            for event in events:
                if listed and event.notice.pod not in listed:
                    why = f"{config.paths.pod_logs} has no pod with that name and UID"
                else:
                    why = _write(connection, event)
                delivery.left.remove(event)
                if why:
                    delivery.rejected.append((event, why))
                else:
                    delivery.written.append(event)
    except UnreadableError as error:
        delivery.problem = str(error)
        delivery.retry_after = error.retry_after if isinstance(error, _RefusedError) else 0.0
    return delivery


def _listed_pods(pod_logs: str) -> set[PodReference]:
    """The pods that have a NAMESPACE_NAME_UID log directory, which confirms the names from the runtime."""
    with suppress(OSError):
        parts = (entry.split("_") for entry in os.listdir(pod_logs))
        return {PodReference(*each) for each in parts if len(each) == len(PodReference._fields)}
    return set()


def _check_permissions(connection: Connection) -> None:
    """Uses SelfSubjectAccessReview, which needs no permission and stores nothing."""
    for verb in ("create", "patch"):
        review = {
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SelfSubjectAccessReview",
            "spec": {"resourceAttributes": {"resource": "events", "verb": verb}},
        }
        answer = connection.ask("POST", _REVIEWS, review)
        if not _is_success(answer):
            raise _RefusedError(answer)
        if not isinstance(status := answer.body.get("status"), dict) or not status.get("allowed"):
            raise UnreadableError(f"the credentials may not {verb} events in every namespace")


def _write(connection: Connection, event: Event) -> str:
    """Returns why this Event was rejected, or "". Raises UnreadableError if every Event would fail."""
    path, answer = f"/api/v1/namespaces/{event.notice.pod.namespace}/events", None
    if event.is_created:
        answer = connection.ask("PATCH", f"{path}/{event.name}", _patch_body(event))
    if not answer or answer.status == HTTPStatus.NOT_FOUND:  # Events expire
        answer = connection.ask("POST", path, _create_body(event))
    if answer.status == HTTPStatus.CONFLICT:  # an earlier POST succeeded, but its response was lost
        answer = connection.ask("PATCH", f"{path}/{event.name}", _patch_body(event))
    if _is_success(answer):
        return ""
    if answer.status not in _REJECTIONS:
        raise _RefusedError(answer)
    try:
        _check_permissions(connection)
    except UnreadableError:
        raise _RefusedError(answer) from None
    return str(_RefusedError(answer))


def _is_success(answer: Answer) -> bool:
    return answer.status in (HTTPStatus.OK, HTTPStatus.CREATED, HTTPStatus.ACCEPTED)


def _patch_body(event: Event) -> dict[str, object]:
    prefix = "(combined from similar events): " if event.is_combined else ""
    return {
        "count": event.times,
        "lastTimestamp": _timestamp(event.notice.at),
        "message": prefix + event.notice.message,
    }


def _create_body(event: Event) -> dict[str, object]:
    pod, node = event.notice.pod, os.environ.get("NODE_NAME") or os.uname().nodename.lower()
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"namespace": pod.namespace, "name": event.name},
        "involvedObject": {"apiVersion": "v1", "kind": "Pod", **pod._asdict()},
        "type": "Warning" if event.notice.reason == LOST else "Normal",
        "reason": event.notice.reason,
        "source": {"component": COMPONENT, "host": node},
        "reportingComponent": COMPONENT,
        "reportingInstance": node,
        "firstTimestamp": _timestamp(event.first_at),
        **_patch_body(event),
    }


def _timestamp(unix_time: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(unix_time))
