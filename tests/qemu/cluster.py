"""Makes a cluster of one node: the control plane runs natively on the host, and the guest joins it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from tests.cluster import tools
from tests.cluster.cluster import Cluster
from tests.qemu import link
from tests.qemu.engines import use_runc
from tests.qemu.image import NEW_RUNC, Image
from tests.qemu.kubelet import FEW_STATISTICS, Kubelet
from tests.qemu.machine import Machine, wait_for
from tests.qemu.node import Node
from tests.qemu.own_node import own_node

NODE = "rig"
PKI = "/etc/kubernetes/pki"
POD_NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {"type": "ptp", "ipam": {"type": "host-local", "subnet": link.PODS, "routes": [{"dst": "0.0.0.0/0"}]}}
    ],
}


def start_controllers(cluster: Cluster) -> None:
    common = (f"--kubeconfig={cluster.kubeconfig}", "--secure-port=0", "--leader-elect=false")
    cluster.spawn(tools.program("kube-scheduler"), *common)
    cluster.spawn(
        tools.program("kube-controller-manager"),
        *common,
        f"--root-ca-file={cluster.ca_file}",
        f"--flex-volume-plugin-dir={cluster.directory}/volume-plugins",
        # An emulated node can be slow to report.
        "--node-monitor-grace-period=10m",
    )


def join(machine: Machine, cluster: Cluster) -> Kubelet:
    """Returns once the node is ready and offers its GPUs."""
    machine.run(link.IN_THE_GUEST)
    # containerd takes the first, and Podman has one there.
    machine.write("/etc/cni/net.d/00-pods.conflist", json.dumps(POD_NETWORK))

    pair = cluster.authority.issue(f"system:node:{NODE}", ["system:nodes"], [link.GUEST])
    for name, file in {"ca.crt": cluster.ca_file, "node.crt": pair.certificate, "node.key": pair.key}.items():
        machine.write(f"{PKI}/{name}", file.read_text())
    kubeconfig = cluster.kubeconfig_for("kubelet", certificate=pair)
    flattened = cluster.kubectl("config", "view", "--flatten", f"--kubeconfig={kubeconfig}")
    machine.write("/etc/kubernetes/kubelet.conf", flattened)

    kubelet = Kubelet(
        machine,
        tools.KUBERNETES,
        "systemd",
        f"--kubeconfig=/etc/kubernetes/kubelet.conf --node-ip={link.GUEST} {FEW_STATISTICS}",
        address=link.GUEST,
        tlsCertFile=f"{PKI}/node.crt",
        tlsPrivateKeyFile=f"{PKI}/node.key",
        authentication={"anonymous": {"enabled": False}, "x509": {"clientCAFile": f"{PKI}/ca.crt"}},
        authorization={"mode": "Webhook"},
        cpuManagerPolicy="none",
        localStorageCapacityIsolation=False,
    )

    def is_ready() -> bool:
        status, node = cluster.request("GET", f"/api/v1/nodes/{NODE}")
        is_untainted = status == 200 and not node["spec"].get("taints")
        return is_untainted and node["status"]["allocatable"].get("nvidia.com/gpu", "0") != "0"

    wait_for(is_ready, "the node to be ready")
    return kubelet


@contextmanager
def one_node_cluster(
    image: Image, cgroups: str, directory: Path, files: Mapping[str, Path], runc: str = NEW_RUNC, **options
) -> Iterator[tuple[Cluster, Node, Kubelet]]:
    """Nothing can be fetched inside this block, because it runs in a network of its own."""
    tools.program("kube-apiserver")
    with link.private_network(), Cluster(directory, link.API_SERVER, 443) as cluster:
        start_controllers(cluster)
        with own_node(image, cgroups, directory, files, network=link.QEMU_OPTIONS, **options) as node:
            use_runc(node.machine, runc)
            try:
                yield cluster, node, join(node.machine, cluster)
            finally:
                # pytest shows this only for a failure.
                print(cluster.kubectl("get", "events", "--all-namespaces", check=False).stdout)
