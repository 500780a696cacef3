"""What this node runs, and whether repairs and prevention can work on it."""

import asyncio
import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress

from reconciler.base.errors import UnreadableError, reason
from reconciler.base.files import MIB, read_edited
from reconciler.cgroup import bpf
from reconciler.cgroup.directory import Directory
from reconciler.cgroup.observer import Observer
from reconciler.cgroup.program import DENY_ALL
from reconciler.config import Paths
from reconciler.core import nodes
from reconciler.core.findings import Code, Finding
from reconciler.core.inventory import Inventory
from reconciler.core.platforms import Platform
from reconciler.prevention.policy import NUMERIC_ENTRIES
from reconciler.prevention.preventer import Preventer
from reconciler.reconcile.engine import Engine
from reconciler.sources import devicenodes, nvml, runtimes
from reconciler.sources.host import Host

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

_PROGRAMS = ("crun", "containerd", "crio", "podman", "nvidia-ctk")


def small_file(path: str) -> str:
    try:
        return read_edited(path, MIB).strip()
    except (OSError, UnreadableError):
        return ""


def driver_version(paths: Paths) -> str | None:
    match = re.search(VERSION, small_file(f"{paths.proc}/driver/nvidia/version").partition("\n")[0])
    return match[0] if match else None


def has_uvm(paths: Paths, inventory: Inventory) -> bool:
    """Whether nvidia-uvm is loaded and the host has its device node."""
    places = (devicenodes.host_path(dev, nodes.UVM) for dev in paths.dev_directories)
    return bool(inventory.device(nodes.UVM)) and any(map(devicenodes.number_at, places))


def has_driver_container(paths: Paths) -> bool:
    """Whether the driver's modules and programs are in a container, as the GPU Operator installs them."""
    return paths.driver_root.endswith("/run/nvidia/driver") and bool(nvml.installed(paths.driver_root))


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


def repair_blockers(host: Host) -> Iterator[Finding]:
    """Finds what would make a repair fail, without attaching or writing anything."""
    if host.platform == Platform.GUEST:
        yield Code.CANNOT_REPAIR("this node runs in a user namespace, as an unprivileged LXC guest does")
        return
    for each in host.hierarchies:
        if os.statvfs(each.root).f_flag & os.ST_RDONLY:
            yield Code.CANNOT_REPAIR(
                f"{each.root} is mounted read-only", "Mount the host's cgroup file system read-write."
            )
        if each.version == 1:
            continue
        root = Directory.open("/", each.root + "/")
        try:
            bpf.query(root.fd)
            with bpf.loaded(DENY_ALL, "") as program:
                is_intact = False
                with suppress(PermissionError):
                    is_intact = bpf.info(program).code == DENY_ALL
            if not is_intact or small_file(f"{host.config.paths.proc}/sys/net/core/bpf_jit_harden") == "2":
                yield Code.HARDENED_BPF(
                    "BPF hardening is on, so the kernel does not let the reconciler read device programs"
                )
        except OSError as error:
            yield Code.CANNOT_REPAIR(f"bpf(2) fails: {reason(error)}")
        finally:
            root.close()


def observer_support(host: Host) -> str:
    """It is loaded to find out, and not attached."""
    try:
        Observer(host.config, host.hierarchies).close()
    except UnreadableError as error:
        return f"none, because {error}; the processes that a loss hurt are inferred"
    return "can work"


async def systemd_support(engine: Engine) -> tuple[str, str]:
    """Returns systemd's version, and a text that says whether prevention can work."""
    preventer = Preventer(engine)
    if not preventer.has_systemd:
        return "not running", "not needed: prevention applies only to systemd, which is not running"
    try:
        version = await preventer.systemd.version()
    except UnreadableError as error:
        return "unknown", f"cannot work: {error}"
    finally:
        preventer.systemd.close()
    notes = ["can work"]
    if not engine.host.config.prevent:
        notes.append("prevention is off in the config")
    if version < NUMERIC_ENTRIES:
        notes.append("each device needs a node in the host's /dev")
    if engine.host.hierarchies[0].version == 1:
        notes.append(
            "on cgroup v1, systemd still denies all devices for a moment each time it rewrites the rules"
        )
    return str(version), "; ".join(notes)


async def runtime_versions(host: Host) -> dict[str, str]:
    found: dict[str, str | None] = {}
    if host.docker.is_running:
        with suppress(UnreadableError):
            found["docker"] = (await host.docker.versions()).get("Engine")
    with suppress(UnreadableError):
        found["runc"] = await host.runtimes.runc("", is_dockers="docker" in found)
    answers = await asyncio.gather(
        *(runtimes.version_of(name, host.config.source_timeout) for name in _PROGRAMS)
    )
    found |= zip(_PROGRAMS, answers, strict=True)
    return {name: version for name, version in found.items() if version}


def cgroup_driver_of(engine: Engine) -> str:
    cgroups = [tracked.cgroup.path for tracked in engine.registry if tracked.cgroup.id]
    drivers = {"systemd" if cgroup.endswith(".scope") else "cgroupfs" for cgroup in cgroups}
    return " and ".join(sorted(drivers)) or "unknown: no OCI container is running"
