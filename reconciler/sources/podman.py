"""What `podman update` does from Podman 5 on, and the traces that it leaves.

It hands the runtime the device rules from Podman's own database, which lack those of a hook and those of CDI.
It also writes them over the rules in the bundle. crun then replaces its device program, unless that is
pinned, in which case it refuses the update. runc leaves the device rules alone.
"""

import glob
import os
import re
from contextlib import suppress
from dataclasses import replace

from reconciler.config import Paths
from reconciler.core.devices import ANY, CHAR, Request
from reconciler.core.model import Spec, SpecNode
from reconciler.sources.bundle import Bundle

_FIRST_MAJOR_THAT_REWRITES = 5


def spec_of(found: Bundle, started_at: float) -> Spec:
    """The bundle's spec, with the nodes marked whose rules an update has removed since that Unix time."""
    spec = found.spec
    if (_modified(f"{found.directory}/config.json") or 0) <= started_at:
        return spec

    def has_rule(node: SpecNode) -> bool:
        request = Request(CHAR, node.major, node.minor)
        return spec.allows(request) or any(
            rule.major != ANY and rule.names(request) for _, rule in spec.rules
        )

    return replace(spec, nodes_that_lost_rules=tuple(node for node in spec.nodes if not has_rule(node)))


def spec_written_at(paths: Paths, container_id: str) -> float | None:
    """The Unix time of a container's start or of its last update. None if it is not Podman's."""
    storage = glob.escape(paths.on_host("/var/lib/containers/storage"))
    found = glob.glob(f"{storage}/*-containers/{glob.escape(container_id)}/userdata/config.json")
    return _modified(found[0]) if found else None


def runs_on_crun(paths: Paths, container_id: str) -> bool:
    return os.path.isdir(paths.on_host(f"/run/crun/{container_id}"))


def rewrites_on_update(version: str) -> bool:
    major = re.match(r"[0-9]+", version)
    return bool(major and int(major[0]) >= _FIRST_MAJOR_THAT_REWRITES)


def _modified(path: str) -> float | None:
    with suppress(OSError):
        return os.stat(path).st_mtime
    return None
