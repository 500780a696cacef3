"""Ways of asking for devices, and what the hook gives for each."""

from collections.abc import Callable
from dataclasses import dataclass

from tests.rig import CONTROL, GPUS, INSTANCES, MODESET, UVM_TOOLS, devices_of
from tests.rig.standins.driver import IMEX_CHANNELS, MIG_CONFIG, MIG_MONITOR

from .devices import INFINIBAND, INSTANCE_CAPABILITIES, WHOLE_NODE, devices_of_instance

NOTHING = frozenset()
PRIVILEGED = "--cap-add=SYS_ADMIN"


@dataclass(frozen=True)
class Case:
    """
    gets       What it has at the start in legacy mode. CDI gives the same GPUs, with other companions.
    hook       It calls the hook itself, which refuses to work in the mode "cdi".
    allotted   The GPUs and capabilities that the kubelet allotted, if it did.
    doubtful   What cannot be proven on v1 when the container is first seen after a loss.
    """

    name: str
    start: Callable
    gets: frozenset
    hook: bool = False
    allotted: frozenset | None = None
    doubtful: frozenset = NOTHING


def docker(*options):
    return lambda rig: rig.docker.run(*options)


def runtime(*options, **variables):
    return docker("--runtime=nvidia", *options, *(f"--env={key}={value}" for key, value in variables.items()))


def visible(names, *options, **variables):
    return runtime(*options, NVIDIA_VISIBLE_DEVICES=names, **variables)


def listed_by_mount(*names):
    return [f"--volume=/dev/null:/var/run/nvidia-container-devices/{name}:ro" for name in names]


def _ctr_gpus(rig):
    id = "5e" * 32
    scope = ["--runc-systemd-cgroup", f"--cgroup=system.slice:ctr:{id}"] if rig.version == 2 else []
    return rig.containerd.run("--gpus=0", *scope, id=id, namespace="default")


def _user_namespace(rig):
    return rig.podman.run(f"--env=NVIDIA_VISIBLE_DEVICES={GPUS[1].uuid}", user_namespace=True)


# These start under the default config, plus `swarm-resource`.
REQUESTS = [
    Case("gpus-index", docker("--gpus=device=0"), devices_of(GPUS[0]), hook=True),
    Case("gpus-count", docker("--gpus=2"), devices_of(*GPUS[:2]), hook=True),
    Case("gpus-all", docker("--gpus=all"), WHOLE_NODE, hook=True),
    Case("gpus-instance", docker("--gpus=device=3:1"), devices_of_instance(INSTANCES[1]), hook=True),
    Case("gpus-and-runtime", runtime(f"--gpus=device={GPUS[2].uuid}"), devices_of(GPUS[2])),
    Case("variable", visible(f"{GPUS[1].uuid},2"), devices_of(*GPUS[1:3])),
    Case("variable-all", visible("all"), WHOLE_NODE),
    Case("variable-instance", visible(INSTANCES[0].uuid), devices_of_instance(INSTANCES[0])),
    Case("variable-void", visible("void"), NOTHING),
    Case("variable-without-runtime", docker("--env=NVIDIA_VISIBLE_DEVICES=all"), NOTHING),
    Case("all-and-device", visible("all", "--device=/dev/nvidia0"), WHOLE_NODE),
    Case(
        "graphics",
        visible(GPUS[0].uuid, NVIDIA_DRIVER_CAPABILITIES="all"),
        devices_of(GPUS[0]) | {MODESET, *GPUS[0].drm.values()},
    ),
    Case("imex", visible("0", NVIDIA_IMEX_CHANNELS="1"), devices_of(GPUS[0]) | {IMEX_CHANNELS[1]}),
    Case(
        "mig-monitor",
        docker("--gpus=all", PRIVILEGED, "--env=NVIDIA_MIG_MONITOR_DEVICES=all"),
        WHOLE_NODE | {MIG_MONITOR},
        hook=True,
        doubtful=INSTANCE_CAPABILITIES,
    ),
    # The instances' nodes are mounted, but they belong to another GPU and stay closed.
    Case(
        "mig-config-of-another-gpu",
        docker("--gpus=device=0", PRIVILEGED, "--env=NVIDIA_MIG_CONFIG_DEVICES=all"),
        devices_of(GPUS[0]) | {MIG_CONFIG},
        hook=True,
    ),
    Case(
        "node-named-as-a-capability",
        docker(
            f"--device={GPUS[0].path}",
            "--device=/dev/nvidiactl",
            "--device=/dev/nvidia-uvm-tools:/dev/nvidia-caps/nvidia-cap1",
        ),
        {GPUS[0].number, CONTROL, UVM_TOOLS},
    ),
    Case("ctr-gpus", _ctr_gpus, devices_of(GPUS[0]) | {MODESET}),
    # Its root can make the hook's mounts itself.
    Case("user-namespace", _user_namespace, devices_of(GPUS[1]), hook=True, doubtful=devices_of(GPUS[1])),
]
MOFED = Case("mofed", visible("0", NVIDIA_MOFED="enabled"), devices_of(GPUS[0]) | INFINIBAND)
SWARM = Case("swarm", runtime(DOCKER_RESOURCE_GPU=GPUS[2].uuid), devices_of(GPUS[2]))

# These start under the hardened config, with lists by volume mount accepted.
REFUSED = [
    Case("refused-gpus", docker("--gpus=all"), NOTHING),
    Case("refused-variable", visible("all"), NOTHING),
]
ACCEPTED = [
    Case("privileged", visible("1", PRIVILEGED), devices_of(GPUS[1])),
    Case("list-outranks-variable", visible("all", *listed_by_mount(GPUS[2].uuid)), devices_of(GPUS[2])),
    Case("listed-instance", runtime(*listed_by_mount(INSTANCES[1].uuid)), devices_of_instance(INSTANCES[1])),
]
