"""Other faults with the same symptoms as a rewritten device cgroup."""

import os
import re
from collections.abc import Iterator, Sequence

from reconciler.base.errors import UnreadableError
from reconciler.config import Config, Paths, Patterns
from reconciler.core import ids
from reconciler.core.devices import Driver
from reconciler.core.findings import Code, Finding
from reconciler.core.inventory import Inventory
from reconciler.core.platforms import DXG, Platform
from reconciler.doctor.fabric import fabric_faults
from reconciler.doctor.inside import look_inside
from reconciler.doctor.nodefacts import VERSION, driver_version, has_uvm, small_file
from reconciler.entitlement import diagnosis
from reconciler.entitlement.spec import asked_of_hook
from reconciler.reconcile import names
from reconciler.reconcile.state import ContainerState
from reconciler.sources import nvml
from reconciler.sources.host import Host
from reconciler.sources.toolkit import read_toolkit

MAX_NOTES = 16  # for each key: a config that a fleet shares may list thousands of names


def never_hooked(state: ContainerState) -> Iterator[Finding]:
    """Reports a container that asks for GPUs but has no NVIDIA hook.

    The daemon does not report this, because a CUDA image asks for GPUs even when it is run without any.
    """
    container = state.container
    if not container or container.sandbox or container.spec.hook or state.entitlement.doubt:
        return
    has_gpu = state.entitlement.source or any(node.path == DXG for node in container.spec.nodes)
    if not has_gpu and set(asked_of_hook(container)) - {ids.NONE}:
        message = (
            f"{container.label}: the container asks for GPUs, but its OCI spec has neither NVIDIA's hook "
            "nor any GPU device node"
        )
        yield Code.HOOK_NEVER_RAN(message, diagnosis.how_to_ask(container))._replace(container=container.id)


async def in_containers(
    host: Host, states: Sequence[ContainerState], pid: int | None = None
) -> list[Finding]:
    """`pid` is a process that the operator has named."""
    if not host.inventory.loaded and host.platform != Platform.WSL2:
        return []
    return [
        *(found for state in states for found in never_hooked(state)),
        *await look_inside(host, states, pid),
    ]


async def on_node(host: Host) -> list[Finding]:
    paths, inventory = host.config.paths, host.inventory
    found = [*_toolkit(paths), *_selinux(host)]
    if inventory.loaded and host.platform != Platform.TEGRA:  # Tegra loads that driver only for its display
        found += _uvm(paths, inventory)
    if inventory.loaded:
        found += await of_driver(host)
    return found


def _toolkit(paths: Paths) -> Iterator[Finding]:
    try:
        if read_toolkit(paths).no_cgroups:
            yield Code.NO_CGROUPS(
                f"{paths.toolkit_config} sets no-cgroups, so NVIDIA's hook does not grant containers access "
                "to their GPUs"
            )
    except UnreadableError as error:
        yield Code.SOURCE_DOWN(str(error))


def _selinux(host: Host) -> Iterator[Finding]:
    folder = host.config.paths.on_host("/sys/fs/selinux")
    if small_file(f"{folder}/enforce") != "1":
        return
    fixes = {}
    if not small_file(f"{folder}/booleans/container_use_devices").startswith("1"):
        fixes["deny a GPU that the cgroup allows"] = "run `setsebool -P container_use_devices on`"
    if any(each.version == 2 for each in host.hierarchies):
        fixes["hide a device program"] = "allow `bpf prog_run` for the reconciler's SELinux domain"
    if fixes:
        yield Code.SELINUX(
            f"SELinux is enforcing: it can {', or '.join(fixes)}",
            f"If `ausearch -m avc` shows denials, {', or '.join(fixes.values())}.",
        )


def _uvm(paths: Paths, inventory: Inventory) -> Iterator[Finding]:
    if Driver.UVM not in inventory.majors:
        yield Code.MISSING_UVM("the nvidia-uvm module is not loaded: nvidia-smi works, but CUDA does not")
    elif not has_uvm(paths, inventory):
        yield Code.MISSING_UVM("/dev/nvidia-uvm does not exist: nvidia-smi works, but CUDA does not")


async def of_driver(host: Host) -> list[Finding]:
    paths, facts = host.config.paths, None
    module, library = driver_version(paths), _library_version(paths)
    if module and library and module != library:
        return [Code.DRIVER_MISMATCH(f"the loaded driver is {module}, but the NVML library is {library}")]
    try:
        facts = await nvml.query(nvml.library(paths), host.config.source_timeout, with_fabric=True)
    except UnreadableError as error:
        if "mismatch" in str(error).lower():
            return [Code.DRIVER_MISMATCH(str(error))]
    return list(fabric_faults(paths, host.platform, facts))


def _library_version(paths: Paths) -> str | None:
    library = nvml.library(paths) or nvml.installed("")
    match = re.search(rf"\.so\.({VERSION})$", os.path.realpath(library)) if library else None
    return match[1] if match else None


def unmatched_patterns(
    config: Config, states: Sequence[ContainerState], *, has_names: bool
) -> Iterator[Finding]:
    """`has_names` says that Docker named every container. Without that, `exclude` is not checked."""
    containers = [container for state in states if (container := state.container)]
    known = [name for c in containers for name in (c.name, c.id, c.cgroup, c.label, names.pod_of(c)) if name]
    unused = [p for p in config.exclude if has_names and Patterns([p]).first_match(known) is None]
    for pattern in unused[:MAX_NOTES]:
        hint = names.did_you_mean(pattern.strip("*"), containers) + Code.UNMATCHED_PATTERN.hint
        yield Code.UNMATCHED_PATTERN(f"the exclude pattern {pattern!r} matches no running container", hint)
    if more := unused[MAX_NOTES:]:
        yield Code.UNMATCHED_PATTERN(
            f"`exclude` has {len(more)} more patterns that match no running container"
        )

    unused = [rule.match for rule in config.cgroups if not any(rule.matches(s.cgroup.path) for s in states)]
    hint = f"{Code.UNMATCHED_PATTERN.hint} A * stands for one level of the cgroup tree."
    for match in unused[:MAX_NOTES]:
        yield Code.UNMATCHED_PATTERN(f"the [[cgroups]] entry {match!r} matches no cgroup", hint)
    if more := unused[MAX_NOTES:]:
        yield Code.UNMATCHED_PATTERN(f"[[cgroups]] has {len(more)} more entries that match no cgroup", hint)
