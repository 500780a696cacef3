"""Builds a Container from a cgroup: checks that it is running, finds its bundle and verifies its labels."""

import os
import re
from collections.abc import Mapping, Sequence
from math import inf

from reconciler.base import clock
from reconciler.base.errors import GoneError, UnreadableError
from reconciler.base.files import modified_at
from reconciler.base.text import first_of
from reconciler.cgroup import v2
from reconciler.cgroup.directory import Directory, Hierarchy
from reconciler.config import Paths
from reconciler.core import nodes
from reconciler.core.container import (
    OPT_OUT,
    RESTART,
    Container,
    DockerFacts,
    Injection,
    Process,
    Spec,
    Toolkit,
    as_flag,
    short_id,
)
from reconciler.core.devices import Device
from reconciler.core.filters import MAX_CHILDREN
from reconciler.core.findings import Code, Finding
from reconciler.sources import bundle, managers, podman, pods, process, rootless, runtimes, unitfiles
from reconciler.sources.bundle import Bundle, Bundles
from reconciler.sources.devicenodes import read_nodes
from reconciler.sources.managers import Workload
from reconciler.sources.mountinfo import mounted_nodes, raise_unless_exiting, read_injection
from reconciler.sources.toolkit import toolkit_of
from reconciler.sources.tree import ContainerCgroup

_PIDS_SEARCHED = 256
_PATHS_SEARCHED = 1024
_LONGEST_SETUP = 120.0  # seconds from the writing of a bundle until its container runs
_DOCKERS_NAMESPACE = re.compile(r"/moby(-[0-9]+\.[0-9]+)?/")  # the suffix is for userns-remap
_MAX_NAMED = 8
_RUNTIME_BY_PREFIX = {"docker": "docker", "crio": "cri-o", "libpod": "podman", "libpod-payload": "podman"}


class Describer:
    def __init__(self, paths: Paths, hierarchies: Sequence[Hierarchy]) -> None:
        self._hierarchies = hierarchies
        self._paths = paths
        self.bundles = Bundles(paths)
        self._podman_names = podman.Names()

    def describe(self, cgroup: ContainerCgroup, directory: Directory, *, settled: bool) -> Container | None:
        """Returns None if the container is not running, or if the cgroup only looks like a container.

        `settled` means that a configured cgroup is old enough to be checked even though it is empty.
        """
        if cgroup.user:
            return self._rootless(cgroup, directory)
        if self.is_lookalike(cgroup):
            return None
        pids = directory.pids()
        if not pids and not cgroup.nested and directory.is_crowded():
            crowded = Code.TOO_MANY_CGROUPS(
                f"none of the container's first {MAX_CHILDREN} cgroups holds a process"
            )
            return unknown(cgroup, crowded)
        if cgroup.bundle:
            return self._from_unmatched_bundle(cgroup, directory, pids)
        lxc_name = (
            managers.lxc_name(self._hierarchies, cgroup.workload, cgroup.path) if cgroup.workload else ""
        )
        if cgroup.workload and (cgroup.manager or lxc_name):
            return self._from_manager(cgroup, cgroup.workload, directory, pids, lxc_name)
        init = process.oldest(self._paths.proc, pids[:_PIDS_SEARCHED])
        lists = unitfiles.first_lists(self._paths, cgroup.path, Spec(), None) if cgroup.rule else ()
        configured = Container(cgroup.key, cgroup.path, "config", cgroup.path, unit_lists=lists)
        may_be_running = bool(pids) and not (init and init.is_runtime)
        if not cgroup.id:
            return configured if may_be_running or (cgroup.rule and settled and not pids) else None
        # This saves reading the bundle at each look while the runtime is at work.
        if not (pids or settled) or (init and init.is_runtime and not init.has_executed):
            return None

        bare = Container(
            cgroup.id, cgroup.path, _RUNTIME_BY_PREFIX.get(cgroup.prefix, "unknown"), cgroup.id[:12]
        )
        try:
            candidates = list(self.bundles.find(cgroup.id))
            for found in candidates:
                if bundle.places(found.spec.cgroups_path, cgroup.path, exactly=cgroup.nested):
                    return self._from_bundle(cgroup, directory, found, pids, init)
        except UnreadableError as error:
            problem = Code.UNDESCRIBED(str(error))
            return bare._replace(init=init, problem=problem) if may_be_running and not cgroup.nested else None
        if not may_be_running:
            return None
        if cgroup.rule:
            return configured
        # A Podman pod's cgroup has an id too, but no process of its own.
        if cgroup.nested or not (directory.pids_in(".") or directory.pids_in("container")):
            return None
        why = (
            "the OCI bundle with the container's id is for another cgroup"
            if candidates
            else "no OCI bundle has the container's id"
        )
        return bare._replace(init=init, problem=Code.NO_BUNDLE(why))

    def _from_manager(
        self,
        cgroup: ContainerCgroup,
        workload: Workload,
        directory: Directory,
        pids: list[int],
        lxc_name: str,
    ) -> Container | None:
        if not (container := managers.describe(self._paths, workload, directory, pids)):
            return None
        subgroup = managers.inner_cgroup(workload, cgroup.path)
        if cgroup.rule:
            return Container(
                cgroup.key, cgroup.path, "config", cgroup.path, subgroup=subgroup, lxc_name=lxc_name
            )
        return container._replace(subgroup=subgroup, manager=workload.manager, lxc_name=lxc_name)

    def _rootless(self, cgroup: ContainerCgroup, directory: Directory) -> Container | None:
        try:
            return rootless.describe(self._paths, cgroup, directory)
        except UnreadableError as error:
            return rootless.bare(cgroup)._replace(problem=Code.UNDESCRIBED(str(error)))

    def is_lookalike(self, cgroup: ContainerCgroup) -> bool:
        """Whether the cgroup is inside a container, and only its name suggests a nested container."""
        return cgroup.nested and not (cgroup.rule or cgroup.bundle or self.bundles.has(cgroup.id))

    def _from_unmatched_bundle(
        self, cgroup: ContainerCgroup, directory: Directory, pids: list[int]
    ) -> Container | None:
        """Ids and paths are reused, so only the pid file can say that the container runs."""
        try:
            found = bundle.read(cgroup.bundle)
            if not found or not bundle.places(found.spec.cgroups_path, cgroup.path, exactly=True):
                return None
            return self._from_bundle(cgroup, directory, found, pids, None)
        except UnreadableError as error:
            bare = Container(cgroup.id, cgroup.path, "unknown", name_of(cgroup))
            return bare._replace(problem=Code.UNDESCRIBED(str(error))) if pids else None

    def _from_bundle(
        self,
        cgroup: ContainerCgroup,
        directory: Directory,
        found: Bundle,
        pids: list[int],
        oldest: Process | None,
    ) -> Container | None:
        """`oldest` stands in for the first process, if the pid file does not name one that runs."""
        if 0 in pids:
            raise UnreadableError(
                "the container's processes are not visible in the reconciler's PID namespace; "
                "run the reconciler in the host's PID namespace"
            )
        pid_file = bundle.pid_file(found.directory)
        if not (init := pid_file and pid_file.process(self._paths.proc, lambda: pids)):
            if not oldest or oldest.is_runtime or (pid_file and cgroup.nested):
                return None
            init = oldest
        created_at = pid_file and pid_file.written_at
        spec_written_at = modified_at(f"{found.directory}/config.json") or 0
        spec, is_dockers = found.spec, _DOCKERS_NAMESPACE.search(found.directory) and not cgroup.bundle
        runtime = _RUNTIME_BY_PREFIX.get(cgroup.prefix) or ("docker" if is_dockers else "containerd")
        name, name_error = spec.annotations.get(bundle.NERDCTL_NAME), ""
        if runtime == "podman":
            name, name_error = self._podman_names.find(found, cgroup.id)
            has_user_namespace = process.has_user_namespace(self._paths.proc, init.pid)
            created_at = created_at or podman.created_at(self._paths, cgroup.id)
            spec = podman.spec_of(found, created_at, has_user_namespace=has_user_namespace)
        container = Container(cgroup.id, cgroup.path, runtime, name or name_of(cgroup), spec)
        try:
            # The spec is written before the hook runs, but Podman writes it again at an update.
            injection = self._injection(spec, init, pids, min(spec_written_at, created_at or inf))
        except OSError as error:
            raise_unless_exiting(error, init.pid, directory)
            return None
        container = _with_labels(container._replace(injection=injection), spec.annotations)
        # The pid may have been reused while we were reading.
        has_left = init.pid not in directory.pids()
        if not process.is_alive(self._paths.proc, init.pid, init.started_at) or (
            has_left and not _has_gpus(container)
        ):
            return None
        if has_left:
            message = f"the container's first process (PID {init.pid}) has been moved out of its cgroup"
            hint = "Move the process back, or recreate the container. It is not repaired until then."
            return (
                None
                if cgroup.nested
                else container._replace(init=init, problem=Code.UNDESCRIBED(message, hint))
            )

        subgroup = spec.annotations.get(bundle.SUBGROUP, "container")
        if init.pid in directory.pids_in(".") or "/" in subgroup or subgroup.startswith("."):
            subgroup = ""
        if not subgroup.isprintable():
            raise UnreadableError(f"the container's {bundle.SUBGROUP} annotation is not a valid cgroup name")
        created, booted_at = _timing(init, spec_written_at, created_at)
        container = container._replace(
            init=init,
            subgroup=subgroup,
            runtime_binary=found.runtime_binary(),
            created=created,
            booted_at=booted_at,
        )
        if name_error and container.may_have_devices:
            raise UnreadableError(
                f"cannot read the container's name, which is needed to check `exclude`: {name_error}"
            )
        if not (injection.has_mounts or spec.nodes):
            return container
        lists = unitfiles.first_lists(self._paths, cgroup.path, spec, created_at)
        is_v2 = self._hierarchies[0].version == 2
        return container._replace(
            unit_lists=lists,
            oci_runtime=runtimes.oci_runtime(self._paths, found, cgroup.id),
            doubt=self._doubt_about_children(directory, subgroup, init, self._hierarchies[0])
            if is_v2
            else None,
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
            ids = (descriptor.mount_id for descriptor in process.open_nodes(self._paths.proc, pids))
            opened = {mounts.nodes[mount_id] for mount_id in ids if mount_id in mounts.nodes}
        return injection._replace(toolkit=toolkit, opened=injection.nodes & opened)

    def with_late_nodes(self, container: Container, devices: Sequence[Device]) -> Container:
        """Notes which of these devices the container has a node for, at its usual path or in a volume."""
        init = container.init
        if not (devices and init and container.has_bundle):
            return container
        volumes = [mount.destination for mount in container.spec.node_mounts]
        paths = [
            *volumes,
            *(top + d.path.removeprefix("/dev") for top in ("/dev", *volumes) for d in devices),
        ]
        try:
            found = read_nodes(self._paths.proc, init, paths[:_PATHS_SEARCHED]).files.values()
        except (GoneError, OSError, UnreadableError):
            return container
        sought = frozenset(device.pair for device in devices)
        late = sought & {(node.major, node.minor) for node in found}
        injection = container.injection._replace(late_nodes=late, removed_nodes=sought - late)
        return container._replace(injection=injection)


def _has_gpus(container: Container) -> bool:
    return container.injection.has_mounts or container.spec.allows(nodes.OPEN_CONTROL, by_number=True)


def _timing(init: Process, spec_written_at: float, pid_written_at: float | None) -> tuple[int, float]:
    """`Container.created` and `booted_at`.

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


def name_of(cgroup: ContainerCgroup) -> str:
    """The name to report for a container that its engine has not named."""
    if cgroup.manager and cgroup.workload:
        return cgroup.workload.name
    return short_id(cgroup.key)


def unknown(cgroup: ContainerCgroup, problem: Finding) -> Container:
    """What is reported of a container that cannot be described."""
    return Container(cgroup.key, cgroup.path, "unknown", name_of(cgroup), problem=problem)


def with_docker(container: Container, facts: DockerFacts | None) -> Container:
    if not facts:
        return container
    named = _with_labels(container, facts.labels)
    return named._replace(name=facts.name or container.name, requests=facts.requests)


def _with_labels(container: Container, labels: Mapping[str, str]) -> Container:
    def values(key: str) -> list[str]:
        return [labels.get(prefix + key, "").strip().lower() for prefix in ("", "annotation.")]

    if "true" in values(OPT_OUT):
        container = container._replace(opted_out=True)
    if flags := set(map(as_flag, values(RESTART))) - {None}:
        container = container._replace(restart_label=all(flags) and container.restart_label is not False)
    if pods.is_sandbox(container.runtime, labels):
        container = container._replace(sandbox=True)
    claim = pods.claimed(container.runtime, labels)
    if not claim:
        return container
    uid = pods.uid_in(container.cgroup)
    # containerd before 1.6.11 omits the pod UID, so we take it from the cgroup path.
    if uid and (claim.uid == uid or (not claim.uid and container.runtime == "containerd")):
        return container._replace(pod=claim._replace(uid=uid), name=claim.container)
    if claim.uid:
        mismatch = Code.POD_MISMATCH("the container's labels name a pod, but it is not in that pod's cgroup")
        return container._replace(notes=(mismatch,))
    return container
