"""Child processes, for programs and calls that may hang forever.

A thread that waits for a FUSE server cannot be killed, and keeps its process from exiting. With `run_calls`
only the child is stuck. It has already sent its results, and does not hold our stdout or stderr open.
"""

import asyncio
import os
import pickle
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from subprocess import DEVNULL, PIPE, Popen
from typing import TypeVar

from reconciler.base.errors import UnreadableError, reason
from reconciler.base.threads import STALL, BlockingCalls, in_thread

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

_START = 10.0  # seconds for Python to start on a busy node
_EXIT = 0.5


async def output(
    command: Sequence[str], seconds: float, env: Mapping[str, str] | None = None, stdin: bytes = b""
) -> bytes:
    try:
        child = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE if stdin else DEVNULL, stdout=PIPE, stderr=DEVNULL, env=env
        )
    except OSError as error:
        raise UnreadableError(f"cannot start {command[0]}: {reason(error)}") from error
    try:
        async with asyncio.timeout(seconds):
            stdout, _ = await child.communicate(stdin or None)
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


async def python_output(arguments: Sequence[str], seconds: float, stdin: bytes = b"") -> bytes:
    command, env = _python(*arguments)
    return await output(command, seconds, env, stdin)


def _python(*arguments: str) -> tuple[list[str], dict[str, str]]:
    """The command and environment for a Python that finds our modules, and none in the current directory."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return [sys.executable, "-P", *arguments], env


async def run_calls(calls: Mapping[K, Callable[[], T]], seconds: float) -> dict[K, T | Exception]:
    """Like `BlockingCalls.run`. The keys, the calls and their results must be picklable."""
    if not calls:
        return {}
    try:
        command, env = _python("-m", __name__)
        child = await in_thread(lambda: Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=env))
    except OSError as error:
        return dict.fromkeys(calls, UnreadableError(f"cannot start {sys.executable}: {reason(error)}"))

    def exchange() -> dict[K, T | Exception]:
        assert child.stdin
        assert child.stdout
        with child.stdout:
            with child.stdin:
                pickle.dump((dict(calls), seconds), child.stdin)
            results: dict[K, T | Exception] = pickle.load(child.stdout)
        return results

    try:
        async with asyncio.timeout(_START + 2 * STALL * len(calls) + seconds):
            return await in_thread(exchange)
    except TimeoutError as error:
        return dict.fromkeys(calls, error)
    except (OSError, EOFError, pickle.UnpicklingError):
        return dict.fromkeys(calls, UnreadableError("the child process exited without a result"))
    finally:
        child.kill()
        await asyncio.wait([in_thread(child.wait)], timeout=_EXIT)


def _serve() -> None:
    calls, seconds = pickle.load(sys.stdin.buffer)
    pickle.dump(asyncio.run(BlockingCalls[Hashable, object]().run(calls, seconds)), sys.stdout.buffer)
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    _serve()
