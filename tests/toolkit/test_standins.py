"""The stand-ins leave a container as the real toolkit does, so what CI shows holds for the real one."""

import json
import re

import pytest

from tests.rig import GPUS, INSTANCES

from .cases import (
    ACCEPTED,
    MOFED,
    PRIVILEGED,
    REFUSED,
    REQUESTS,
    SWARM,
    docker,
    listed_by_mount,
    runtime,
    visible,
)
from .devices import PROBED
from .setups import REAL_LEGACY, on

pytestmark = pytest.mark.kernel

DUMP_PROGRAMS = """
import os, sys
sys.path.insert(0, "/opt/rig")
from standins.grants import attached_programs, instructions
for program in attached_programs(os.open(sys.argv[1], os.O_RDONLY)):
    print(instructions(program).hex())
"""
BUNDLES = "/run/containerd/io.containerd.runtime.v2.task/*/ID/config.json"
PODMAN_BUNDLES = "/var/lib/containers/storage/vfs-containers/ID/userdata/config.json"

ODD = {
    "none": visible("none"),
    "none-in-a-list": visible("0,none"),
    "void-in-a-list": visible("all,void"),
    "spaces-and-commas": visible(" 2, ,0,"),
    "upper-case": visible(f"{GPUS[1].uuid.upper()},{INSTANCES[0].uuid.upper()}"),
    "pci-id": visible(GPUS[2].bus),
    "mig-parent": visible("3"),
    "unknown": visible("9"),
    "old-image": runtime(CUDA_VERSION="8.0"),
    "new-image": runtime(CUDA_VERSION="12.0", NVIDIA_REQUIRE_CUDA="cuda>=12.0"),
    "utility": visible("0", NVIDIA_DRIVER_CAPABILITIES="utility"),
    "video": visible("0", NVIDIA_DRIVER_CAPABILITIES="video"),
    "graphics-by-number": visible("0", NVIDIA_DRIVER_CAPABILITIES="graphics"),
    "unknown-capability": visible("0", NVIDIA_DRIVER_CAPABILITIES="compute,sound"),
    "monitor-unprivileged": visible("all", NVIDIA_MIG_MONITOR_DEVICES="all"),
    "monitor-of-an-instance": visible("3:0", PRIVILEGED, NVIDIA_MIG_MONITOR_DEVICES="all"),
    "config-and-monitor": visible(
        "3", PRIVILEGED, NVIDIA_MIG_CONFIG_DEVICES="all", NVIDIA_MIG_MONITOR_DEVICES="all"
    ),
    "swarm-outranks-variable": visible("all", DOCKER_RESOURCE_GPU=GPUS[1].uuid),
    "list-not-accepted": visible("1", *listed_by_mount("0")),
}
CONFIGS = [
    ({"swarm": True}, {case.name: case.start for case in (*REQUESTS, MOFED, SWARM)} | ODD),
    (
        {"hardened": True, "lists_by_mount": True},
        {case.name: case.start for case in REFUSED + ACCEPTED}
        | {
            "listed-channel": runtime(*listed_by_mount("0", "imex/1")),
            "refused-channel": runtime(*listed_by_mount("0"), NVIDIA_IMEX_CHANNELS="1"),
        },
    ),
    (
        {"no_cgroups": True},
        {
            "no-cgroups": visible("all", NVIDIA_DRIVER_CAPABILITIES="all"),
            "no-cgroups-monitor": visible("all", PRIVILEGED, NVIDIA_MIG_MONITOR_DEVICES="all"),
            "swarm-not-configured": runtime(DOCKER_RESOURCE_GPU="0"),
        },
    ),
    ({"mode": "cdi"}, {"hook-in-cdi-mode": docker("--gpus=all")}),
]


def mounts(rig, container):
    """In order: what was mounted, where, and with which flags."""
    rows = (line.split() for line in rig.read(f"/proc/{container.pid}/mountinfo").splitlines())
    return [" ".join(row[3:6]) for row in rows if re.search("nvidia|cuda|/dri|infiniband", row[4])]


def spec_devices(rig, container):
    paths = (pattern.replace("ID", container.id) for pattern in (BUNDLES, PODMAN_BUNDLES))
    linux = json.loads(rig.sh(f"cat {' '.join(paths)} 2>/dev/null || true"))["linux"]
    nodes = {(node["path"], node["major"], node["minor"]) for node in linux.get("devices", [])}
    return nodes, {json.dumps(rule, sort_keys=True) for rule in linux["resources"].get("devices", [])}


def device_filter(rig, container):
    if rig.version == 1:
        return container.filter()
    # Whether systemd's program is there beside runc's is a race, and only runc's is in every container.
    programs = rig.run("python3", "-c", DUMP_PROGRAMS, container.directory).stdout.split()
    return max(programs, key=len)


def observe(rig):
    seen = {}
    for settings, starts in CONFIGS:
        rig.toolkit.configure(**{"mode": "legacy", **settings})
        for name, start in starts.items():
            try:
                container = start(rig)
            except AssertionError as error:
                assert "error running hook" in str(error)
                seen[name, "starts"] = False
                continue
            seen[name, "starts"] = True
            seen[name, "verdicts"] = container.allowed(PROBED)
            for aspect in (mounts, spec_devices, device_filter):
                seen[name, aspect.__name__] = aspect(rig, container)
            container.remove()
    return seen


@pytest.mark.parametrize("version", [2, 1], ids=["v2", "v1"])
@on(REAL_LEGACY)
def test_the_standins_match_the_real_toolkit(boot, setup, version):
    node = {"mig": True, "peripherals": True, "product": False}
    real = observe(boot(version, toolkit=setup.toolkit, **node))
    standin = observe(boot(version, **node))
    differences = [
        f"{key}\n  real:     {str(real.get(key))[:2000]}\n  stand-in: {str(standin.get(key))[:2000]}"
        for key in real | standin
        if real.get(key) != standin.get(key) and not (key[0] == MOFED.name and setup.mofed_takes_the_gpus)
    ]
    assert not differences, "\n".join(differences)
