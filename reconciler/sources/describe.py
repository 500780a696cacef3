"""Builds a Container from a cgroup: checks that it is running, finds its bundle and verifies its labels."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import inf
from typing import NamedTuple

from reconciler.base import clock
from reconciler.base.errors import GoneError, UnreadableError
from reconciler.base.files import modified_at
from reconciler.base.text import first_of
from reconciler.cgroup import v2
from reconciler.cgroup.directory import Directory
from reconciler.cgroup.hierarchy import Hierarchy
from reconciler.config import Paths
from reconciler.core import nodes
from reconciler.core.actual import MAX_CHILDREN
from reconciler.core.devices import Device
from reconciler.core.findings import Code, Finding
from reconciler.core.model import (
    OPT_OUT,
    ROOTLESS,
    Container,
    DockerFacts,
    Injection,
    Manager,
    Spec,
    Toolkit,
    short_id,
)
from reconciler.sources import (
    bundle,
    descriptors,
    managers,
    podman,
    pods,
    process,
    rootless,
    runcs,
    unitfiles,
)
from reconciler.sources.bundle import Bundle, Bundles
from reconciler.sources.containernodes import read_nodes
from reconciler.sources.managers import Workload
from reconciler.sources.mountinfo import mounted_nodes, raise_unless_exiting, read_injection
from reconciler.sources.nvidia.toolkit import toolkit_of
from reconciler.sources.process import Process
from reconciler.sources.tree import Site

_PIDS_SEARCHED = 256
_PATHS_SEARCHED = 1024
_LONGEST_SETUP = 120.0  # seconds from the writing of a bundle until its container runs
_DOCKERS_NAMESPACE = re.compile(r"/moby(-[0-9]+\.[0-9]+)?/")  # the suffix is for userns-remap
_MAX_NAMED = 8
_RUNTIME_BY_PREFIX = {"docker": "docker", "crio": "cri-o", "libpod": "podman", "libpod-payload": "podman"}


class Description(NamedTuple):
    """A running container, as its bundle, its mounts and its first process describe it."""

    container: Container
    init: Process | None = None
    subgroup: str = ""  # crun runs the processes in a child cgroup
    runtime_binary: str = ""
    problem: Finding | None = None
    created: int = 0  # when the runtime had set up the device filter, in nanoseconds since boot
    manager: Manager | None = None  # what runs it, if no OCI runtime does
    lxc_name: str = ""  # set if LXC's monitor process manages its device rules
    oci_runtime: str = ""  # "runc" or "crun", if we can tell
    booted_at: float | None = None  # the Unix time of the boot, by the clock as it was set at its start
    doubt: Finding | None = None  # about its processes in v2 child cgroups

    @property
    def is_cruns(self) -> bool:
        """Only crun runs the processes in a child cgroup, but a container may also move them to one."""
        return self.oci_runtime == "crun" if self.oci_runtime else bool(self.subgroup)

    @property
    def has_bundle(self) -> bool:
        return bool(self.init) and not (self.problem or self.manager) and self.container.runtime != ROOTLESS

    @property
    def may_have_devices(self) -> bool:
        container = self.container
        return bool(container.injection.has_mounts or container.spec.hook or container.spec.nodes)


class Describer:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self.bundles = Bundles(paths)
        self._podman_names = podman.Names()

    def describe(
        self, site: Site, directory: Directory, *, settled: bool, hierarchies: Sequence[Hierarchy] = ()
    ) -> Description | None:
        """Returns None if the container is not running, or if the cgroup only looks like a container.

        `settled` means that a configured cgroup is old enough to be checked even though it is empty.
        """
        if site.user:
            return self._rootless(site, directory)
        if self.is_lookalike(site):
            return None
        pids = directory.pids()
        if not pids and not site.nested and directory.is_crowded():
            crowded = Code.TOO_MANY_CGROUPS(
                f"none of the container's first {MAX_CHILDREN} cgroups holds a process"
            )
            return Description(Container(site.key, site.cgroup, "unknown", name_of(site)), problem=crowded)
        if site.bundle:
            return self._from_unmatched_bundle(site, directory, pids, hierarchies)
        lxc_name = managers.lxc_name(hierarchies, site.workload, site.cgroup) if site.workload else ""
        if site.workload and (site.manager or lxc_name):
            return self._from_manager(site, site.workload, directory, pids, lxc_name)
        init = process.oldest(self._paths.proc, pids[:_PIDS_SEARCHED])
        lists = unitfiles.first_lists(self._paths, site.cgroup, Spec(), None) if site.rule else ()
        configured = Container(site.key, site.cgroup, "config", site.cgroup, unit_lists=lists)
        may_be_running = bool(pids) and not (init and init.is_runtime)
        if not site.id:
            return Description(configured) if may_be_running or (site.rule and settled and not pids) else None
        # This saves reading the bundle at each look while the runtime is at work.
        if not (pids or settled) or (init and init.is_runtime and not init.has_executed):
            return None

        bare = Container(site.id, site.cgroup, _RUNTIME_BY_PREFIX.get(site.prefix, "unknown"), site.id[:12])
        try:
            candidates = list(self.bundles.find(site.id))
            for found in candidates:
                if bundle.places(found.spec.cgroups_path, site.cgroup, exactly=site.nested):
                    return self._from_bundle(site, directory, found, pids, init, hierarchies)
        except UnreadableError as error:
            problem = Code.UNDESCRIBED(str(error))
            return Description(bare, init, problem=problem) if may_be_running and not site.nested else None
        if not may_be_running:
            return None
        if site.rule:
            return Description(configured)
        # A Podman pod's cgroup has an id too, but no process of its own.
        if site.nested or not (directory.pids_in(".") or directory.pids_in("container")):
            return None
        why = (
            "the OCI bundle with the container's id is for another cgroup"
            if candidates
            else "no OCI bundle has the container's id"
        )
        return Description(bare, init, problem=Code.NO_BUNDLE(why))

    def _from_manager(
        self, site: Site, workload: Workload, directory: Directory, pids: list[int], lxc_name: str
    ) -> Description | None:
        if not (running := managers.describe(self._paths, workload, directory, pids)):
            return None
        container, init = running
        subgroup = managers.inner_cgroup(workload, site.cgroup)
        if site.rule:
            configured = Container(site.key, site.cgroup, "config", site.cgroup)
            return Description(configured, subgroup=subgroup, lxc_name=lxc_name)
        created = int(init.started_by * 1e9) if init else 0
        return Description(
            container, init, subgroup, created=created, manager=workload.manager, lxc_name=lxc_name
        )

    def _rootless(self, site: Site, directory: Directory) -> Description | None:
        try:
            found = rootless.describe(self._paths, site, directory)
        except UnreadableError as error:
            return Description(rootless.bare(site), problem=Code.UNDESCRIBED(str(error)))
        if not found:
            return None
        container, init = found
        return Description(container, init, created=int(init.started_by * 1e9))

    def is_lookalike(self, site: Site) -> bool:
        """Whether the cgroup is inside a container, and only its name suggests a nested container."""
        return site.nested and not (site.rule or site.bundle or self.bundles.has(site.id))

    def _from_unmatched_bundle(
        self, site: Site, directory: Directory, pids: list[int], hierarchies: Sequence[Hierarchy]
    ) -> Description | None:
        """Ids and paths are reused, so only the pid file can say that the container runs."""
        try:
            found = bundle.read(site.bundle)
            if not found or not bundle.places(found.spec.cgroups_path, site.cgroup, exactly=True):
                return None
            return self._from_bundle(site, directory, found, pids, None, hierarchies)
        except UnreadableError as error:
            bare = Container(site.id, site.cgroup, "unknown", name_of(site))
            return Description(bare, problem=Code.UNDESCRIBED(str(error))) if pids else None

    def _from_bundle(
        self,
        site: Site,
        directory: Directory,
        found: Bundle,
        pids: list[int],
        oldest: Process | None,
        hierarchies: Sequence[Hierarchy],
    ) -> Description | None:
        """`oldest` stands in for the first process, if the pid file does not name one that runs."""
        if 0 in pids:
            raise UnreadableError(
                "the container's processes are not visible in the reconciler's PID namespace; "
                "run the reconciler in the host's PID namespace"
            )
        pid_file = bundle.pid_file(found.directory)
        if not (init := pid_file and pid_file.process(self._paths.proc, lambda: pids)):
            if not oldest or oldest.is_runtime or (pid_file and site.nested):
                return None
            init = oldest
        created_at = pid_file and pid_file.written_at
        spec_written_at = modified_at(f"{found.directory}/config.json") or 0
        spec, is_dockers = found.spec, _DOCKERS_NAMESPACE.search(found.directory) and not site.bundle
        runtime = _RUNTIME_BY_PREFIX.get(site.prefix) or ("docker" if is_dockers else "containerd")
        name, name_error = spec.annotations.get(bundle.NERDCTL_NAME), ""
        if runtime == "podman":
            name, name_error = self._podman_names.find(found, site.id)
            has_user_namespace = process.has_user_namespace(self._paths.proc, init.pid)
            created_at = created_at or podman.created_at(self._paths, site.id)
            spec = podman.spec_of(found, created_at, has_user_namespace=has_user_namespace)
        container = Container(site.id, site.cgroup, runtime, name or name_of(site), spec)
        try:
            # The spec is written before the hook runs, but Podman writes it again at an update.
            injection = self._injection(spec, init, pids, min(spec_written_at, created_at or inf))
        except OSError as error:
            raise_unless_exiting(error, init.pid, directory)
            return None
        container = _with_labels(replace(container, injection=injection), spec.annotations)
        # The pid may have been reused while we were reading.
        has_left = init.pid not in directory.pids()
        if not process.is_alive(self._paths.proc, init) or (has_left and not _has_gpus(container)):
            return None
        if has_left:
            message = f"the container's first process (PID {init.pid}) has been moved out of its cgroup"
            hint = "Move the process back, or recreate the container. It is not repaired until then."
            return (
                None if site.nested else Description(container, init, problem=Code.UNDESCRIBED(message, hint))
            )

        subgroup = spec.annotations.get(bundle.SUBGROUP, "container")
        if init.pid in directory.pids_in(".") or "/" in subgroup or subgroup.startswith("."):
            subgroup = ""
        if not subgroup.isprintable():
            raise UnreadableError(f"the container's {bundle.SUBGROUP} annotation is not a valid cgroup name")
        created, booted_at = _timing(init, spec_written_at, created_at)
        description = Description(
            container, init, subgroup, found.runtime_binary(), created=created, booted_at=booted_at
        )
        if name_error and description.may_have_devices:
            raise UnreadableError(
                f"cannot read the container's name, which is needed to check `exclude`: {name_error}"
            )
        if not (injection.has_mounts or spec.nodes):
            return description
        lists = unitfiles.first_lists(self._paths, site.cgroup, spec, created_at)
        is_v2 = bool(hierarchies) and hierarchies[0].version == 2
        return description._replace(
            container=replace(container, unit_lists=lists),
            oci_runtime=runcs.oci_runtime(self._paths, found, site.id),
            doubt=self._doubt_about_children(directory, subgroup, init, hierarchies[0]) if is_v2 else None,
        )

    def _doubt_about_children(
        self, directory: Directory, subgroup: str, init: Process, hierarchy: Hierarchy
    ) -> Finding | None:
        """On v2 a child's own programs may deny what the container's allow."""
        if children := v2.children_without_gpus(directory, subgroup, init.pid):
            return Code.CHILD_DENIES(
                f"a device program in the container's child cgroup {first_of(children, _MAX_NAMED)} keeps "
                "its processes from their GPUs, or cannot be read"
            )
        proc = self._paths.proc
        if directory.is_crowded():
            others = {int(name) for name in os.listdir(proc) if name.isdecimal()}.difference(directory.pids())
            if any(
                f"{directory.cgroup}/" in (process.cgroup_of(proc, pid, hierarchy) or "") for pid in others
            ):
                return Code.TOO_MANY_CGROUPS(
                    f"only the container's first {MAX_CHILDREN} child cgroups are checked"
                )
        return None

    def _injection(self, spec: Spec, init: Process, pids: list[int], written_at: float) -> Injection:
        injection = read_injection(self._paths, init.pid, spec, Toolkit())
        if not injection.has_mounts and not (spec.hook and (spec.env or spec.listed_by_mount)):
            return injection
        toolkit = toolkit_of(self._paths, spec, written_at)
        opened = set()
        if not toolkit.is_the_hooks and (mounts := mounted_nodes(self._paths.proc, init.pid)):
            # Each of the hook's mounts is a single node, so the mount says which device is open.
            ids = (descriptor.mount_id for descriptor in descriptors.open_nodes(self._paths.proc, pids))
            opened = {mounts.nodes[mount_id] for mount_id in ids if mount_id in mounts.nodes}
        return injection._replace(toolkit=toolkit, opened=injection.nodes & opened)

    def with_late_nodes(self, description: Description, devices: Sequence[Device]) -> Description:
        """Notes which of these devices the container has a node for, at its usual path or in a volume."""
        container, init = description.container, description.init
        if not (devices and init and description.has_bundle):
            return description
        volumes = [mount.destination for mount in container.spec.node_mounts]
        paths = [
            *volumes,
            *(top + d.path.removeprefix("/dev") for top in ("/dev", *volumes) for d in devices),
        ]
        try:
            found = read_nodes(self._paths.proc, init, paths[:_PATHS_SEARCHED]).files.values()
        except (GoneError, OSError, UnreadableError):
            return description
        sought = frozenset(device.pair for device in devices)
        late = sought & {(node.major, node.minor) for node in found}
        injection = container.injection._replace(late_nodes=late, removed_nodes=sought - late)
        container = replace(container, injection=injection)
        return description._replace(container=container)


def _has_gpus(container: Container) -> bool:
    return container.injection.has_mounts or container.spec.allows(nodes.OPEN_CONTROL, by_number=True)


def _timing(init: Process, spec_written_at: float, pid_written_at: float | None) -> tuple[int, float]:
    """`Description.created` and `booted_at`.

    The first process starts between the writing of the two files. If it seems not to have, the clock has been
    set since.
    """
    booted_at, stamp = clock.booted_at(), pid_written_at or spec_written_at
    first = spec_written_at if spec_written_at <= stamp else stamp - _LONGEST_SETUP  # Podman writes it again
    last = pid_written_at or stamp + _LONGEST_SETUP
    if not first - clock.STEP <= booted_at + init.started_at <= last + clock.STEP:
        booted_at = stamp - init.started_at
    created = max(init.started_by, pid_written_at - booted_at + clock.FILE_LAG if pid_written_at else 0)
    # Both are rounded, so that two descriptions of an unchanged container are equal.
    return int(round(created, 3) * 1e9), round(booted_at, 3)


def name_of(site: Site) -> str:
    """The name to report for a container that its engine has not named."""
    if site.manager and site.workload:
        return site.workload.name
    return short_id(site.key)


def with_docker(container: Container, facts: DockerFacts | None) -> Container:
    if not facts:
        return container
    named = _with_labels(container, facts.labels)
    return replace(named, name=facts.name or container.name, requests=facts.requests)


def _with_labels(container: Container, labels: Mapping[str, str]) -> Container:
    opt_outs = (labels.get(key, "").strip().lower() for key in (OPT_OUT, f"annotation.{OPT_OUT}"))
    if "true" in opt_outs:
        container = replace(container, opted_out=True)
    if pods.is_sandbox(container.runtime, labels):
        container = replace(container, sandbox=True)
    claim = pods.claimed(container.runtime, labels)
    if not claim:
        return container
    uid = pods.uid_in(container.cgroup)
    # containerd before 1.6.11 omits the pod UID, so we take it from the cgroup path.
    if uid and (claim.uid == uid or (not claim.uid and container.runtime == "containerd")):
        return replace(container, pod=claim._replace(uid=uid), name=claim.container)
    if claim.uid:
        mismatch = Code.POD_MISMATCH("the container's labels name a pod, but it is not in that pod's cgroup")
        return replace(container, notes=(mismatch,))
    return container
