"""The traces that Podman leaves when it starts or updates a container.

From Podman 5.4, an update hands the runtime the device rules from Podman's database, without a hook's or
CDI's. It also writes them over the rules in the bundle. crun then replaces its device program, unless that is
pinned, in which case it refuses the update. runc leaves the device rules alone. The database has no rules for
a privileged container or one with a user namespace, so an update removes all rules from the bundle and leaves
the filter as it is. Podman 5.1 to 5.3 do that to every container.
"""

import glob
import os
import re
from dataclasses import replace

from pydantic import RootModel

from reconciler.base.files import MIB, Document, WatchedFile, modified_at, parse_json, read_text
from reconciler.config import Paths
from reconciler.core.container import Spec, SpecNode
from reconciler.core.devices import ANY, CHAR, RWM, Request, Rule
from reconciler.sources.bundle import PODMAN_PRIVILEGED, Bundle

_FIRST_THAT_REWRITES = (5, 4)


class _Stored(Document):
    id: str
    names: list[str] | None = None


_Store = RootModel[list[_Stored]]


def _stored_names(path: str) -> dict[str, str]:
    stored = parse_json(_Store, read_text(path, 16 * MIB))
    return {entry.id: entry.names[0] for entry in stored.root if entry.names}


class Names:
    """The names in Podman's container stores."""

    def __init__(self) -> None:
        self._stores: dict[str, WatchedFile[dict[str, str]]] = {}

    def find(self, found: Bundle, container_id: str) -> tuple[str | None, str]:
        """Returns the name, or None and the error from reading the store."""
        error = ""
        # The second file lists the containers that were started with --rm, as Quadlet's are.
        for store in ("containers.json", "volatile-containers.json"):
            path = os.path.normpath(f"{found.directory}/../../{store}")
            names = self._stores.setdefault(path, WatchedFile(path, _stored_names))
            names.refresh()
            if name := (names.value or {}).get(container_id):
                return name, ""
            error = error or names.error
        return None, error


def spec_of(found: Bundle, created_at: float | None, *, has_user_namespace: bool) -> Spec:
    """The bundle's spec, with the nodes marked whose rules an update may have removed since it started."""
    spec = found.spec
    if (modified_at(f"{found.directory}/config.json") or 0) <= (created_at or 0):
        return spec
    # Anyone can set the annotation, but without a user namespace only a privileged container has no rules.
    if not spec.rules and not has_user_namespace and spec.annotations.get(PODMAN_PRIVILEGED) == "TRUE":
        return replace(spec, rules=((True, Rule(ANY, ANY, ANY, RWM)),))

    def has_rule(node: SpecNode) -> bool:
        request = Request(CHAR, node.major, node.minor)
        return spec.allows(request) or any(
            rule.major != ANY and rule.names(request) for _, rule in spec.rules
        )

    return replace(spec, nodes_that_lost_rules=tuple(node for node in spec.nodes if not has_rule(node)))


def has_rules_to_apply(spec: Spec) -> bool:
    """Whether an update sends the runtime any device rules. Podman's own begin by denying everything."""
    return any(not allow for allow, _ in spec.rules)


def spec_written_at(paths: Paths, container_id: str) -> float | None:
    """The Unix time of a container's start or of its last update. None if it is not Podman's."""
    return _userdata_modified(paths.on_host("/var/lib/containers/storage"), container_id, "config.json")


def created_at(paths: Paths, container_id: str) -> float | None:
    """The Unix time of the runtime's pid file, which Podman keeps apart from the bundle."""
    return _userdata_modified(paths.on_host("/run/containers/storage"), container_id, "pidfile")


def _userdata_modified(storage: str, container_id: str, name: str) -> float | None:
    found = glob.glob(f"{glob.escape(storage)}/*-containers/{glob.escape(container_id)}/userdata/{name}")
    return modified_at(found[0]) if found else None


def rewrites_on_update(version: str) -> bool:
    match = re.match(r"([0-9]+)\.([0-9]+)", version)
    return bool(match and (int(match[1]), int(match[2])) >= _FIRST_THAT_REWRITES)
