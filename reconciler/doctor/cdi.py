"""NVIDIA's CDI specs on this node, and whether what they name is still on the host."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from reconciler.base import children
from reconciler.base.errors import reason
from reconciler.base.text import first_of
from reconciler.base.threads import in_thread
from reconciler.config import Paths
from reconciler.core import nodes
from reconciler.core.findings import Code, Finding
from reconciler.core.inventory import Inventory
from reconciler.core.platforms import Platform
from reconciler.doctor.nodefacts import VERSION, driver_version, small_file
from reconciler.sources.devicenodes import named_by, number_at
from reconciler.sources.host import Host

GENERATED = "nvidia.com/gpu"  # what `nvidia-ctk cdi generate` writes
DEVICE_PLUGIN = "k8s.device-plugin.nvidia.com/gpu"

# That command would destroy a spec of another kind. These write theirs again when they start.
_WRITERS = {
    "k8s.device-plugin.nvidia.com": "the device plugin's pod",
    "management.nvidia.com": "the container toolkit's pod",
    "k8s.gpu.nvidia.com": "the DRA driver's kubelet plugin",
    "k8s.compute-domain.nvidia.com": "the DRA driver's kubelet plugin",
}
_KIND = re.compile(r"""(?:^|[{,])\s{0,80}["']?kind["']?\s*:\s*["']?([\w.-]+/[\w.-]+)""", re.MULTILINE)
_SEEN_IN_A_POD = ("/dev", "/etc", "/run", "/usr")
_MAX_NAMED = 3


def files_in(folders: Iterable[str]) -> list[str]:
    return [path for folder in folders for path in sorted(glob.glob(f"{glob.escape(folder)}/*"))]


def cdi_specs(folders: Iterable[str]) -> dict[str, str]:
    """The text of NVIDIA's CDI specs, by path."""
    files = files_in(folders)
    texts = {path: small_file(path) for path in files if path.endswith((".json", ".yaml", ".yml"))}
    return {path: text for path, text in texts.items() if ".nvidia.com/" in f".{kind_of(text)}"}


def kind_of(text: str) -> str:
    """Uses a pattern and not a parser, so that it also finds the kind of a damaged spec."""
    match = _KIND.search(text)
    return match[1] if match else ""


def has_driver(host: Host) -> bool:
    return host.inventory.loaded or host.platform in (Platform.WSL2, Platform.TEGRA)


async def stale_specs(host: Host) -> list[Finding]:
    """A child does the work, because a spec may name a file system that hangs, and YAML is slow to parse."""
    paths, inventory, found = host.config.paths, host.inventory, []
    specs = await in_thread(partial(cdi_specs, paths.cdi)) if has_driver(host) else {}
    checks = {path: partial(_problems, path, text, paths, inventory) for path, text in specs.items()}
    for path, problems in (await children.run_calls(checks, host.timeout())).items():
        if isinstance(problems, Exception):
            hint = "Look for a hung mount among the spec's paths, or raise source_timeout."
            found.append(Code.NOT_INSPECTED(f"cannot check {path}: {reason(problems)}", hint))
        elif problems:
            hint = _hint(kind_of(specs[path]), path.removeprefix(paths.on_host("")))
            found.append(Code.STALE_CDI_SPEC(f"{path} {first_of(problems, _MAX_NAMED)}", hint))
    return found


def _hint(kind: str, path: str) -> str:
    if kind == GENERATED:
        return Code.STALE_CDI_SPEC.hint.replace("FILE", path)
    if kind.endswith("/claim"):
        return "The DRA driver wrote this spec for one claim. Recreate the pods that use the claim."
    if writer := _WRITERS.get(kind.partition("/")[0]):
        return f"Restart {writer} on this node, so that it writes the spec again. Then recreate the pods."
    return "Write the spec again with the command or program that made it, then recreate the containers."


def _problems(path: str, text: str, paths: Paths, inventory: Inventory) -> list[str]:
    try:
        return _compared(path, text, paths, inventory)
    except Exception as error:  # a spec may have any shape
        return [f"cannot be read ({reason(error).splitlines()[0]})"]


def _compared(path: str, text: str, paths: Paths, inventory: Inventory) -> list[str]:
    import yaml

    # Tabs are valid in JSON but not in YAML, which otherwise reads both.
    spec = yaml.safe_load(text.replace("\t", " ") if path.endswith(".json") else text)
    found, listed = [], set()
    for version in re.findall(rf"lib(?:cuda|nvidia-ml)\.so\.({VERSION})", text):
        if (loaded := driver_version(paths)) and version != loaded:
            found.append(f"is for driver {version} while {loaded} is loaded")
    for entry in (spec, *(spec.get("devices") or ())):
        edits = entry.get("containerEdits") or {}
        device_nodes = {each.get("hostPath") or each["path"]: each for each in edits.get("deviceNodes") or ()}
        own = {node for node in map(nodes.node_at, device_nodes) if node}
        listed |= own
        found += _name_problems(str(entry.get("name", "")), nodes.gpus_among(own), inventory)
        for source, stated in device_nodes.items():
            found += _node_problems(source, stated, paths, inventory)
        files = [("mounts", mount.get("hostPath", "")) for mount in edits.get("mounts") or ()]
        files += [("runs", hook.get("path", "")) for hook in edits.get("hooks") or ()]
        found += [f"{verb} the missing {file}" for verb, file in files if _is_gone(paths, file)]
    if nodes.CONTROL in listed and nodes.UVM not in listed and inventory.device(nodes.UVM):
        found.append("lacks /dev/nvidia-uvm (in its containers nvidia-smi works, but CUDA does not)")
    return list(dict.fromkeys(found))


def _name_problems(name: str, listed: set[nodes.DeviceNode], inventory: Inventory) -> Iterator[str]:
    """Minors can change at a reboot, and a UUID then leads to another GPU."""
    by_uuid = {gpu.uuid: gpu.node for gpu in inventory.gpus}
    if not name.startswith("GPU-") or not by_uuid or "" in by_uuid or inventory.unreadable:
        return
    if not (node := by_uuid.get(name.lower())):
        yield f"names {name} (not a GPU of this node)"
    elif listed and node not in listed:
        yield f"gives {name} the wrong device node (now {nodes.path_of(node)})"


def _node_problems(source: str, stated: Any, paths: Paths, inventory: Inventory) -> Iterator[str]:
    node = nodes.node_at(source)
    device = inventory.device(node) if node else None
    number = stated.get("major"), stated.get("minor") or 0
    if node and nodes.is_gpu(node) and not (inventory.by_minor(node.minor) or inventory.unreadable):
        yield f"lists {source} (not a GPU of this node)"
    elif node in inventory.absent_instances:
        yield f"lists {source} (its MIG instance is gone)"
    # With a type and a major, the runtime needs no node on the host (fillMissingInfo in CDI's library).
    elif not (device and stated.get("type") and number[0]) and _is_gone(paths, source):
        yield f"lists the missing {source}"
    elif (
        number[0] and (now := device.pair if device else number_at(named_by(paths, source))) and now != number
    ):
        yield f"gives {source} the number {number[0]}:{number[1]} (now {now[0]}:{now[1]})"


def _is_gone(paths: Paths, path: str) -> bool:
    """A pod sees only parts of the host, so a path that leads elsewhere is not judged."""
    place = os.path.realpath(named_by(paths, path))
    seen = tuple(f"{os.path.realpath(named_by(paths, top))}/" for top in _SEEN_IN_A_POD)
    is_seen = paths.root == "/" or place.startswith(seen)
    return path.startswith("/") and is_seen and not any(map(os.path.exists, (place, paths.on_host(path))))
