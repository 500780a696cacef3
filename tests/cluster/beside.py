"""An API server on a rig's own loopback, with a kubelet's kubeconfig inside the rig."""

import contextlib
import ctypes

from . import tools
from .cluster import Cluster

KUBECONFIG = "/etc/kubernetes/kubelet.conf"
EVENTS_ON = f'[kubernetes]\nevents = true\nkubeconfig = "{KUBECONFIG}"\n'


def _enter(namespace):
    assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0, f"cannot enter {namespace.name}"


@contextlib.contextmanager
def cluster_beside(rig, directory):
    """Meanwhile this thread is in the rig's network namespace."""
    tools.program("etcd")  # no download would work in there
    with open("/proc/thread-self/ns/net") as home, open(f"/proc/{rig.init_pid}/ns/net") as inside:
        _enter(inside)
        try:
            with Cluster(directory) as cluster:
                cluster.kubeconfig_for(
                    "node", certificate=cluster.certificate("system:node:rig", "system:nodes")
                )
                flat = cluster.kubectl(
                    "config", "view", "--flatten", f"--kubeconfig={directory}/node.kubeconfig"
                )
                rig.write(KUBECONFIG, flat, 0o600)
                yield cluster
        finally:
            _enter(home)
