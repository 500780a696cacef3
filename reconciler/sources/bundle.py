"""OCI bundles: where each runtime keeps them, and what their config.json says."""

import glob
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from reconciler.base import clock
from reconciler.base.errors import UnreadableError, reason
from reconciler.base.files import MIB, Document, Items, parse_json, read_bytes, read_text
from reconciler.config import Paths
from reconciler.core.container import (
    OPT_OUT,
    RESTART,
    RESTART_VARIABLE,
    Process,
    Spec,
    SpecMount,
    SpecNode,
    as_flag,
)
from reconciler.core.devices import ANY, BLOCK, CHAR, Rule, access_bits
from reconciler.entitlement.spec import SWARM_PREFIX
from reconciler.sources import pods, process
from reconciler.sources.checkpoint import listed_by_mount

LIMIT = 16 * MIB

_CONTAINERD_STATE = (
    "/run/containerd",
    "/run/docker/containerd/daemon",
    "/run/docker/libcontainerd/containerd",  # Flatcar before 2021
    "/run/snap.docker/containerd/daemon",
    "/run/k3s/containerd",  # RKE2 too
    "/run/k0s/containerd",
    "/var/snap/microk8s/common/run/containerd",
)
_LAYOUTS = (
    *(f"{state}/io.containerd.runtime.v[12].*/*/{{id}}" for state in _CONTAINERD_STATE),
    "/run/containers/storage/*-containers/{id}/userdata",
    "/var/lib/containers/storage/*-containers/{id}/userdata",
)

_HOOKS = ("nvidia-container-runtime-hook", "nvidia-container-toolkit")
CLI = "nvidia-container-cli"  # `ctr --gpus` runs it through containerd, without NVIDIA's hook
_HOOK_STAGES = ("prestart", "createRuntime")
_VARIABLES = ("NVIDIA_VISIBLE_DEVICES", "NVIDIA_IMEX_", "NVIDIA_MIG_", "NVIDIA_REQUIRE_CUDA", "CUDA_VERSION")
_CAPABILITIES, _LIBRARY_PATH = "NVIDIA_DRIVER_CAPABILITIES", "LD_LIBRARY_PATH"
CUDA_DEVICES = "CUDA_VISIBLE_DEVICES"
_SINGLE_VALUES = (_CAPABILITIES, _LIBRARY_PATH, CUDA_DEVICES, RESTART_VARIABLE)
_PREFIXES_READ = (*_VARIABLES, SWARM_PREFIX, *(f"{name}=" for name in _SINGLE_VALUES))
_DRIVER_CAPABILITIES = ("all", "compat32", "compute", "display", "graphics", "ngx", "utility", "video")
_MAX_VALUE_LENGTH = 4096
# Matches device nodes, but not the dozens of driver libraries and programs that CDI mounts.
_NODE_PATH = re.compile(r"(^|/)(dev/nvidia[^/]*|nvidia([0-9]+|ctl|-uvm|-modeset|-cap)|dri\b|gdrdrv)")
SUBGROUP = "run.oci.systemd.subgroup"
NERDCTL_NAME = "nerdctl/name"
PODMAN_PRIVILEGED = "io.podman.annotations.privileged"
_ANNOTATIONS = pods.KEYS | {OPT_OUT, RESTART, SUBGROUP, NERDCTL_NAME, PODMAN_PRIVILEGED}

_Strings = Items[str] | None


class _Capabilities(Document):
    bounding: _Strings = None


class _Process(Document):
    env: _Strings = None
    capabilities: _Capabilities | None = None


class _Mount(Document):
    destination: str
    source: str = ""


class _Hook(Document):
    path: str
    args: _Strings = None

    @property
    def is_nvidias(self) -> bool:
        return self.path.endswith((*_HOOKS, CLI)) or any(word.endswith(CLI) for word in self.args or ())

    @property
    def options(self) -> tuple[str, ...]:
        """The arguments that determine which settings the hook ran with."""
        words = " ".join((self.path, *(self.args or ()))).replace("-config ", "-config=").split()
        words = [CLI if word.endswith(CLI) else word for word in words]
        kept = (CLI, "--no-cgroups", "-config=", "--config=")
        return tuple(dict.fromkeys(word for word in words if word.startswith(kept)))


class _Device(Document):
    """A node in linux.devices, or a rule in linux.resources.devices."""

    path: str = ""
    allow: bool = False
    type: str | None = None
    major: int | None = None
    minor: int | None = None
    access: str | None = None


class _Resources(Document):
    devices: Items[_Device] | None = None


class _Linux(_Resources):
    cgroupsPath: str = ""
    resources: _Resources | None = None


class _Config(Document):
    process: _Process | None = None
    mounts: Items[_Mount] | None = None
    hooks: dict[str, Items[_Hook] | None] | None = None
    annotations: dict[str, str] | None = None
    linux: _Linux


class PidFile(NamedTuple):
    """The runtime writes it once its hooks have run, and it stays after the process has ended."""

    pid: int
    written_at: float  # Unix time

    def process(self, proc: str, members: Callable[[], Collection[int]]) -> Process | None:
        """The container's first process, if that still runs. `members` lists those in its cgroup."""
        found = process.read(proc, self.pid)
        # A process that has been given the same PID since is younger than the file.
        is_older = found and clock.booted_at() + found.started_at <= self.written_at + clock.FILE_LAG
        return found if found and (is_older or self.pid in members()) else None


def pid_file(directory: str) -> PidFile | None:
    in_run = directory.replace("/var/lib/containers/", "/run/containers/")  # where Podman keeps it
    for path in (f"{directory}/init.pid", f"{directory}/pidfile", f"{in_run}/pidfile"):
        with suppress(OSError, UnreadableError, ValueError):
            return PidFile(int(read_bytes(path, MIB)), os.stat(path).st_mtime)
    return None


class Bundle(NamedTuple):
    directory: str
    spec: Spec

    def runtime_binary(self) -> str:
        """The OCI runtime that containerd was told to use, or "" for its default."""
        try:
            return read_text(f"{self.directory}/runtime", MIB).strip()
        except (OSError, UnreadableError):
            return ""


class Bundles:
    """Finds a container's bundle by its id."""

    def __init__(self, paths: Paths) -> None:
        self._layouts = [*paths.bundles, *(glob.escape(paths.on_host("")) + layout for layout in _LAYOUTS)]
        self._locations: list[tuple[str, str]] = []

    @property
    def patterns(self) -> list[str]:
        """Globs that match the directory that a runtime makes for each container."""
        return [layout.partition("{id}")[0] + "*" for layout in self._layouts]

    def refresh(self) -> bool:
        halves = [layout.split("{id}", 1) for layout in self._layouts]
        locations = [(found, tail) for head, tail in halves for found in sorted(glob.glob(head))]
        changed, self._locations = locations != self._locations, locations
        return changed

    def find(self, container_id: str) -> Iterator[Bundle]:
        """Yields every bundle with that id. A user of one runtime can reuse an id from another."""
        found, locations = False, self._locations
        for head, tail in locations:
            if bundle := read(head + container_id + tail):
                found = True
                yield bundle
        # Another thread may have refreshed the locations meanwhile.
        if not found and (self.refresh() or self._locations != locations):
            yield from self.find(container_id)

    def has(self, container_id: str) -> bool:
        """Whether the bundle exists. Only the locations found by the last `refresh` are searched."""
        return any(os.path.isdir(head + container_id + tail) for head, tail in self._locations)

    def directories(self) -> dict[str, str]:
        """Maps each bundle's directory to its id.

        Names that start with a dot are skipped: containerd renames a bundle that way before removing it.
        """
        found: dict[str, str] = {}
        for head, tail in self._locations:
            with suppress(OSError), os.scandir(head) as entries:
                names = (entry.name for entry in entries if entry.is_dir())
                found |= {head + name + tail: name for name in names if not name.startswith(".")}
        return found


def read(directory: str) -> Bundle | None:
    try:
        return Bundle(directory, parse(read_text(f"{directory}/config.json", LIMIT)))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, UnreadableError) as error:
        raise UnreadableError(f"cannot read {directory}/config.json: {reason(error)}") from error


def parse(text: str) -> Spec:
    config = parse_json(_Config, text)
    first = config.process or _Process.model_construct()
    mounts = config.mounts or ()
    stages = config.hooks or {}
    hook = next((each for stage in _HOOK_STAGES for each in stages.get(stage) or () if each.is_nvidias), None)
    rules = (config.linux.resources and config.linux.resources.devices) or ()
    env = dict(entry.partition("=")[::2] for entry in first.env or () if entry.startswith(_PREFIXES_READ))
    capabilities, library_path = (
        env.pop(name, "")[:_MAX_VALUE_LENGTH] for name in (_CAPABILITIES, _LIBRARY_PATH)
    )
    restart_variable = as_flag(env.pop(RESTART_VARIABLE, ""))
    cuda_devices = env.pop(CUDA_DEVICES, None)
    return Spec(
        cgroups_path=config.linux.cgroupsPath,
        annotations={key: value for key, value in (config.annotations or {}).items() if key in _ANNOTATIONS},
        env=env,
        hook=hook.path if hook else "",
        hook_options=hook.options if hook else (),
        other_hook=any(
            each is not hook
            for stage in (*_HOOK_STAGES, "createContainer")
            for each in stages.get(stage) or ()
        ),
        nodes=tuple(
            SpecNode(node.path, node.major or 0, node.minor or 0)
            for node in config.linux.devices or ()
            if node.type in ("c", "u")
            and 0 < (node.major or 0) < 1 << 12
            and 0 <= (node.minor or 0) < 1 << 20
        ),
        rules=tuple(map(_rule, rules)),
        node_mounts=_node_mounts(mounts),
        listed_by_mount=tuple(
            device_id
            for mount in mounts
            if mount.source == "/dev/null"  # a pod cannot mount this without a hostPath volume
            for device_id in listed_by_mount(mount.destination)
        ),
        sys_admin="CAP_SYS_ADMIN" in ((first.capabilities and first.capabilities.bounding) or ()),
        restart_variable=restart_variable,
        driver_capabilities=_driver_capabilities(capabilities, hook),
        library_path=library_path,
        cuda_devices=cuda_devices and cuda_devices[:_MAX_VALUE_LENGTH],
    )


def _driver_capabilities(variable: str, hook: _Hook | None) -> tuple[str, ...]:
    """If the engine runs nvidia-container-cli directly, its flags count and the variable does not."""
    if hook and CLI in hook.options:
        words = [word.removeprefix("--") for word in hook.args or ()]
    else:
        words = [word.strip() for word in variable.split(",")]
    return tuple(name for name in _DRIVER_CAPABILITIES if name in words)


def _rule(listed: _Device) -> tuple[bool, Rule]:
    kind = {None: ANY, "": ANY, "a": ANY, "c": CHAR, "u": CHAR}.get(listed.type, BLOCK)
    major, minor = (
        ANY if number is None or number < 0 else number for number in (listed.major, listed.minor)
    )
    return listed.allow, Rule(
        kind, major, minor, access_bits(listed.access or ("" if listed.allow else "rwm"))
    )


def _node_mounts(mounts: Sequence[_Mount]) -> tuple[SpecMount, ...]:
    return tuple(
        SpecMount(_absolute(mount.source), _absolute(mount.destination))
        for mount in mounts
        if mount.source.startswith("/dev") or _may_be_node(mount.destination) or _may_be_node(mount.source)
    )


def _may_be_node(path: str) -> bool:
    return ("nvidia" in path or "dri" in path or "gdrdrv" in path) and bool(_NODE_PATH.search(path))


def _absolute(path: str) -> str:
    return os.path.normpath("/" + path.lstrip("/"))


def places(cgroups_path: str, cgroup: str, *, exactly: bool) -> bool:
    """Whether a spec's linux.cgroupsPath puts its container in this cgroup."""
    if cgroup == cgroup_named(cgroups_path):
        return True
    if exactly or cgroups_path.startswith("/"):
        return False
    # A relative or missing path starts from the runtime's own cgroup, which nothing records.
    return not cgroups_path or cgroup.endswith("/" + os.path.normpath(cgroups_path))


def cgroup_named(cgroups_path: str) -> str | None:
    """The cgroup for an absolute path, or for the systemd driver's `SLICE:PREFIX:NAME`. Otherwise None."""
    if cgroups_path.startswith("/"):
        return os.path.normpath(cgroups_path)
    parts = cgroups_path.split(":")
    if len(parts) != 3:
        return None
    slice_name, prefix, name = parts
    words = [] if slice_name == "-.slice" else (slice_name or "system").removesuffix(".slice").split("-")
    slices = "".join(f"/{'-'.join(words[: count + 1])}.slice" for count in range(len(words)))
    return f"{slices}/{prefix}-{name}.scope"


def is_slice(cgroup: str) -> bool:
    """A slice has only slices above it. Elsewhere the suffix may be part of a container's id."""
    return all(name.endswith(".slice") for name in cgroup.split("/") if name)
