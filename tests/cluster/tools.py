"""The Kubernetes programs, at the versions that the tests use."""

import subprocess

import pytest

from tests.conftest import IN_CI
from tests.support import conda
from tests.support.images import CHECKOUT

CHART = CHECKOUT / "deploy/helm/gpu-cgroup-reconciler"

KUBERNETES = "1.34.3"
PACKAGES = (
    "etcd=3.4.16",
    f"kubernetes-server={KUBERNETES}",
    f"kubernetes-client={KUBERNETES}",
    "kubernetes-helm=4.2.0",
)
HELM_3 = "kubernetes-helm=3.19.0"


def program(name):
    """The path of etcd, kubectl, a kube-* server, helm or helm3."""
    try:
        return conda.programs(HELM_3) / "helm" if name == "helm3" else conda.programs(*PACKAGES) / name
    except conda.NoMicromamba as reason:
        (pytest.fail if IN_CI else pytest.skip)(str(reason))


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
