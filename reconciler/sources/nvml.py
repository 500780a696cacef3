"""Queries NVML in a child process, so that a hung driver cannot block us and we hold no GPU open."""

import os

from reconciler.base import children
from reconciler.base.errors import UnreadableError
from reconciler.base.files import Document, followed, parse_json
from reconciler.config import Paths
from reconciler.core.inventory import MigDevice, NvmlFacts

CONTROL_NODE = "/dev/nvidiactl"

_LIBRARY = "libnvidia-ml.so.1"
_ON_TALOS = ("usr/local/glibc/usr/lib", "usr/local/glibc/lib", "usr/local/lib")
_CHILD = os.path.join(os.path.dirname(__file__), "nvml_child.py")


class _Answer(Document):
    error: str = ""
    indices: tuple[tuple[int, int, str], ...] = ()
    mig: tuple[tuple[str, int, int, int, int], ...] = ()
    fabric: tuple[tuple[int, int], ...] = ()


def installed(root: str) -> str:
    """The library under a root, or an empty string."""
    folders = ("usr/lib64", f"usr/lib/{os.uname().machine}-linux-gnu", *_ON_TALOS)
    places = (followed(f"/{folder}/{_LIBRARY}", lambda path: root + path) for folder in folders)
    return next(filter(os.path.exists, places), "")


def library(paths: Paths) -> str:
    """The library to load ahead of pynvml's own search, or an empty string."""
    root = paths.root.rstrip("/")
    return paths.nvml_library or installed(paths.driver_root) or (root and installed(root))


def is_out_of_reach(paths: Paths) -> bool:
    """Whether we run in a pod that cannot open /dev/nvidiactl, which NVML needs."""
    is_in_pod = paths.root != "/" and "KUBERNETES_SERVICE_HOST" in os.environ
    return is_in_pod and not os.access(CONTROL_NODE, os.R_OK | os.W_OK)


async def query(library: str, seconds: float, *, with_fabric: bool = False) -> NvmlFacts:
    try:
        output = await children.python_output([_CHILD, library, *["--fabric"] * with_fabric], seconds)
        answer = parse_json(_Answer, output.rpartition(b"\n")[2].decode(errors="replace"))
    except UnreadableError as error:
        raise UnreadableError(f"NVML: {error}") from error
    if answer.error:
        raise UnreadableError(f"NVML: {answer.error}")
    return NvmlFacts(answer.indices, tuple(MigDevice(*row) for row in answer.mig), answer.fabric)
