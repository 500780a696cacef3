"""Steps that the end-to-end tests share."""

from tests.rig import Pod, paused
from tests.support import LONG  # noqa: F401
from tests.support.container import NULL

ZERO = "1:5"
# From the range kept for local use, so no runtime allows them by default.
SPARE, OTHER_SPARE = "120:0", "120:1"

SYSTEMD_V1_RULES = ["c *:* m", "b *:* m", "c 136:* rwm"] + [
    f"c {number} rwm" for number in (NULL, ZERO, "1:7", "1:8", "1:9", "5:0", "5:2")
]


def reload(rig, _container=None):
    rig.systemctl("daemon-reload")


def reexec(rig, _container=None):
    rig.systemctl("daemon-reexec")


def set_property(_rig, container):
    # A value that changes: systemd need not act on one that it already has.
    container.set_property(f"CPUWeight={201 if container.unit_property('CPUWeight') == ['200'] else 200}")


def docker_update(rig, container):
    rig.docker("update", "--cpu-shares=512", container.id)


def replay_systemd(rig, container):
    """What systemd writes on v1: deny everything, then allow each device that it knows of."""
    script = 'cd "$1"; shift; echo a >devices.deny; for rule; do echo "$rule" >devices.allow; done'
    rig.sh(script, container.directory, *SYSTEMD_V1_RULES)


def wipe(rig, *containers):
    """Takes the GPUs from containers of any engine, and shows that they are gone."""
    if rig.version == 2:
        reload(rig)
    else:
        for container in containers:
            replay_systemd(rig, container)
    for container in containers:
        assert container.allowed() == set(), f"{container.name} lost nothing"


def start_greedy_pod(rig, gpu):
    """It asks for all GPUs, and its allocation of one is not in the checkpoint yet."""
    pod = Pod("late", (gpu,))
    rig.kubelet.allocate()
    return pod, rig.kubelet.run_cri(pod, "--env=NVIDIA_VISIBLE_DEVICES=all")


def start_daemon(rig, *options, patch=(), **settings):
    """Unless told otherwise, with no sweep to hide a missed event and no prevention to hide a repair."""
    rig.reconciler.configure(**{"prevent": False, "sweep_interval": 3600, **settings})
    return rig.reconciler.start(*options, patch=patch)


def repair_once(rig, **settings):
    rig.reconciler.configure(**{"prevent": False, **settings})
    return rig.reconciler.once()


def wait_for_access(container, devices):
    container.wait_for_access(devices)


def wait_for_metric(rig, name, value, **labels):
    rig.reconciler.wait_for(name, value, **labels)


def wait_for_repairs(rig, count):
    rig.reconciler.wait_for_repairs(count)


def see_daemon_repair(rig, daemon, container, devices):
    """The loss, with the daemon held back so that it can be seen, and then the repair."""
    with paused(daemon):
        wipe(rig, container)
    wait_for_access(container, devices)


def listed_devices(container):
    return container.unit_devices()


def wait_for_prevention(container, devices):
    container.wait_for_prevention(devices)


def replace_device_list(container, entries):
    """As a runtime or an administrator does it: the whole list, in one call."""
    container.set_property("DeviceAllow=", *(f"DeviceAllow={entry}" for entry in entries))
