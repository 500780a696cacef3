"""Queries to the slow sources, Docker and NVML. An answer changes only a container's expected devices."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from reconciler.base.errors import UnreadableError
from reconciler.base.threads import in_thread
from reconciler.core.model import DockerFacts
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.state import Answers
from reconciler.reconcile.tracked import Tracked
from reconciler.sources.nvidia import nvml


def wants_docker(engine: Engine, tracked: Tracked, *, regardless: bool = False) -> bool:
    """Docker is asked only about containers that may have to do with GPUs."""
    state = tracked.state
    container = state.description and state.description.container
    if not container or container.runtime != "docker" or state.answers.docker:
        return False
    is_of_interest = regardless or state.awaits or state.is_reported or container.spec.env
    return bool(is_of_interest) and (engine.host.has_docker or bool(tracked.memory.record.docker))


async def inspect(engine: Engine, tracked: Tracked) -> bool:
    """Returns whether Docker answered."""
    facts = None
    with suppress(UnreadableError):  # Docker's health says why
        facts = await engine.host.docker.inspect(tracked.site.id) or DockerFacts("", {}, ())
    answers = tracked.state.answers
    _keep(tracked, answers._replace(docker=facts or answers.docker, has_asked_docker=True))
    recall(tracked)
    return facts is not None


def recall(tracked: Tracked) -> None:
    """If Docker has not answered, its last answer is taken from the record."""
    answers = tracked.state.answers
    if answers.has_asked_docker and not answers.docker:
        _keep(tracked, answers._replace(docker=tracked.memory.record.docker))


def anticipate(engine: Engine, tracked: Tracked) -> bool:
    """Takes Docker's last answer from the record, so that no repair waits for the next. Returns whether so.

    Only the name can have changed since, and that matters only to `exclude`.
    """
    recorded = None if engine.host.config.exclude else tracked.memory.record.docker
    if recorded:
        _keep(tracked, tracked.state.answers._replace(docker=recorded))
    return bool(recorded)


async def inspect_all(engine: Engine, containers: Iterable[Tracked]) -> None:
    await asyncio.gather(*(inspect(engine, tracked) for tracked in containers))


async def survey_gpus(engine: Engine) -> list[Tracked]:
    """Asks NVML for the containers that need it, and returns them.

    Each container keeps an answer from after its own start, because MIG layouts change without notice.
    """
    host = engine.host
    asking = [tracked for tracked in engine.registry if tracked.state.entitlement.wants_nvml]
    if not asking:
        host.is_nvml_forbidden = False
        return []
    load, facts = host.facts.driver_load, None
    try:
        library = await in_thread(partial(nvml.library, host.config.paths))
        facts = await nvml.query(library, host.config.source_timeout)
        host.health["nvml"].up()
        host.is_nvml_forbidden = False
    except UnreadableError as error:
        # An unprivileged pod cannot use NVML by design, which should not raise an alert on every MIG node.
        host.is_nvml_forbidden = nvml.is_out_of_reach(host.config.paths)
        if not host.is_nvml_forbidden:
            host.health["nvml"].down(str(error))
    for tracked in asking:
        _keep(tracked, tracked.state.answers._replace(nvml=facts, nvml_load=load))
    return asking


def _keep(tracked: Tracked, answers: Answers) -> None:
    if answers != tracked.state.answers:
        tracked.state = tracked.state._replace(answers=answers)
