"""NVIDIA's CDI specs on this node, and whether those that the operator generates are out of date."""

import glob
import re
from collections.abc import Iterator
from typing import Any

from reconciler.base.errors import reason
from reconciler.config import Paths
from reconciler.core import ids, nodes
from reconciler.core.findings import Code, Finding
from reconciler.core.inventory import Inventory
from reconciler.doctor.nodefacts import VERSION, driver_version, small_file

# What `nvidia-ctk cdi generate` writes. The device plugin, the DRA driver and the GPU Operator keep specs
# of other kinds, which that command would destroy.
GENERATED = "nvidia.com/gpu"
DEVICE_PLUGIN = "k8s.device-plugin.nvidia.com/gpu"

_KIND = re.compile(r"""(?:^|[{,])\s{0,80}["']?kind["']?\s*:\s*["']?([\w.-]+/[\w.-]+)""", re.MULTILINE)
_BY_INDEX = re.compile(r"gpu-[0-9]{1,3}(-|$)")  # a UUID has eight digits there


def cdi_specs(paths: Paths) -> dict[str, str]:
    """The text of NVIDIA's CDI specs, by path."""
    files = [path for folder in paths.cdi for path in sorted(glob.glob(f"{glob.escape(folder)}/*"))]
    texts = {path: small_file(path) for path in files if path.endswith((".json", ".yaml", ".yml"))}
    return {path: text for path, text in texts.items() if "nvidia.com/" in text}


def kind_of(text: str) -> str:
    """Uses a pattern and not a parser, so that it also finds the kind of a damaged spec."""
    match = _KIND.search(text)
    return match[1] if match else ""


def stale_specs(paths: Paths, inventory: Inventory) -> Iterator[Finding]:
    import yaml

    for path, text in cdi_specs(paths).items():
        if kind_of(text) != GENERATED:
            continue
        try:
            # Tabs are valid in JSON but not in YAML, which otherwise reads both.
            spec = yaml.safe_load(text.replace("\t", " ") if path.endswith(".json") else text)
            problem = next(_problems(spec, text, driver_version(paths), inventory), None)
        except (yaml.YAMLError, RecursionError, ValueError, TypeError, AttributeError) as error:
            problem = f"cannot be read ({reason(error).splitlines()[0]})"
        if problem:
            hint = Code.STALE_CDI_SPEC.hint.replace("FILE", path)
            yield Code.STALE_CDI_SPEC(f"{path} {problem}", hint)


def _problems(spec: Any, text: str, version: str | None, inventory: Inventory) -> Iterator[str]:
    uuids = [gpu.uuid for gpu in inventory.gpus]
    found = set()
    for entry in (spec, *(spec.get("devices") or ())):
        name = ids.normal(str(entry.get("name", "")))
        if name.startswith("gpu-") and not _BY_INDEX.match(name) and all(uuids) and name not in uuids:
            yield f"names {entry['name']}, which is not a GPU of this node"
        for listed in (entry.get("containerEdits") or {}).get("deviceNodes") or ():
            node = nodes.node_at(listed.get("path", ""))
            found.add(node)
            device = inventory.device(node) if node else None
            if node and nodes.is_gpu(node) and not inventory.by_minor(node.minor):
                yield f"lists {listed['path']}, which is not a GPU of this node"
            elif device and listed.get("major") not in (None, 0, device.major):
                yield f"gives {device.path} major {listed['major']}, but it now has {device.major}"
    for listed in re.findall(rf"lib(?:cuda|nvidia-ml)\.so\.({VERSION})", text):
        if version and listed != version:
            yield f"is for driver {listed}, but {version} is loaded"
    if nodes.CONTROL in found and nodes.UVM not in found and inventory.device(nodes.UVM):
        yield "lacks /dev/nvidia-uvm: in its containers nvidia-smi works, but CUDA does not"
