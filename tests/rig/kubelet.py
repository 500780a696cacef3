"""What a kubelet leaves on a node: its checkpoint, and containers laid out as its runtimes do it."""

import secrets
import uuid
from dataclasses import dataclass, field

from tests.support.checkpoint import CHECKPOINT, checkpoint, cri_annotations, encoded, entry
from tests.support.engines import RUNTIME

from .plugin import Answer


@dataclass(frozen=True)
class Pod:
    """`gpus` may hold MIG instances. `answer` is a real device plugin's, and works only with run_cri."""

    name: str
    gpus: tuple = ()
    namespace: str = "default"
    container: str = "main"
    uid: str = field(default_factory=lambda: str(uuid.uuid4()))
    answer: Answer | None = None

    @property
    def variable(self):
        return ",".join(gpu.uuid for gpu in self.gpus)


def _entry(pod, form):
    answer = pod.answer or Answer.by_variable([gpu.uuid for gpu in pod.gpus])
    return entry(pod.uid, answer.ids, encoded(answer.message), pod.container, answer.resource, form)


class Kubelet:
    def __init__(self, rig):
        self._rig = rig

    def allocate(self, *pods, form="map"):
        """Replaces the checkpoint. `form` is "list" up to Kubernetes 1.19, then "map"."""
        self._rig.write(CHECKPOINT + ".new", checkpoint(*(_entry(pod, form) for pod in pods)), 0o600)
        self._rig.run("mv", CHECKPOINT + ".new", CHECKPOINT)

    def cgroup_parent(self, pod):
        if self._rig.version == 1:
            return f"/kubepods/burstable/pod{pod.uid}"
        return f"kubepods-burstable-pod{pod.uid.replace('-', '_')}.slice"

    def run_dockershim(self, pod, *options, claims=None):
        """`claims` is another pod, whose identity goes in the labels."""
        told = claims or pod
        labels = {
            "docker.type": "container",
            "pod.uid": told.uid,
            "pod.name": told.name,
            "pod.namespace": told.namespace,
            "container.name": told.container,
        }
        return self._rig.docker.run(
            "--runtime=nvidia",
            f"--cgroup-parent={self.cgroup_parent(pod)}",
            *(f"--label=io.kubernetes.{key}={value}" for key, value in labels.items()),
            *self._environment(pod),
            *options,
            name=f"k8s_{pod.container}_{pod.name}_{pod.namespace}_{pod.uid}_{secrets.randbelow(1000)}",
        )

    def run_cri(self, pod, *options, claims=None, kind="container"):
        """`claims` is another pod, whose identity goes in the annotations."""
        told, id = claims or pod, secrets.token_hex(32)
        container = told.container if kind == "container" else None
        annotations = cri_annotations(told.uid, told.name, told.namespace, container, kind)
        if self._rig.version == 1:
            cgroup = [f"--cgroup={self.cgroup_parent(pod)}/{id}"]
        else:
            cgroup = ["--runc-systemd-cgroup", f"--cgroup={self.cgroup_parent(pod)}:cri-containerd:{id}"]
        return self._rig.containerd.run(
            f"--runc-binary={RUNTIME}",
            *cgroup,
            *(f"--annotation={key}={value}" for key, value in annotations.items()),
            *(self._environment(pod) if kind == "container" else ()),
            *options,
            id=id,
        )

    @staticmethod
    def _environment(pod):
        if pod.answer:
            return list(pod.answer.ctr_options())
        return [f"--env=NVIDIA_VISIBLE_DEVICES={pod.variable}"] if pod.gpus else []
