"""Questions to the slow sources. An answer only changes what a container is expected to have."""

import asyncio
from collections.abc import Iterable

from reconciler.base.errors import UnreadableError
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.tracked import Tracked
from reconciler.sources.docker import DockerFacts
from reconciler.sources.nvidia import nvml


def wants_docker(engine: Engine, tracked: Tracked, *, regardless: bool = False) -> bool:
    """Docker is asked only about containers that may have to do with GPUs."""
    container = tracked.container
    if not container or container.runtime != "docker" or tracked.docker:
        return False
    return (
        bool(regardless or tracked.awaits or tracked.is_reported or container.spec.env)
        and engine.host.has_docker
    )


async def ask_docker(engine: Engine, containers: Iterable[Tracked]) -> None:
    async def ask(tracked: Tracked) -> UnreadableError | None:
        try:
            tracked.docker = await engine.host.docker.inspect(tracked.site.id) or DockerFacts("", {}, ())
        except UnreadableError as error:
            engine.host.note("docker", error)
            return error
        finally:
            tracked.asked.add("docker")
            if tracked in engine.registry:
                engine.expect(tracked)
        return None

    errors = await asyncio.gather(*map(ask, containers))
    if errors and not any(errors):
        engine.host.note("docker")


async def ask_nvml(engine: Engine) -> None:
    """Each container keeps an answer given after it started, since MIG layouts change without notice."""
    asking = [tracked for tracked in engine.registry if tracked.entitlement.wants_nvml]
    if not asking:
        return
    config, inventory = engine.host.config, engine.host.inventory
    try:
        facts = await nvml.query(nvml.library(config.paths), config.source_timeout)
        engine.host.note("nvml")
    except UnreadableError as error:
        facts = None
        engine.host.note("nvml", error)
    for tracked in asking:
        if tracked in engine.registry and inventory == engine.host.inventory:
            tracked.nvml = facts
            tracked.asked.add("nvml")
            engine.expect(tracked)
