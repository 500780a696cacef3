"""What must hold during any fault."""

import re

from tests.support.waiting import PATIENCE, wait_until
from tests.workbench.files import with_companions


def see_repair(container, minor):
    container.wipe().wait_for(with_companions(minor))


def see_it_work(daemon, neighbour):
    """The neighbour has the GPU with minor 0."""
    see_repair(neighbour, 0)
    assert daemon.get("/healthz") == "ok\n"
    assert daemon.metric("drift_total") >= 1


def see_clean_exit(daemon):
    assert daemon.process.poll() is None, "the daemon has already exited"
    daemon.process.terminate()
    assert daemon.process.wait(PATIENCE) == 0


def troubles(daemon):
    """The series that show a source to be down, or a container to be unknown."""
    pattern = r'^gpu_cgroup_(source_up\S+ 0|containers\{state="unknown"\} [1-9])'
    return re.findall(pattern, daemon.get("/metrics"), re.M)


def wait_until_untroubled(daemon):
    wait_until(lambda: not troubles(daemon), lambda: f"the end of {troubles(daemon)}")


def about(name, container):
    """The series of a container outside Kubernetes."""
    return f'{name}{{container="{container}",namespace="",pod=""}}'
