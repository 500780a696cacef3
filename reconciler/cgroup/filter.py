"""A container's whole device filter. On a hybrid host both hierarchies must allow."""

import os
from collections.abc import Callable, Hashable, Sequence, Set
from dataclasses import dataclass

from reconciler.base.errors import GoneError
from reconciler.cgroup.directory import Directory
from reconciler.cgroup.hierarchy import Hierarchy
from reconciler.cgroup.ledger import Ledger, Memory
from reconciler.cgroup.v1 import V1Layer, V1View
from reconciler.cgroup.v2 import V2Layer, V2View
from reconciler.core.devices import Device, Grant, Request
from reconciler.core.evidence import RuleSet
from reconciler.core.goal import Goal, Layer, Step, View


@dataclass(frozen=True, slots=True)
class Actual:
    """What the kernel allowed when the filter was read."""

    views: Sequence[View]

    @property
    def fingerprint(self) -> Hashable:
        return tuple(view.fingerprint for view in self.views)

    @property
    def unsettled(self) -> bool:
        return any(view.unsettled for view in self.views)

    @property
    def has_list(self) -> bool:
        return any(isinstance(view, V1View) and view.layer.ledger for view in self.views)

    @property
    def has_copies(self) -> bool:
        """A program of ours is attached, which its owner cannot detach."""
        return any(isinstance(view, V2View) and view.has_copies for view in self.views)

    @property
    def is_crowded(self) -> bool:
        """It has more v1 child cgroups than we look at."""
        return any(isinstance(view, V1View) and view.is_crowded for view in self.views)

    def allows(self, request: Request) -> bool:
        return all(view.allows(request) for view in self.views)

    def owner_allows(self, request: Request) -> bool:
        return all(view.owner_allows(request) for view in self.views)

    def denials(self, devices: Sequence[Device]) -> dict[Device, str]:
        found: dict[Device, str] = {}
        for view in self.views:
            for device in devices:
                if denier := view.denier(device):
                    found[device] = f"{found[device]}; {denier}" if device in found else denier
        return found

    def beyond_reach(self, device: Device) -> bool:
        return any(view.beyond_reach(device) for view in self.views)

    def witnesses(self) -> set[Request]:
        return {request for view in self.views for request in view.witnesses()}

    def rule_sets(self, majors: Set[int], started: int) -> tuple[RuleSet, ...]:
        found = [rules for view in self.views for rules in view.rule_sets(majors, started)]
        # On a hybrid host the hook writes to the v1 list, so a program's silence proves nothing.
        return tuple(rules._replace(is_first=False) for rules in found) if self.has_list else tuple(found)

    def outlived(self) -> set[Grant]:
        return {grant for view in self.views for grant in view.outlived()}

    def plan(self) -> list[Step]:
        return [step for view in self.views for step in view.plan()]


class DeviceFilter:
    def __init__(
        self,
        hierarchies: Sequence[Hierarchy],
        cgroup: str,
        inode: int,
        subgroup: str = "",
        elsewhere: Callable[[Hierarchy], str | None] = lambda _: None,
        devs: Sequence[str] = (),
        memory: Memory | None = None,
    ) -> None:
        """Opens `cgroup`, which must still have that inode in the first hierarchy that has it.

        `subgroup` names the child that the runtime runs the processes in, if there is one. In a hierarchy
        without the cgroup, `elsewhere` says where the processes are; that place is only ever read.
        `devs` are the host's /dev directories.
        """
        self.own: list[tuple[Hierarchy, Directory]] = []
        self._directories: list[Directory] = []
        self._layers: list[Layer] = []
        self._devs = devs
        try:
            for hierarchy in hierarchies:
                if chain := self._open(hierarchy, cgroup, subgroup):
                    if not self.own:
                        if os.fstat(chain[0].fd).st_ino != inode:
                            raise GoneError
                        self.ledger = Ledger(chain[0], memory)
                    self.own += [(hierarchy, directory) for directory in chain]
                    self._add(hierarchy, chain, own=True)
                elif (place := elsewhere(hierarchy)) is not None and (chain := self._open(hierarchy, place)):
                    self._add(hierarchy, chain, own=False)
            if not self.own:
                raise GoneError
        except BaseException:
            self.close()
            raise

    def _open(self, hierarchy: Hierarchy, cgroup: str, subgroup: str = "") -> list[Directory]:
        start = len(self._directories)
        try:
            self._directories.append(Directory.open(cgroup, hierarchy.directory(cgroup) + "/"))
            if subgroup:
                self._directories.append(self._directories[-1].child(subgroup))
        except (GoneError, NotADirectoryError):
            pass
        return self._directories[start:]

    def _add(self, hierarchy: Hierarchy, chain: list[Directory], *, own: bool) -> None:
        if hierarchy.version == 1:
            self._layers.append(V1Layer(chain, self.ledger if own else None, self._devs))
        else:
            self._layers.append(V2Layer(chain, own=own))

    def read(self, goal: Goal) -> Actual:
        return Actual([layer.read(goal) for layer in self._layers])

    @property
    def highest_descriptor(self) -> int:
        return max(directory.fd for directory in self._directories)

    def was_written(self) -> None:
        for layer in self._layers:
            if isinstance(layer, V1Layer):
                layer.forget_probe()

    def close(self) -> None:
        for layer in self._layers:
            layer.close()
        for directory in self._directories:
            directory.close()
        self._layers, self._directories = [], []
