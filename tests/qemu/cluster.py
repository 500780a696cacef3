"""Makes a cluster of one node: the control plane runs natively on the host, and the guest joins it."""

import json

from tests.cluster import tools
from tests.cluster.cluster import Cluster
from tests.qemu import link
from tests.qemu.kubelet import Kubelet
from tests.qemu.machine import Machine, wait_for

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


def join(machine: Machine, cluster: Cluster) -> None:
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

    Kubelet(
        machine,
        tools.KUBERNETES,
        "systemd",
        # Collecting statistics would take much of the emulated CPU.
        f"--kubeconfig=/etc/kubernetes/kubelet.conf --node-ip={link.GUEST} --housekeeping-interval=10m",
        address=link.GUEST,
        tlsCertFile=f"{PKI}/node.crt",
        tlsPrivateKeyFile=f"{PKI}/node.key",
        authentication={"anonymous": {"enabled": False}, "x509": {"clientCAFile": f"{PKI}/ca.crt"}},
        authorization={"mode": "Webhook"},
        cpuManagerPolicy="none",
        localStorageCapacityIsolation=False,
        runtimeRequestTimeout="10m",
    )

    def is_ready() -> bool:
        status, node = cluster.request("GET", f"/api/v1/nodes/{NODE}")
        is_untainted = status == 200 and not node["spec"].get("taints")
        return is_untainted and node["status"]["allocatable"].get("nvidia.com/gpu", "0") != "0"

    wait_for(is_ready, "the node to be ready")
