"""A container's recent refusals, as the daemon serves them to root and as `explain` fetches them."""

from contextlib import suppress

from pydantic import BaseModel

from reconciler.base import clock
from reconciler.base.errors import UnreadableError
from reconciler.base.threads import in_thread
from reconciler.config import Config
from reconciler.daemon import client
from reconciler.incidents.outages import subject_of
from reconciler.incidents.search import Search
from reconciler.output.report import RefusalReport
from reconciler.reconcile.engine import Engine

ROUTE = "/refusals/"  # and then the inode of the container's cgroup


class Answer(BaseModel):
    refusals: list[RefusalReport]


async def answer(engine: Engine, route: str) -> Answer:
    inode = route.removeprefix(ROUTE)
    tracked = next((each for each in engine.registry if str(each.cgroup.inode) == inode), None)
    if not tracked or not tracked.state.description:
        return Answer(refusals=[])
    recent, own = list(tracked.refusals.recent.values()), tracked.state.desired.needed
    search = Search(engine.host.config.paths.proc, engine.host.hierarchies, subject_of(tracked.state))
    processes = await in_thread(lambda: [search.refused(each) for each in recent])
    known = (*engine.host.inventory.numbered(each.device for each in recent), *own)
    paths, booted_at = {device.pair: device.path for device in known}, clock.booted_at()
    return Answer(
        refusals=[
            RefusalReport(
                at=clock.rfc3339(booted_at + refusal.at),
                number="{}:{}".format(*refusal.device),
                path=paths.get(refusal.device),
                is_expected=any(device.pair == refusal.device for device in own),
                pid=process.pid or None,
                container_pid=process.container_pid or None,
                command=process.command,
            )
            for refusal, process in zip(recent, processes, strict=True)
        ]
    )


async def fetch(config: Config, inode: int) -> list[RefusalReport] | None:
    """None unless a daemon with an observer answers."""
    for socket in client.sockets(config):
        with suppress(UnreadableError):
            found = await client.ask_as_root(config, socket, f"{ROUTE}{inode}", Answer)
            if found:
                return found.refusals
    return None
