"""Something odd or very large on a real node has no effect on the other containers."""

import pytest

from tests.rig import GPUS, devices_of, wait_until

from . import steps
from .steps import see_daemon_repair, start_daemon, wait_for_metric, wait_for_prevention

pytestmark = pytest.mark.kernel

DEVICES = devices_of(GPUS[0])


def test_a_network_link_whose_name_is_not_utf8_has_no_effect(rig):
    container = rig.podman.run("--env=NVIDIA_VISIBLE_DEVICES=0")
    daemon = start_daemon(rig)
    wait_for_metric(rig, "source_up", 1, source="uevents")
    # The rig has a network namespace of its own, and a link's uevents stay in it.
    rig.sh(r'name=$(printf "odd\377"); ip link add "$name" type veth peer name plain; ip link delete plain')
    unread = "awk '$2 == 15 && $5 > 0' /proc/net/netlink"
    wait_until(lambda: not rig.sh(unread), "the uevents to be read")

    assert rig.reconciler.request("/healthz")[0] == 200
    see_daemon_repair(rig, daemon, container, DEVICES)
    assert rig.reconciler.metric("source_up", source="uevents") == 1
    assert daemon.stop() == 0
    assert "source uevents is down" not in daemon.log


def test_protecting_a_container_with_hundreds_of_devices_spares_its_neighbour(boot):
    rig = boot(2, mig=True)
    neighbour = rig.docker.run("--gpus=device=0")
    runtimes_list = neighbour.unit_property("DeviceAllow")
    daemon = start_daemon(rig, prevent=True)
    wait_for_prevention(neighbour, DEVICES)

    # To manage MIG, it gets a capability for each instance that any of its GPUs could have.
    large = rig.docker.run("--gpus=all", "--cap-add=SYS_ADMIN", "--env=NVIDIA_MIG_CONFIG_DEVICES=all")
    steps.replace_device_list(neighbour, runtimes_list)
    steps.wait_for_access(neighbour, DEVICES)

    wait_until(lambda: len(steps.listed_devices(large)) > 500, "the large container to be protected")
    listed = steps.listed_devices(large)
    wait_for_prevention(neighbour, DEVICES)
    wait_for_metric(rig, "containers_at_risk", 0)
    assert rig.reconciler.metric("preventions_total", result="failed") == 0
    assert daemon.stop() == 0
    assert "source systemd is down" not in daemon.log

    steps.reload(rig)
    assert large.allowed(listed) == listed
    assert (large.allowed() >= devices_of(*GPUS), neighbour.allowed()) == (True, DEVICES)
