"""Hands a batch of Events to child.py, so that the daemon holds no credentials and can end a delivery."""

import json
import time
from collections.abc import Sequence

from reconciler.base import children
from reconciler.base.errors import UnreadableError
from reconciler.base.files import Document, parse_json
from reconciler.base.node import node_name
from reconciler.base.text import printable
from reconciler.config import Config
from reconciler.kubernetes.notices import RESTORED
from reconciler.kubernetes.outbox import Delivery, Event

COMPONENT = "gpu-cgroup-reconciler"
STALL = 120.0  # Requests have their own timeout. This one is for a hung disk or resolver.


class _Answer(Document):
    """It is JSON and never a pickle, because the child has fewer privileges than we do."""

    rejections: list[str]  # There is one for each Event that was dealt with, and "" means written.
    problem: str
    retry_after: float


async def deliver(config: Config, events: Sequence[Event]) -> Delivery:
    """Writes the Events. If there are none, it only checks the connection and the permissions."""
    batch = {
        "kubeconfig": config.kubernetes.kubeconfig,
        "pod_logs": config.paths.pod_logs,
        "seconds": config.source_timeout,
        "events": [(_body(event), event.is_created) for event in events],
    }
    arguments = ["-m", "reconciler.kubernetes.child"]
    try:
        output = await children.python_output(arguments, STALL, json.dumps(batch).encode())
        answer = parse_json(_Answer, output.decode(errors="replace"))
    except UnreadableError as error:
        return Delivery(left=list(events), problem=f"the process that writes Events failed: {error}")
    done = list(zip(events, answer.rejections, strict=False))
    return Delivery(
        written=[event for event, why in done if not why],
        rejected=[(event, printable(why)) for event, why in done if why],
        left=list(events[len(done) :]),
        problem=printable(answer.problem),
        retry_after=answer.retry_after,
    )


def _body(event: Event) -> dict[str, object]:
    pod, node = event.notice.pod, node_name()
    prefix = "(combined from similar events): " if event.is_combined else ""
    return {
        "metadata": {"namespace": pod.namespace, "name": event.name},
        "involvedObject": {"apiVersion": "v1", "kind": "Pod", **pod._asdict()},
        "type": "Normal" if event.notice.reason == RESTORED else "Warning",
        "reason": event.notice.reason,
        "message": prefix + event.notice.message,
        "source": {"component": COMPONENT, "host": node},
        "reportingComponent": COMPONENT,
        "reportingInstance": node,
        "count": event.times,
        "firstTimestamp": _timestamp(event.first_at),
        "lastTimestamp": _timestamp(event.notice.at),
    }


def _timestamp(unix_time: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(unix_time))
