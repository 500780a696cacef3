"""The count of prevented losses against an unprotected twin, under a real `docker update` and on v1."""

import pytest

from tests.qemu.machine import wait_for
from tests.rig.standins.driver import GPUS
from tests.support.daemon import paused

TWIN_CONFIG = "/run/twin.toml"


@pytest.mark.parametrize("cgroups", ["v1", "v2"])
def test_the_count_is_what_an_unprotected_twin_loses(node, cgroups, record):
    node.docker.start()
    devices, reconciler = node.driver.devices_of(GPUS[0]), node.reconciler
    protected, twin = (node.docker.run_with(GPUS[0]) for _ in range(2))
    node.machine.write(TWIN_CONFIG, "prevent = false\nsource_timeout = 60\n")
    reconciler.start(exclude=[twin.name])
    protected.wait_until_prevented(devices)
    reconciler.wait_for("containers_at_risk", 0)

    def counts():
        """On v1 a rewrite denies everything for a moment. If we see that, it is a loss and not a saving."""
        swept_at = reconciler.metric("last_sweep_timestamp_seconds")
        reconciler.reload()
        wait_for(lambda: reconciler.metric("last_sweep_timestamp_seconds") > swept_at, "a sweep")
        return reconciler.metric("losses_prevented_total"), reconciler.metric("drift_total")

    def for_both(action):
        return lambda: [action(container) for container in (protected, twin)]

    assert counts() == (0, 0)
    update = for_both(node.docker.update)
    pause = for_both(lambda container: [node.docker(verb, container.name) for verb in ("pause", "unpause")])
    lost = 0
    for trigger in (update, pause, node.reload_systemd, node.reexec_systemd, update, node.reload_systemd):
        trigger()
        if not twin.allowed(devices):
            lost += 1
            reconciler.once(twin.name, f"--config={TWIN_CONFIG}")
            twin.assert_has_only(devices)
        protected.wait_until_has_only(devices)
        prevented, seen = counts()
        assert prevented + seen == lost
    with paused(reconciler):  # so that it cannot see the denial on v1
        node.docker.update(protected)
    assert counts() == (prevented + 1, seen)
    record(f"the twin lost its GPU {lost} times; {prevented:.0f} prevented, {seen:.0f} seen as a loss")
    assert lost == 5
    assert cgroups == "v1" or not seen
