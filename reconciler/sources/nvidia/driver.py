"""Keeps the inventory current. A GPU whose file hangs or fails leaves the others readable."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from reconciler.base import clock
from reconciler.base.errors import UnreadableError, reason
from reconciler.base.health import Health
from reconciler.base.threads import BlockingCalls
from reconciler.config import Paths
from reconciler.core.findings import Finding
from reconciler.core.inventory import Gpu, Inventory, UnreadableGpu
from reconciler.sources.nvidia import hostnodes, procfs


class DriverSource:
    def __init__(self, paths: Paths, health: Health) -> None:
        self.health = health
        self.inventory = Inventory()
        self.stale_nodes: list[Finding] = []
        self.instances_listed_at = 0.0  # in seconds since boot
        self._paths = paths
        self._calls = BlockingCalls[str, Any]()

    async def refresh(self, seconds: float) -> None:
        """Reads the inventory again. If that fails, the last good one is kept."""
        proc = self._paths.proc
        addresses = await self._calls.run_one("gpus", partial(procfs.read_addresses, proc), seconds)
        if isinstance(addresses, Exception):
            self._give_up(_cause(addresses))
            return
        calls: dict[str, Callable[[], object]] = {a: partial(procfs.read_gpu, proc, a) for a in addresses}
        try:
            registered = procfs.read_registered(proc)
        except UnreadableError as error:
            self.health.down(str(error))
            return
        previous = self.inventory
        is_same_load = previous.registered == registered
        if not (is_same_load and previous.mig_minors):
            calls["mig-minors"] = partial(procfs.read_mig_minors, proc)
        calls["mig-instances"] = partial(procfs.read_mig_instances, proc)
        began = clock.since_boot()
        read = await self._calls.run(calls, seconds)
        if addresses and all(isinstance(read[address], TimeoutError) for address in addresses):
            self._give_up(_cause(TimeoutError()))
            return

        # If reading a GPU only timed out, keep what we already knew about it.
        known = {gpu.address: gpu for gpu in previous.gpus} if is_same_load else {}
        gpus: list[Gpu | UnreadableGpu] = []
        problems = []
        for address in addresses:
            gpu = read[address]
            if isinstance(gpu, Exception):
                gpu = UnreadableGpu(address.lower(), _cause(gpu))
            if isinstance(gpu, UnreadableGpu):
                problems.append(str(gpu))
            gpus.append(known.get(gpu.address, gpu) if isinstance(read[address], TimeoutError) else gpu)
        mig_minors = read.get("mig-minors", previous.mig_minors)
        if isinstance(mig_minors, Exception):
            problems.append(f"the mig-minors table cannot be read: {_cause(mig_minors)}")
            mig_minors = {}
        inventory = procfs.inventory_of(registered, gpus, mig_minors, previous)
        if isinstance(instances := read["mig-instances"], frozenset):
            inventory, self.instances_listed_at = replace(inventory, mig_instances=instances), began
        if inventory != self.inventory:
            self.inventory = inventory
        self.refresh_majors()  # a major may have changed while we waited for a GPU
        self.health.report("; ".join(problems))

    async def check_nodes(self, seconds: float) -> None:
        """Looks for stale host nodes. It uses a thread, because the driver root's file system may hang."""
        stale = hostnodes.stale(self._paths, self.inventory)
        found = await self._calls.run_one("nodes", lambda: list(stale), seconds)
        self.stale_nodes = [] if isinstance(found, Exception) else found

    def _give_up(self, why: str) -> None:
        self.refresh_majors()
        self.health.down(why)

    def refresh_majors(self) -> None:
        """Reads only /proc/devices, which never waits for the driver."""
        if moved := procfs.moved_majors(self._paths.proc, self.inventory):
            self.inventory = replace(self.inventory, registered=moved)


def _cause(error: Exception) -> str:
    return "reading the driver's procfs files timed out" if isinstance(error, TimeoutError) else reason(error)
