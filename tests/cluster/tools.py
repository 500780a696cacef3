"""The Kubernetes programs, at the versions that the tests use."""

import subprocess

from tests.support import conda
from tests.support.images import CHECKOUT

CHART = CHECKOUT / "deploy/helm/gpu-cgroup-reconciler"

KUBERNETES = "1.34.3"


def program(name):
    """The path of etcd, kubectl, a kube-* server, helm or helm3."""
    return conda.programs("helm3") / "helm" if name == "helm3" else conda.programs("cluster") / name


def run(name, *arguments, home, input=None, check=True):
    """Returns the output, or with check=False the finished process.

    The program sees none of the user's settings, so it can reach no cluster but the one in `home`.
    """
    command = [program(name), *map(str, arguments)]
    environment = {"HOME": str(home), "KUBECONFIG": f"{home}/admin.kubeconfig"}
    done = subprocess.run(command, env=environment, input=input, capture_output=True, text=True, timeout=900)
    if not check:
        return done
    assert done.returncode == 0, f"{name} {arguments} exited {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout
