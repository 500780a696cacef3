"""The shared scenarios, under Docker's systemd cgroup driver."""

import pytest

from tests.rig.standins.driver import GPUS
from tests.scenarios.test_repair import *  # noqa: F403

pytestmark = pytest.mark.parametrize("cgroups", ["v1", "v2"])


class GuestSite:
    def __init__(self, node):
        self._node = node
        self.start = node.reconciler.start
        self.wipes = (node.docker.update, lambda _: node.reload_systemd(), lambda _: node.reexec_systemd())

    def gpu_container(self):
        return self._node.docker.run_with(GPUS[0]), self._node.driver.devices_of(GPUS[0])

    def plain_container(self):
        return self._node.docker.run()

    def once(self, dry_run=False, **settings):
        self._node.reconciler.configure(**settings)
        return self._node.reconciler.audit() if dry_run else self._node.reconciler.once()


@pytest.fixture
def site(node):
    node.docker.start()
    return GuestSite(node)
