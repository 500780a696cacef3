"""Finds the cgroups that look like containers. A bundle, a manager or the config has to confirm each."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from types import MappingProxyType
from typing import NamedTuple

from reconciler.cgroup.hierarchy import Hierarchy
from reconciler.config import CgroupRule
from reconciler.core.model import Manager
from reconciler.sources.managers import Workload, workload_at
from reconciler.sources.strays import Stray

MAX_DEPTH = 32
MAX_INSIDE = 256  # cgroups searched within one container, whose tenant can make any number

Strays = Mapping[str, Stray]  # by the cgroup that each names
Listings = dict[int, tuple[str, ...]]  # the names of a cgroup's children, by its inode

_FEW_CHILDREN = 8
_NO_STRAYS: Strays = MappingProxyType({})
_ID = re.compile(r"[0-9a-f]{64}")
_PREFIX = re.compile(r"([\w.:-]*[-:])?")
_USER_MANAGER = re.compile(r"/user\.slice/user-[0-9]+\.slice/user@([1-9][0-9]{0,9})\.service(?=/|$)")
_ROOTLESS = re.compile(r"(libpod|docker|nerdctl)-[0-9a-f]{64}\.scope|libpod-payload-[0-9a-f]{64}")
_FOREIGN_PAYLOADS = ("lxc.payload", "systemd-nspawn@", "machine-")


class Site(NamedTuple):
    cgroup: str
    inode: int
    id: str = ""  # the container id in its name, or that of its `bundle`
    prefix: str = ""  # "docker", "crio" and so on
    rule: CgroupRule | None = None
    nested: bool = False  # below another site, where a tenant may have chosen the name
    user: int | None = None  # the uid that runs it, if it is a rootless container
    bundle: str = ""  # the directory of the bundle that names it, if its own name has no id
    workload: Workload | None = None  # its path is that of a Slurm job or a system container

    @property
    def key(self) -> str:
        return self.id or self.cgroup

    @property
    def manager(self) -> Manager | None:
        """Whose rules say what it should have. A [[cgroups]] entry outranks them."""
        return self.workload.manager if self.workload and not self.rule else None

    @property
    def is_tenants(self) -> bool:
        """Whether its tenant may name the cgroups below it. Below a job, only Slurm and root make any."""
        return self.manager != Manager.SLURM


def site_at(
    cgroup: str, inode: int, rules: Sequence[CgroupRule], *, nested: bool, strays: Strays = _NO_STRAYS
) -> Site | None:
    if (manager := _USER_MANAGER.match(cgroup)) and manager[0] != cgroup:
        # The user names these cgroups, so none of them gets an id or a rule from the config.
        is_container = _ROOTLESS.fullmatch(cgroup.rpartition("/")[2])
        return Site(cgroup, inode, user=int(manager[1])) if is_container else None
    rule = next((rule for rule in rules if rule.matches(cgroup)), None) if rules else None
    name = cgroup.rpartition("/")[2].removesuffix(".scope")
    prefix, container_id = name[:-64], name[-64:]
    if _ID.fullmatch(container_id) and _PREFIX.fullmatch(prefix):
        return None if "conmon" in prefix else Site(cgroup, inode, container_id, prefix[:-1], rule, nested)
    stray = strays.get(cgroup)
    if stray and not rule:
        return Site(cgroup, inode, stray.id, nested=nested, bundle=stray.directory)
    workload = workload_at(cgroup)
    return Site(cgroup, inode, rule=rule, nested=nested, workload=workload) if rule or workload else None


def walk(
    hierarchy: Hierarchy,
    start: str,
    rules: Sequence[CgroupRule],
    enter: Callable[[Hierarchy, str], None],
    *,
    nested: bool = False,
    strays: Strays = _NO_STRAYS,
) -> Iterator[Site]:
    """The sites at and below `start`, parents first.

    `enter` is called before a cgroup is listed, so that a watch placed there misses no new child.
    """
    return filter(None, visit(hierarchy, start, rules, enter, listings={}, nested=nested, strays=strays))


def visit(
    hierarchy: Hierarchy,
    start: str,
    rules: Sequence[CgroupRule],
    enter: Callable[[Hierarchy, str], None],
    *,
    listings: Listings,
    nested: bool = False,
    strays: Strays = _NO_STRAYS,
) -> Iterator[Site | None]:
    """As `walk`, with None for each other cgroup. `listings` is carried over from one visit to the next."""
    stack: list[tuple[str, list[int] | None]] = [(start, [MAX_INSIDE] if nested else None)]
    earlier, root = dict(listings), None
    listings.clear()
    while stack:
        cgroup, budget = stack.pop()
        directory = hierarchy.directory(cgroup)
        try:
            status = os.stat(directory)
        except OSError:
            continue
        if cgroup == "/":
            root = status.st_ino
        elif status.st_ino == root:
            continue  # kind mounts the hierarchy inside itself
        is_nested = budget is not None
        site = (
            site_at(cgroup, status.st_ino, rules, nested=is_nested, strays=strays) if cgroup != "/" else None
        )
        yield site
        name = cgroup.rpartition("/")[2]
        is_payload = name.startswith(_FOREIGN_PAYLOADS) and not name.endswith(".slice")
        if budget is None and ((site and site.is_tenants) or is_payload):
            budget = [MAX_INSIDE]
        if cgroup.count("/") >= MAX_DEPTH or (site and site.user):
            continue
        if _USER_MANAGER.match(cgroup):
            budget = budget or [MAX_INSIDE]  # we do not watch here: the sweep finds rootless containers
        elif status.st_uid != 0 and cgroup != "/":
            continue  # delegated to a user, who can name cgroups at will
        elif budget is None or _may_hold_containers(cgroup, site, rules):
            enter(hierarchy, cgroup)
        elif status.st_nlink <= 2:
            continue
        children = earlier.get(status.st_ino, ())
        if not _are_all(children, directory, status):
            children = _children(directory, max(budget[0], 0) if budget else None)
        if 0 < len(children) <= _FEW_CHILDREN:
            listings[status.st_ino] = children
        for child in children:
            if budget is not None:
                budget[0] -= 1
                if budget[0] < 0:
                    break
            stack.append((f"{cgroup.rstrip('/')}/{child}", budget))


def _may_hold_containers(cgroup: str, site: Site | None, rules: Sequence[CgroupRule]) -> bool:
    """Within a site, only these are worth a watch. The sweep finds the rest."""
    is_podman_pod = site and not site.prefix and "libpod" in cgroup
    return bool(is_podman_pod or (site and site.rule)) or any(rule.matches_below(cgroup) for rule in rules)


def _are_all(children: tuple[str, ...], directory: str, status: os.stat_result) -> bool:
    """A listing reads dozens of files' names, so it is skipped if the earlier children are all there are."""
    has_as_many = 0 < len(children) == status.st_nlink - 2
    return has_as_many and all(os.access(f"{directory}/{name}", os.F_OK) for name in children)


def _children(directory: str, most: int | None) -> tuple[str, ...]:
    try:
        if os.stat(directory).st_nlink <= 2:
            return ()
        with os.scandir(directory) as entries:
            return tuple(
                islice((entry.name for entry in entries if entry.is_dir(follow_symlinks=False)), most)
            )
    except OSError:
        return ()
