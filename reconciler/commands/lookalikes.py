"""Other faults with the same symptoms as a rewritten device cgroup."""

import glob
import os
import re
from collections.abc import Iterator
from typing import Any

from reconciler.base.errors import UnreadableError, reason
from reconciler.base.files import MIB, read_text
from reconciler.config import Paths
from reconciler.core import ids, nodes
from reconciler.core.devices import Driver
from reconciler.core.findings import Code, Finding
from reconciler.core.inventory import Inventory
from reconciler.core.requests import asked_of_hook
from reconciler.reconcile.state import ContainerState
from reconciler.sources.host import Host
from reconciler.sources.nvidia import hostnodes, nvml
from reconciler.sources.nvidia.toolkit import read_toolkit

_VERSION = r"[0-9]{3,}\.[0-9]+(?:\.[0-9]+)?"


def small_file(path: str) -> str:
    try:
        return read_text(path, MIB).strip()
    except (OSError, UnreadableError):
        return ""


def driver_version(paths: Paths) -> str | None:
    match = re.search(_VERSION, small_file(f"{paths.proc}/driver/nvidia/version").partition("\n")[0])
    return match[0] if match else None


def never_hooked(state: ContainerState) -> Iterator[Finding]:
    """A CUDA image asks for GPUs even when it is run without any, so the daemon does not raise this."""
    container = state.container
    if not container or container.sandbox or container.spec.hook or state.entitlement.doubt:
        return
    if not state.entitlement.source and set(asked_of_hook(container)) - {ids.NONE}:
        message = (
            f"{container.label}: it asks for GPUs, but its OCI spec has neither NVIDIA's hook nor their nodes"
        )
        yield Code.HOOK_NEVER_RAN(message)._replace(container=container.id)


async def on_node(host: Host) -> list[Finding]:
    paths, inventory = host.config.paths, host.inventory
    found = [*_toolkit(paths)]
    if small_file(paths.on_host("/sys/fs/selinux/enforce")) == "1":
        found.append(
            Code.SELINUX("SELinux is enforcing: it can deny a GPU that the cgroup allows, or hide a program")
        )
    if inventory.loaded:
        found += [*_uvm(paths, inventory), *_cdi(paths, inventory), *await _mismatch(host)]
    return found


def _toolkit(paths: Paths) -> Iterator[Finding]:
    try:
        if read_toolkit(paths).no_cgroups:
            yield Code.NO_CGROUPS(
                f"{paths.toolkit_config} sets no-cgroups, so the hook grants no container its GPUs"
            )
    except UnreadableError as error:
        yield Code.SOURCE_DOWN(str(error))


def _uvm(paths: Paths, inventory: Inventory) -> Iterator[Finding]:
    if Driver.UVM not in inventory.majors:
        yield Code.MISSING_UVM("the nvidia-uvm module is not loaded: nvidia-smi works, but CUDA does not")
    elif not any(hostnodes.number_at(hostnodes.place(dev, nodes.UVM)) for dev in paths.dev_directories):
        yield Code.MISSING_UVM("/dev/nvidia-uvm does not exist: nvidia-smi works, but CUDA does not")


async def _mismatch(host: Host) -> list[Finding]:
    paths = host.config.paths
    module, library = driver_version(paths), _library_version(paths)
    if module and library and module != library:
        return [Code.DRIVER_MISMATCH(f"the loaded driver is {module}, but the NVML library is {library}")]
    try:
        await nvml.query(nvml.library(paths), host.config.source_timeout)
    except UnreadableError as error:
        if "mismatch" in str(error).lower():
            return [Code.DRIVER_MISMATCH(str(error))]
    return []


def _library_version(paths: Paths) -> str | None:
    library = nvml.library(paths) or nvml.installed("")
    match = re.search(rf"\.so\.({_VERSION})$", os.path.realpath(library)) if library else None
    return match[1] if match else None


def cdi_specs(paths: Paths) -> dict[str, str]:
    """The text of NVIDIA's CDI specs, by path."""
    files = [path for folder in paths.cdi for path in sorted(glob.glob(f"{glob.escape(folder)}/*"))]
    texts = {path: small_file(path) for path in files if path.endswith((".json", ".yaml", ".yml"))}
    return {path: text for path, text in texts.items() if "nvidia.com/" in text}


def _cdi(paths: Paths, inventory: Inventory) -> Iterator[Finding]:
    import yaml

    for path, text in cdi_specs(paths).items():
        try:
            # Tabs are valid in JSON but not in YAML, which otherwise reads both.
            spec = yaml.safe_load(text.replace("\t", " ") if path.endswith(".json") else text)
            problem = next(_cdi_problems(spec, text, driver_version(paths), inventory), None)
        except (yaml.YAMLError, RecursionError, ValueError, TypeError, AttributeError) as error:
            problem = f"cannot be read ({reason(error).splitlines()[0]})"
        if problem:
            hint = Code.STALE_CDI_SPEC.hint.replace("FILE", path)
            yield Code.STALE_CDI_SPEC(f"{path} {problem}", hint)


def _cdi_problems(spec: Any, text: str, version: str | None, inventory: Inventory) -> Iterator[str]:
    for entry in (spec, *(spec.get("devices") or ())):
        name = ids.normal(str(entry.get("name", "")))
        uuids = [gpu.uuid for gpu in inventory.gpus]
        if name.startswith("gpu-") and all(uuids) and name not in uuids:
            yield f"names {entry['name']}, which is no GPU of this node"
        for listed in (entry.get("containerEdits") or {}).get("deviceNodes") or ():
            node = nodes.node_at(listed.get("path", ""))
            device = inventory.device(node) if node else None
            if node and nodes.is_gpu(node) and not inventory.by_minor(node.minor):
                yield f"lists {listed['path']}, which is no GPU of this node"
            elif device and listed.get("major") not in (None, 0, device.major):
                yield f"gives {device.path} major {listed['major']}, but it now has {device.major}"
    for listed in re.findall(rf"lib(?:cuda|nvidia-ml)\.so\.({_VERSION})", text):
        if version and listed != version:
            yield f"is for driver {listed}, but {version} is loaded"
