"""Asks the slow sources about containers: Docker, NVML and the runtime."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from reconciler.base.errors import UnreadableError
from reconciler.base.threads import in_thread
from reconciler.core.container import DockerFacts
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.state import Answers, TrackedContainer
from reconciler.reconcile.updates import may_read_back
from reconciler.sources import nvml
from reconciler.sources.host import Host
from reconciler.sources.runtimes import runc_rewrites_on_update


def wants_docker(engine: Engine, tracked: TrackedContainer, *, regardless: bool = False) -> bool:
    """Docker is asked only about containers that may have to do with GPUs."""
    state = tracked.state
    container = state.description
    if not container or not state.lacks_dockers_answer:
        return False
    is_of_interest = regardless or state.awaits or state.is_reported or container.spec.env
    return bool(is_of_interest) and (
        engine.host.docker.is_installed or bool(tracked.record_cache.record.docker)
    )


async def inspect(engine: Engine, tracked: TrackedContainer) -> bool:
    """Returns whether Docker answered."""
    facts = None
    with suppress(UnreadableError):  # Docker's health says why
        facts = await engine.host.docker.inspect(tracked.cgroup.id) or DockerFacts("", {}, ())
    answers = tracked.state.answers
    _keep(tracked, answers._replace(docker=facts or answers.docker, has_asked_docker=True))
    recall(tracked)
    return facts is not None


def recall(tracked: TrackedContainer) -> None:
    """If Docker has not answered, its last answer is taken from the record."""
    answers = tracked.state.answers
    if answers.has_asked_docker and not answers.docker:
        _keep(tracked, answers._replace(docker=tracked.record_cache.record.docker))


def anticipate(engine: Engine, tracked: TrackedContainer) -> bool:
    """Takes Docker's last answer from the record, so that no repair waits for the next. Returns whether so.

    Only the name can have changed since, and that matters only to `exclude`.
    """
    recorded = None if engine.host.config.exclude else tracked.record_cache.record.docker
    if recorded:
        _keep(tracked, tracked.state.answers._replace(docker=recorded))
    return bool(recorded)


async def inspect_all(engine: Engine, containers: Iterable[TrackedContainer]) -> None:
    await asyncio.gather(*(inspect(engine, tracked) for tracked in containers))


async def survey_gpus(engine: Engine) -> list[TrackedContainer]:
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


async def runc_version(host: Host, tracked: TrackedContainer) -> str | None:
    """The version of the container's runc, or None if none is installed. Raises UnreadableError."""
    if not (container := tracked.state.description):
        return None
    version = None
    try:
        version = await host.runtimes.runc(container.runtime_binary, is_dockers=container.runtime == "docker")
    finally:
        is_old = runc_rewrites_on_update(version) if version else None
        tracked.state = tracked.state._replace(is_old_runc=is_old)
    return version


async def lift_guard(host: Host, tracked: TrackedContainer) -> None:
    """Asks for runc's version, if the answer may spare a write its `UpdateGuard`."""
    container = tracked.state.description
    if container and container.runtime != "podman" and may_read_back(host, tracked.state):
        with suppress(UnreadableError):
            await runc_version(host, tracked)


def _keep(tracked: TrackedContainer, answers: Answers) -> None:
    if answers != tracked.state.answers:
        tracked.state = tracked.state._replace(answers=answers)
