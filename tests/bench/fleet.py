"""A Kubernetes-style node on either cgroup version: many pods, a container each. See guest/pods.py."""

import itertools
import secrets
from dataclasses import replace

from tests.rig import GPUS, Pod
from tests.rig.plugin import Answer

CONTAINERS, WITH_GPUS = 250, 64


class Fleet:
    """One of its GPU containers is a real Docker one, which also puts Docker among the daemon's sources."""

    def __init__(self, bench, docker_container=None, *, task_ids=None):
        """With `task_ids`, which is "names" or "hex ids", they are tasks of `ctr` and not pods."""
        self._bench, self._task_ids = bench, task_ids
        self._numbers = itertools.count()
        self.docker_container = docker_container or bench.gpu_container()
        self.pods = {}  # to the directory of each one's container
        self.add(CONTAINERS - 1, WITH_GPUS - 1)

    @property
    def with_gpus(self):
        return 1 + sum(bool(pod.gpus) for pod in self.pods)

    def targets(self):
        """The GPU containers."""
        pods = [self._bench.target_at(path, pod.gpus[0]) for pod, path in self.pods.items() if pod.gpus]
        return [self._bench.target(self.docker_container), *pods]

    def grow(self, factor):
        """To that many times its first size, GPU containers included."""
        self.add((factor - 1) * CONTAINERS, (factor - 1) * WITH_GPUS)

    def add(self, count, with_gpus):
        """The GPU pods are spread evenly among the rest, and the last pod is one of them."""
        pods = []
        for place in range(count):
            has_gpu = (place + 1) * with_gpus // count > place * with_gpus // count
            number, gpu = next(self._numbers), secrets.choice(GPUS)
            # There are far more pods than GPUs, so each has a replica.
            answer = replace(Answer.by_variable([gpu.uuid]), ids=(f"{gpu.uuid}::{number}",))
            pods.append(Pod(f"pod-{number}", (gpu,), answer=answer) if has_gpu else Pod(f"pod-{number}"))
        kubelet = self._bench.rig.kubelet
        kubelet.allocate(*(pod for pod in (*self.pods, *pods) if pod.gpus))
        requests = [
            {
                "id": pod.name if self._task_ids == "names" else secrets.token_hex(32),
                "is_pod": not self._task_ids,
                "name": pod.name,
                "namespace": pod.namespace,
                "container": pod.container,
                "uid": pod.uid,
                "parent": kubelet.cgroup_parent(pod),
                "variable": pod.variable,
                "nodes": [gpu.path for gpu in pod.gpus],
            }
            for pod in pods
        ]
        self.pods.update(zip(pods, self._bench.call("pods.start", requests), strict=True))
        return pods

    def remove(self, pods):
        self._bench.call("pods.stop", [self.pods.pop(pod) for pod in pods])
