"""A pass that is as long as a test wants."""

import asyncio
import os

from . import around, patch, replace


@patch
def shown_after(seconds):
    from reconciler.output import progress

    replace(progress, DELAY=seconds)


@patch
def repairs_wait_for(flag):
    """Each repair lets the other tasks run, and then waits until the file exists."""
    from reconciler.reconcile import lookups

    @around(lookups, "lift_guard")
    async def wait(real, *arguments):
        await asyncio.sleep(0.01)
        while not os.path.exists(flag):  # noqa: ASYNC110, ASYNC240
            await asyncio.sleep(0.01)
        await real(*arguments)
