"""The versions of the runtimes. runc's decides whether an update rewrites the device rules."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from functools import partial

from reconciler.base import child
from reconciler.base.errors import UnreadableError

RUNC_VERSION_LIFE = 300.0
VERSION_RETRY = 2.0

_VERSION = re.compile(r"[0-9]+\.[0-9]+\.?[0-9]*[\w~+.-]*", re.ASCII)


async def of(binary: str, seconds: float) -> str | None:
    with suppress(UnreadableError):
        return await ask(binary, seconds)
    return None


async def ask(binary: str, seconds: float) -> str | None:
    """None if it is not installed. Raises UnreadableError if it hangs, fails or prints no version."""
    try:
        printed = await child.output([binary, "--version"], seconds)
    except UnreadableError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            return None
        raise UnreadableError(f"`{binary} --version` failed: {error}") from error
    return version_in(printed.decode(errors="replace"), f"`{binary} --version`")


def version_in(text: str, source: str) -> str:
    """A runc that was built without a version gives only the OCI spec's. Raises UnreadableError."""
    if not (match := _VERSION.search(text.partition("\n")[0].partition("spec:")[0])):
        raise UnreadableError(f"{source} printed no version")
    return match[0]


class RuncVersions:
    """Remembers each runc's version, so that it is not run again for every container."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, asyncio.Future[str | None]] = {}

    async def get(self, key: Hashable, ask: Callable[[], Awaitable[str | None]]) -> str | None:
        """Raises whatever `ask` raises."""
        if key not in self._answers:
            self._answers[key] = asyncio.ensure_future(ask())
            self._answers[key].add_done_callback(partial(self._expire, key))
        return await asyncio.shield(self._answers[key])

    def _expire(self, key: Hashable, answer: asyncio.Future[str | None]) -> None:
        life = VERSION_RETRY if answer.cancelled() or answer.exception() else RUNC_VERSION_LIFE
        answer.get_loop().call_later(life, self._answers.pop, key)

    def close(self) -> None:
        for answer in self._answers.values():
            answer.cancel()


def runc_rewrites_on_update(version: str) -> bool:
    """Whether `runc update` rewrites the device rules, as every release before 1.0.0 does."""
    return bool(re.match(r"0\.|1\.0\.0[-~.]?rc", version))


def runc_needs_links(version: str) -> bool:
    """Whether it leaves a device out of the systemd unit if /dev/char has no link to it."""
    return bool(re.match(r"1\.1\.[3-6](?![0-9])", version))
