"""Compares the device nodes that each container sees with its filter, for `explain` and `doctor`."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from reconciler.base import childcalls
from reconciler.base.errors import GoneError, UnreadableError
from reconciler.core import closed
from reconciler.core.findings import Finding
from reconciler.core.goal import Goal
from reconciler.reconcile import enquiries
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.tracked import Tracked
from reconciler.sources.containernodes import list_nodes


async def find(engine: Engine, containers: Iterable[Tracked]) -> list[Finding]:
    host, paths = engine.host, engine.host.config.paths
    host_devs = _file_systems("/dev", *paths.dev_directories)
    subjects = [tracked for tracked in containers if _is_worth_a_look(tracked)]
    calls = {}
    for index, tracked in enumerate(subjects):
        description = tracked.state.description
        assert description
        assert description.init
        volumes = [mount.destination for mount in description.container.spec.node_mounts]
        calls[index] = partial(list_nodes, paths.proc, description.init, [*volumes, "/dev"], host_devs)
    listed = await childcalls.run(calls, host.config.source_timeout)

    found: dict[Tracked, list[Finding]] = {}
    for index, tracked in enumerate(subjects):
        state, nodes = tracked.state, listed[index]
        assert state.container
        # The audit has already reported a filter that cannot be read.
        with suppress(GoneError, UnreadableError, OSError):
            actual = await engine.filters.use(tracked, lambda opened: opened.read(Goal()))
            seen = [] if isinstance(nodes, Exception) else nodes
            if own := list(closed.findings(state.container, state.entitlement, host.inventory, actual, seen)):
                found[tracked] = own
    if not host.docker.health.is_down:  # the audit did not ask for the name of a container without GPUs
        await enquiries.inspect_all(
            engine, [t for t in found if enquiries.wants_docker(engine, t, regardless=True)]
        )
    return [
        finding._replace(message=f"{container.label}: {finding.message}", container=container.id)
        for tracked, findings in found.items()
        if (container := tracked.state.container)
        for finding in findings
    ]


def _file_systems(*directories: str) -> set[int]:
    return {os.stat(directory).st_dev for directory in directories if os.path.isdir(directory)}


def _is_worth_a_look(tracked: Tracked) -> bool:
    description = tracked.state.description
    is_running = bool(description and description.has_bundle and not description.container.sandbox)
    return is_running and not tracked.state.entitlement.doubt
