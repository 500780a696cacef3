"""The devices of a rig with MIG and peripherals, as "MAJOR:MINOR"."""

from tests.rig import GPUS, INSTANCES, NVIDIA_DEVICES, devices_of
from tests.rig.standins import driver

INSTANCE_CAPABILITIES = frozenset(number for instance in INSTANCES for number in instance.capabilities)
DRM = frozenset(number for gpu in GPUS for number in gpu.drm.values())
INFINIBAND = frozenset({driver.VERBS, driver.RDMA_CM})
# What the kubelet can allot.
ALLOTTABLE = INSTANCE_CAPABILITIES | {gpu.number for gpu in GPUS}

WITH_NODES = NVIDIA_DEVICES.union(
    INSTANCE_CAPABILITIES, DRM, INFINIBAND, driver.IMEX_CHANNELS, {driver.MIG_CONFIG, driver.MIG_MONITOR}
)
# MIG config and monitor also allow the capabilities of instances that do not exist. A repair need not
# restore those, but may not give them to anyone else. The range ends one past the last GPU's.
PROBED = WITH_NODES.union(
    (f"{driver.CAPS_MAJOR}:{minor}" for minor in range(driver.capability_minor(len(GPUS), 0) + 1)),
    {"195:4", f"{driver.UVM_MAJOR}:2", f"{driver.IMEX_MAJOR}:2"},
)

WHOLE_NODE = frozenset(devices_of(*GPUS) | INSTANCE_CAPABILITIES)


def devices_of_instance(instance):
    return devices_of(instance.gpu) | instance.capabilities
