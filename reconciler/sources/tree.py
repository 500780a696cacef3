"""Finds the cgroups that look like containers.

Each one is only a candidate until an OCI bundle, a manager such as Slurm, or the config confirms it. The
containers that this search misses are found from their bundles (see `unmatched_bundles`).
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from reconciler.cgroup.directory import Hierarchy
from reconciler.config import CgroupRule
from reconciler.core.container import Manager, is_generated_id
from reconciler.sources.managers import Workload, workload_at
from reconciler.sources.unmatched_bundles import UnmatchedBundle

MAX_DEPTH = 32
MAX_INSIDE = 256  # cgroups searched in one container; its tenant can create any number

BundlesByCgroup = Mapping[str, UnmatchedBundle]  # keyed by the cgroup in each bundle's spec
Listings = dict[int, tuple[str, ...]]  # the names of a cgroup's children, by its inode

_FEW_CHILDREN = 8
_PREFIX = re.compile(r"([\w.:-]*[-:])?")
_USER_MANAGER = re.compile(r"/user\.slice/user-[0-9]+\.slice/user@(?P<uid>[1-9][0-9]{0,9})\.service(?=/|$)")
_ROOTLESS = re.compile(r"(libpod|docker|nerdctl)-[0-9a-f]{64}\.scope|libpod-payload-[0-9a-f]{64}")


class ContainerCgroup(NamedTuple):
    """A cgroup that may hold a container, and what its path says about that container."""

    path: str
    inode: int
    id: str = ""  # the container id in its name, or that of its `bundle`
    prefix: str = ""  # "docker", "crio" and so on
    rule: CgroupRule | None = None  # the [[cgroups]] entry that matches
    nested: bool = False  # a tenant or a user may have chosen the name, since it is below a cgroup of theirs
    user: int | None = None  # the uid that runs it, if it is a rootless container
    bundle: str = ""  # the directory of its bundle, if the cgroup's name has no container id
    workload: Workload | None = None  # set if the path is that of a Slurm job or a system container

    @property
    def key(self) -> str:
        return self.id or self.path

    @property
    def manager(self) -> Manager | None:
        """The manager whose device rules define its devices. A [[cgroups]] entry takes precedence."""
        return self.workload.manager if self.workload and not self.rule else None

    @property
    def tenant_names_children(self) -> bool:
        """Whether its tenant can name child cgroups. In a Slurm job, only Slurm and root create them."""
        return self.manager != Manager.SLURM


@dataclass(slots=True)
class _Budget:
    """How many more cgroups may be searched inside one container. All of its cgroups share one budget."""

    left: int


def cgroup_at(
    path: str,
    inode: int,
    rules: Sequence[CgroupRule],
    *,
    nested: bool,
    bundles: BundlesByCgroup,
) -> ContainerCgroup | None:
    bundle = bundles.get(path)
    if not bundle and (manager := _USER_MANAGER.match(path)) and manager.group() != path:
        # The user names these cgroups, so none of them gets an id or a rule from the config.
        is_container = _ROOTLESS.fullmatch(path.rpartition("/")[2])
        return ContainerCgroup(path, inode, user=int(manager["uid"])) if is_container else None
    rule = next((rule for rule in rules if rule.matches(path)), None) if rules else None
    name = path.rpartition("/")[2].removesuffix(".scope")
    prefix, container_id = name[:-64], name[-64:]
    if is_generated_id(container_id) and _PREFIX.fullmatch(prefix):
        # The name is only a guess. A bundle that names this cgroup outranks it.
        if "conmon" not in prefix and (not bundle or bundle.id == container_id):
            return ContainerCgroup(path, inode, container_id, prefix[:-1], rule, nested)
        if not bundle:
            return None
    if bundle and not rule:
        return ContainerCgroup(path, inode, bundle.id, nested=nested, bundle=bundle.directory)
    workload = None if nested else workload_at(path)
    return (
        ContainerCgroup(path, inode, rule=rule, nested=nested, workload=workload)
        if rule or workload
        else None
    )


def walk(
    hierarchy: Hierarchy,
    start: str,
    rules: Sequence[CgroupRule],
    enter: Callable[[Hierarchy, str], None],
    *,
    listings: Listings,
    nested: bool,
    bundles: BundlesByCgroup,
) -> Iterator[ContainerCgroup | None]:
    """Yields the possible containers at and below `start`, parents first, and None for every other cgroup.

    `enter` is called before a cgroup is listed, so that a watch placed there misses no new child.
    `listings` is a cache that the caller keeps from one walk to the next.
    """
    stack: list[tuple[str, _Budget | None]] = [(start, _Budget(MAX_INSIDE) if nested else None)]
    earlier, root = dict(listings), None
    listings.clear()
    while stack:
        path, budget = stack.pop()
        directory = hierarchy.directory(path)
        try:
            status = os.stat(directory)
        except OSError:
            continue
        if path == "/":
            root = status.st_ino
        elif status.st_ino == root:
            continue  # kind mounts the hierarchy inside itself
        is_nested = budget is not None
        cgroup = (
            cgroup_at(path, status.st_ino, rules, nested=is_nested, bundles=bundles) if path != "/" else None
        )
        yield cgroup
        if budget is None and cgroup and cgroup.tenant_names_children:
            budget = _Budget(MAX_INSIDE)
        if path.count("/") >= MAX_DEPTH or (cgroup and cgroup.user):
            continue
        if _USER_MANAGER.match(path):
            budget = budget or _Budget(MAX_INSIDE)  # not watched: the sweep finds rootless containers
        elif status.st_uid != 0 and path != "/":
            continue  # a user can give cgroups any name here, so only a bundle leads us further
        elif budget is None or _may_hold_containers(path, cgroup, rules):
            enter(hierarchy, path)
        elif status.st_nlink <= 2:
            continue
        children = earlier.get(status.st_ino, ())
        if not _is_listing_current(children, directory, status):
            children = _children(directory, max(budget.left, 0) if budget else None)
        if 0 < len(children) <= _FEW_CHILDREN:
            listings[status.st_ino] = children
        for child in children:
            if budget is not None:
                budget.left -= 1
                if budget.left < 0:
                    break
            stack.append((f"{path.rstrip('/')}/{child}", budget))


def _may_hold_containers(path: str, cgroup: ContainerCgroup | None, rules: Sequence[CgroupRule]) -> bool:
    """Whether a cgroup inside a container is worth an inotify watch. The sweep covers the others."""
    is_podman_pod = cgroup and not cgroup.prefix and "libpod" in path
    return bool(is_podman_pod or (cgroup and cgroup.rule)) or any(rule.matches_below(path) for rule in rules)


def _is_listing_current(children: tuple[str, ...], directory: str, status: os.stat_result) -> bool:
    """Whether the cached children are still the only ones. This avoids listing dozens of control files."""
    has_as_many = 0 < len(children) == status.st_nlink - 2
    return has_as_many and all(os.access(f"{directory}/{name}", os.F_OK) for name in children)


def _children(directory: str, limit: int | None) -> tuple[str, ...]:
    try:
        if os.stat(directory).st_nlink <= 2:
            return ()
        with os.scandir(directory) as entries:
            return tuple(
                islice((entry.name for entry in entries if entry.is_dir(follow_symlinks=False)), limit)
            )
    except OSError:
        return ()
