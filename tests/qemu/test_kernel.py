"""What only a kernel of our own allows: each hierarchy as a whole host has it, and a hardened JIT."""

import pytest

from tests.rig.standins.driver import GPUS

GPU = GPUS[0]


@pytest.mark.parametrize("cgroups", ["v1", "v2"])
def test_selftest_passes_without_a_driver_and_cleans_up(node):
    def tree():
        # systemd's own units come and go meanwhile.
        return node.run("find /sys/fs/cgroup -type d ! -name '*.service' ! -name '*.mount' | sort")

    node.driver.unload()
    before = tree()
    print(node.run("reconciler selftest"))
    assert tree() == before


@pytest.mark.parametrize("cgroups", ["v2"])
@pytest.mark.parametrize("kptr_restrict", [0, 2])
def test_hardened_jit_never_gives_a_wrong_result(node, kptr_restrict, record):
    """Programs loaded from now on are blinded, and with kptr_restrict=2 not even root may read those."""
    node.docker.start()
    devices = node.driver.devices_of(GPU)
    # The hook has to read the runtime's program too, so it goes first.
    container = node.docker.run_with(GPU)
    node.run(f"sysctl net.core.bpf_jit_harden=2 kernel.kptr_restrict={kptr_restrict}")
    node.docker.update(container)
    container.assert_has_only(set())

    assert node.reconciler.audit().of(container)["state"] in ("drifted", "unknown")
    node.reconciler.configure(prevent=False)
    report = node.reconciler.once()
    state = report.of(container)["state"]
    assert (state, report.status) in (("repaired", 0), ("unknown", 2))
    container.assert_has_only(devices if state == "repaired" else set())

    # The unit has fewer capabilities than a root shell, and may be shown less.
    node.reconciler.start()
    node.reload_systemd()
    node.docker.update(container)
    unknown = node.reconciler.metric('containers{state="unknown"}')
    if unknown:
        assert container.allowed(devices) in (set(), devices)
        container.assert_has_only(container.allowed(devices))
    else:
        container.wait_until_has_only(devices)
    record(
        f"once: {state}; daemon: {'unknown' if unknown else 'handled'}, "
        f"GPU {'open' if container.allowed(devices) else 'denied'}"
    )
