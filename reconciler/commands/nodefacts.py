"""Facts about the node that only the diagnosis needs."""

import glob
import os
import re

from reconciler.base.errors import UnreadableError
from reconciler.base.files import MIB, read_text
from reconciler.config import Paths
from reconciler.core import nodes
from reconciler.core.inventory import Inventory
from reconciler.sources.host import Host
from reconciler.sources.nvidia import hostnodes

VERSION = r"[0-9]{3,}\.[0-9]+(?:\.[0-9]+)?"

# What rootless Docker, containerd and Podman leave in /run/user/UID, and below the user's systemd.
_ROOTLESS_FILES = (
    "docker.sock",
    "docker.pid",
    "dockerd-rootless",
    "containerd-rootless",
    "containers",
    "libpod",
    "podman",
)
_ROOTLESS_CGROUPS = re.compile(r"(docker|containerd)\.service|(docker|libpod|nerdctl|podman)-.*\.scope")


def small_file(path: str) -> str:
    try:
        return read_text(path, MIB).strip()
    except (OSError, UnreadableError):
        return ""


def driver_version(paths: Paths) -> str | None:
    match = re.search(VERSION, small_file(f"{paths.proc}/driver/nvidia/version").partition("\n")[0])
    return match[0] if match else None


def has_uvm(paths: Paths, inventory: Inventory) -> bool:
    """Whether nvidia-uvm is loaded and the host has its device node."""
    places = (hostnodes.place(dev, nodes.UVM) for dev in paths.dev_directories)
    return bool(inventory.device(nodes.UVM)) and any(map(hostnodes.number_at, places))


def has_char_links(host: Host) -> bool:
    """Whether /dev/char has a link for each device that a CUDA container gets."""
    inventory = host.inventory
    devices = (*inventory.gpu_devices, *inventory.devices((nodes.CONTROL, nodes.UVM, nodes.UVM_TOOLS)))
    return all(os.path.lexists(f"{host.config.paths.dev}/char/{device.number}") for device in devices)


def has_rootless_engine(host: Host) -> bool:
    """Whether a logged-in or lingering user has run a rootless engine.

    A user can fake the evidence, so it is used only to choose a hint.
    """
    homes = glob.glob(glob.escape(host.config.paths.on_host("/run/user")) + "/[1-9]*")
    if any(os.path.lexists(f"{home}/{name}") for home in homes for name in _ROOTLESS_FILES):
        return True
    return any(
        _ROOTLESS_CGROUPS.fullmatch(os.path.basename(cgroup))
        for each in host.hierarchies
        for cgroup in glob.iglob(glob.escape(each.root) + "/user.slice/user-[1-9]*/user@*/*.slice/*.s*")
    )
