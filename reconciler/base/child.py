"""Runs a program with a timeout, and returns its output."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from subprocess import DEVNULL, PIPE

from reconciler.base.errors import UnreadableError, reason


async def output(command: Sequence[str], seconds: float, env: Mapping[str, str] | None = None) -> bytes:
    try:
        child = await asyncio.create_subprocess_exec(
            *command, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL, env=env
        )
    except OSError as error:
        raise UnreadableError(f"cannot start {command[0]}: {reason(error)}") from error
    try:
        async with asyncio.timeout(seconds):
            stdout, _ = await child.communicate()
    except TimeoutError as error:
        raise UnreadableError(f"no answer in {seconds:g} s") from error
    finally:
        if child.returncode is None:
            # A child stuck in a driver cannot be killed, so the wait is short.
            with suppress(ProcessLookupError, TimeoutError):
                child.kill()
                async with asyncio.timeout(1):
                    await child.wait()
    if child.returncode:
        raise UnreadableError(f"the program ended with status {child.returncode}")
    return stdout
