"""The versions of the runtimes. runc's decides whether an update rewrites the device rules."""

import re

from reconciler.base import child
from reconciler.base.errors import UnreadableError

_VERSION = re.compile(rb"[0-9]+\.[0-9]+\.?[0-9]*[\w~+.-]*")


async def of(binary: str, seconds: float) -> str | None:
    try:
        match = _VERSION.search((await child.output([binary, "--version"], seconds)).partition(b"\n")[0])
    except UnreadableError:
        return None
    return match[0].decode() if match else None


def runc_rewrites_on_update(version: str) -> bool:
    """Every release before 1.0.0 does."""
    return bool(re.match(r"0\.|1\.0\.0[-~.]?rc", version))
