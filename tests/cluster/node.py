"""A workbench whose pods the API server knows too, and whose daemon writes Events there."""

import json
import secrets

from tests.support.waiting import wait_until
from tests.workbench import files

LOST, RESTORED = "GPUAccessLost", "GPUAccessRestored"


class Node:
    def __init__(self, bench, cluster, kubeconfig):
        self.bench, self.cluster, self.kubeconfig = bench, cluster, kubeconfig
        self.namespace = f"tenant-{secrets.token_hex(4)}"
        cluster.create_namespace(self.namespace)
        self.configure()

    def configure(self, *, events=True, in_cluster=False, **keys):
        file = "" if in_cluster else f'kubeconfig = "{self.kubeconfig}"'
        self.bench.configure(f"[kubernetes]\nevents = {json.dumps(events)}\n{file}", **keys)

    def pod(self, name, minor=0, *, namespace=None, claims=None, slices=False, annotations=()):
        """A healthy GPU container. `claims` replaces parts of what its runtime says about it."""
        namespace = namespace or self.namespace
        spec = {"containers": [{"name": "main", "image": "none"}]}
        created = self.cluster.create(
            f"/api/v1/namespaces/{namespace}/pods", {"metadata": {"name": name}, "spec": spec}
        )
        uid = created["metadata"]["uid"]
        (self.bench.root / f"var/log/pods/{namespace}_{name}_{uid}").mkdir(parents=True)
        told = {"uid": uid, "name": name, "namespace": namespace} | (claims or {})
        annotations = files.cri_annotations(told["uid"], told["name"], told["namespace"]) | dict(annotations)
        parent = f"kubepods-pod{uid.replace('-', '_')}.slice" if slices else f"pod{uid}"
        container = self.bench.healthy(minor, name=f"/kubepods/{parent}/{{id}}", annotations=annotations)
        container.uid = uid
        return container

    def events(self, reason=None, namespace=None):
        found = self.cluster.get(f"/api/v1/namespaces/{namespace or self.namespace}/events")["items"]
        return [event for event in found if reason in (None, event["reason"])]

    def count(self, reason):
        return sum(event["count"] for event in self.events(reason))

    def wait_for(self, reason, count=1):
        wait_until(lambda: self.count(reason) == count, lambda: f"{count} {reason}: {self.events()}")
        return self.events(reason)
