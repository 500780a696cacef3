"""The wording of the Events about an incident."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from reconciler.base import clock
from reconciler.base.text import first_of, printable
from reconciler.core.processes import AffectedProcess
from reconciler.incidents.incident import Incident, TriggerKind, affected_processes
from reconciler.sources import pods

LOST, RESTORED = "GPUAccessLost", "GPUAccessRestored"
_BY_SIGNAL = {"SIGTERM": "GPUProcessTerminated", "SIGKILL": "GPUProcessKilled"}
# By whether the kernel saw the refusal, and whether the process is known to need a restart.
_ADVICE = {
    (True, True): "Restart these processes, which were refused a GPU",
    (False, True): "Restart these processes, which started without a GPU",
    (True, False): "These processes were refused a GPU and have opened it since, so they may need no restart",
    (False, False): "These processes may have started without a GPU, and need a restart if they did",
}

_MAX_NAMED = 5
_LONGEST_CAUSE = 300
# Kubernetes allows nothing else in a name, and these become part of a URL.
_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?")


class PodReference(NamedTuple):
    namespace: str
    name: str
    uid: str


class Notice(NamedTuple):
    pod: PodReference
    container: str
    reason: str
    trigger: TriggerKind
    asks_for_restart: bool
    message: str
    at: float  # Unix time


def lost(incident: Incident, *, is_dry_run: bool) -> Notice | None:
    """The notice of a loss. None unless the container is in a pod."""
    sentences = [f"Container {incident.subject.container} lost access to its GPUs{_cause(incident)}."]
    if incident.is_open:
        sentences.append("Processes that start now cannot use the GPUs.")
        if is_dry_run:
            sentences.append(
                "The reconciler on this node is in dry-run mode, so access will not be restored."
            )
    return _notice(incident, LOST, sentences, incident.lost_at)


def restored(incident: Incident) -> Notice | None:
    """The notice of a recovery. None unless the container is in a pod and has its devices again."""
    if not incident.is_restored:
        return None
    length = clock.duration_between(incident.shortest, incident.longest)
    sentences = [
        f"Container {incident.subject.container} has its GPUs again after {length}.",
        *([f"Access was lost{_cause(incident)}."] if incident.trigger.detail else []),
    ]
    affected = affected_processes(incident)
    running = [each for each in affected if each.is_running]
    for (was_seen, is_certain), start in _ADVICE.items():
        if found := [p for p in running if (bool(p.refused_at), p.is_certain) == (was_seen, is_certain)]:
            sentences.append(f"{start}: {_named(found)}.")
    if ended := [each for each in affected if each.refused_at and not each.is_running]:
        sentences.append(f"These processes were refused a GPU, and have ended: {_named(ended)}.")
    if not running:
        sentences.append("No process was found that needs a restart.")
    return _notice(incident, RESTORED, sentences, incident.ended_at, asks_for_restart=bool(running))


def signalled(incident: Incident) -> Iterator[Notice | None]:
    """The notices of the last signal that each of its processes got."""
    for sent in sorted({each.signals[-1] for each in incident.processes}):
        named = _named([each for each in incident.processes if each.signals[-1] == sent])
        sentence = (
            f"Container {incident.subject.container} asks for its processes to be restarted if they are "
            f"refused a GPU, so {sent.name} was sent to {named}."
        )
        yield _notice(incident, _BY_SIGNAL[sent.name], [sentence], sent.at)


def _cause(incident: Incident) -> str:
    kind, detail = incident.trigger.kind, incident.trigger.detail[:_LONGEST_CAUSE]
    if kind == TriggerKind.UNKNOWN:
        return f" for an unknown reason ({detail})" if detail else " for an unknown reason"
    return f" because {detail} ({kind})"


def _named(processes: list[AffectedProcess]) -> str:
    return first_of([each.label_in_container for each in processes], _MAX_NAMED)


def _notice(
    incident: Incident, reason: str, sentences: list[str], at: float, *, asks_for_restart: bool = False
) -> Notice | None:
    subject = incident.subject
    # The UID is what binds an Event to a pod. It comes from the cgroup's path, which no tenant chooses.
    uid = pods.api_uid_in(subject.cgroup)
    if not (uid and subject.namespace and subject.pod and subject.container):
        return None
    if not (_NAME.fullmatch(subject.namespace) and _NAME.fullmatch(subject.pod)):
        return None
    return Notice(
        pod=PodReference(subject.namespace, subject.pod, uid),
        container=subject.container,
        reason=reason,
        trigger=incident.trigger.kind,
        asks_for_restart=asks_for_restart,
        message=printable(" ".join(sentences)),
        at=incident.booted_at + at,
    )
