"""Finds the pod that a container belongs to.

Labels and annotations name the pod, but can be forged. The pod's UID in the cgroup path confirms it,
because the kubelet chooses that path.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from reconciler.core.container import Pod

# The pod's cgroup is the container's parent, or the first part of a `SLICE:cri-containerd:ID` leaf.
_POD_CGROUP = re.compile(r"[/-]pod([0-9a-f][0-9a-f_-]{30,34}[0-9a-f])(?:\.slice)?(?:/[^/]+|:[^/]+)$")

_CRIO_LABELS = "io.kubernetes.cri-o.Labels"


class _Keys(NamedTuple):
    uid: str
    namespace: str
    name: str
    container: str


_CONTAINERD = _Keys(
    *(
        f"io.kubernetes.cri.{key}"
        for key in ("sandbox-uid", "sandbox-namespace", "sandbox-name", "container-name")
    )
)
_KUBELET = _Keys(
    *(f"io.kubernetes.{key}" for key in ("pod.uid", "pod.namespace", "pod.name", "container.name"))
)

_SANDBOX_MARKS = {
    "containerd": ("io.kubernetes.cri.container-type", "sandbox"),
    "cri-o": ("io.kubernetes.cri-o.ContainerType", "sandbox"),
    "podman": ("io.kubernetes.cri-o.ContainerType", "sandbox"),
    "docker": ("io.kubernetes.docker.type", "podsandbox"),
}

KEYS = frozenset({*_CONTAINERD, *_KUBELET, _CRIO_LABELS, *(key for key, _ in _SANDBOX_MARKS.values())})


def normal_uid(uid: str) -> str:
    return uid.strip().lower().replace("-", "").replace("_", "")


def uid_in(cgroup: str) -> str | None:
    """The pod UID in a cgroup path, in the form that we compare."""
    uid = api_uid_in(cgroup)
    return uid and normal_uid(uid)


def api_uid_in(cgroup: str) -> str | None:
    """The pod UID in a cgroup path, as the API server writes it.

    A slice's name has underscores in place of the dashes. A static pod's UID has neither.
    """
    match = _POD_CGROUP.search(cgroup)
    return match[1].replace("_", "-") if match else None


def is_sandbox(runtime: str, labels: Mapping[str, str]) -> bool:
    key, value = _SANDBOX_MARKS.get(runtime, ("", None))
    return labels.get(key, "") == value


def claimed(runtime: str, labels: Mapping[str, str]) -> Pod | None:
    """The pod that the labels name.

    Only the keys that this runtime writes itself are read, because a pod's annotations can set the others.
    """
    if runtime == "cri-o":
        with suppress(ValueError, TypeError, RecursionError):
            labels = {**labels, **json.loads(labels.get(_CRIO_LABELS, "{}"))}
    keys = _CONTAINERD if runtime == "containerd" else _KUBELET
    pod = Pod(*(str(labels.get(key, ""))[:253] for key in keys))
    return pod._replace(uid=normal_uid(pod.uid)) if pod.container else None
