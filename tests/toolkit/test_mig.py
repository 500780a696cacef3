"""The whole story on one container: real Docker and systemd, and the daemon with its default config."""

import pytest

from tests.e2e.steps import wait_for_prevention
from tests.rig import INSTANCES, wait_until

from .cases import visible
from .devices import ALLOTTABLE, PROBED
from .setups import CDI, LEGACY, on

pytestmark = pytest.mark.kernel


@on(LEGACY + CDI[-1:])
def test_a_mig_container_gets_back_exactly_what_a_reload_took(boot, setup):
    rig = boot(2, toolkit=setup.toolkit, mig=True, peripherals=True)
    rig.toolkit.configure(mode=setup.mode)
    instance = INSTANCES[0]
    container = visible(instance.uuid)(rig)
    had = container.allowed(PROBED)
    assert had & ALLOTTABLE == {instance.gpu.number, *instance.capabilities}

    def open_gpu():
        return rig.run("docker", "exec", container.id, "cat", instance.gpu.path, check=False).stderr

    rig.systemctl("daemon-reload")
    assert container.allowed(PROBED) == set()
    assert "Operation not permitted" in open_gpu()

    daemon = rig.reconciler.start()
    wait_until(lambda: container.allowed(PROBED) >= had, lambda: f"the repair:\n{daemon.log}")
    assert container.allowed(PROBED) == had
    # The filter lets the open through, and no driver is behind the node.
    assert "No such device or address" in open_gpu()

    wait_for_prevention(container, had)
    assert daemon.stop() == 0
    rig.systemctl("daemon-reload")
    assert container.allowed(PROBED) == had
