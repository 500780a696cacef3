"""The node's name, for the reports and for Kubernetes Events."""

import os

from reconciler.base.text import encodable


def node_name() -> str:
    """In a pod the host name is the pod's, so the manifests set NODE_NAME. The kubelet uses lower case."""
    return encodable(os.environ.get("NODE_NAME") or os.uname().nodename.lower())
