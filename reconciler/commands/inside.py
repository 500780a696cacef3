"""Inspects containers' device nodes and libraries, for `explain` and `doctor`.

No program from a container's image is run.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from reconciler.base import childcalls
from reconciler.base.errors import GoneError, reason
from reconciler.commands import nodefacts
from reconciler.core import inside
from reconciler.core.devices import Driver
from reconciler.core.findings import Code, Finding
from reconciler.core.inside import InspectedContainer, Libraries, NodeView
from reconciler.reconcile.state import ContainerState
from reconciler.sources.containernodes import read_nodes
from reconciler.sources.host import Host
from reconciler.sources.loader import read_libraries

_NODES, _LIBRARIES = "device nodes", "libraries"


async def look_inside(host: Host, states: Iterable[ContainerState]) -> list[Finding]:
    paths, inventory = host.config.paths, host.inventory
    version, has_uvm = nodefacts.driver_version(paths), nodefacts.has_uvm(paths, inventory)
    subjects: list[InspectedContainer] = []
    # Nodes and libraries are separate calls, so that a library on a hung volume does not hide a fault in the
    # device nodes.
    calls: dict[tuple[int, str], Callable[[], NodeView | Libraries]] = {}
    for state in states:
        container, init = state.container, state.description and state.description.init
        if container and init and any(device.driver == Driver.GPU for device in state.entitlement.devices):
            subject, index = (
                InspectedContainer(container, state.entitlement, inventory, version, has_uvm),
                len(subjects),
            )
            subjects.append(subject)
            calls[index, _NODES] = partial(read_nodes, paths.proc, init, list(subject.places.values()))
            calls[index, _LIBRARIES] = partial(read_libraries, paths.proc, init, container.spec.library_path)
    results = await childcalls.run(calls, host.config.source_timeout)
    return [
        finding._replace(
            message=f"{subject.container.label}: {finding.message}", container=subject.container.id
        )
        for index, subject in enumerate(subjects)
        for finding in _findings(subject, results[index, _NODES], results[index, _LIBRARIES])
    ]


def _findings(subject: InspectedContainer, view: object, libraries: object) -> Iterator[Finding]:
    if isinstance(view, GoneError) or isinstance(libraries, GoneError):
        return
    for part, result in ((_NODES, view), (_LIBRARIES, libraries)):
        if isinstance(result, Exception):
            hint = (
                "A file system that is mounted in the container does not respond. Check the container's "
                "mounts, or raise source_timeout."
            )
            message = f"cannot inspect the container's {part}: {reason(result)}"
            yield Code.NOT_INSPECTED(message, hint if isinstance(result, TimeoutError) else "")
    yield from inside.findings(
        subject,
        view if isinstance(view, NodeView) else None,
        libraries if isinstance(libraries, Libraries) else None,
    )
