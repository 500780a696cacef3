"""A container's whole device filter. On a hybrid host both hierarchies must allow."""

import os
from collections.abc import Callable, Sequence, Set
from typing import Protocol

from reconciler.base.errors import GoneError
from reconciler.cgroup.directory import Directory, Hierarchy
from reconciler.cgroup.lxc import LxcLayer
from reconciler.cgroup.recordstore import RecordStore
from reconciler.cgroup.v1 import V1Layer
from reconciler.cgroup.v2 import V2Layer
from reconciler.core.devices import Device
from reconciler.core.filters import ActualFilter, DesiredFilter, View


class Layer(Protocol):
    """A container's cgroups in one hierarchy."""

    def read(self, desired: DesiredFilter) -> View: ...

    def close(self) -> None: ...


class DeviceFilter:
    def __init__(
        self,
        hierarchies: Sequence[Hierarchy],
        cgroup: str,
        inode: int,
        *,
        subgroup: str,
        elsewhere: Callable[[Hierarchy], str | None],
        devs: Sequence[str],
        open_store: Callable[[Directory], RecordStore],
        read_only: bool,
        lxc_name: str,
    ) -> None:
        """Opens `cgroup`, which must still have that inode in the first hierarchy that has it.

        `subgroup` names the child that the runtime runs the processes in, if there is one. In a hierarchy
        without the cgroup, `elsewhere` says where the processes are; that place is only ever read.
        `devs` are the host's /dev directories. With `read_only`, no plan has a write.
        `lxc_name` is set for a container that LXC runs.
        """
        self.own: list[tuple[Hierarchy, Directory]] = []
        self._directories: list[Directory] = []
        self._layers: list[Layer] = []
        self._devs = devs
        self._lxc_name = lxc_name
        self._users = 1
        try:
            for hierarchy in hierarchies:
                if chain := self._open(hierarchy, cgroup, subgroup):
                    if not self.own:
                        if os.fstat(chain[0].fd).st_ino != inode:
                            raise GoneError
                        self.store = open_store(chain[0])
                    self.own += [(hierarchy, directory) for directory in chain]
                    self._add(hierarchy, chain, own=not read_only)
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
            self._layers.append(V1Layer(chain, self.store if own else None, self._devs))
        elif own and self._lxc_name:
            self._layers.append(LxcLayer(chain, self._lxc_name, self.store))
        else:
            self._layers.append(V2Layer(chain, own=own))

    def read(self, desired: DesiredFilter) -> ActualFilter:
        return ActualFilter([layer.read(desired) for layer in self._layers])

    def probe(self, desired: DesiredFilter, devices: Set[Device]) -> set[Device]:
        """Those that are denied, for a filter whose v2 programs are hidden. Raises OSError."""
        denied = set[Device]()
        for layer in self._layers:
            if isinstance(layer, V2Layer):
                refused = layer.probe(devices, self._devs)
                denied.update(device for device in devices if device.request in refused)
            else:
                view = layer.read(desired)
                denied.update(device for device in devices if not view.allows(device.request))
        return denied

    @property
    def highest_descriptor(self) -> int:
        return max(directory.fd for directory in self._directories)

    @property
    def has_children(self) -> bool:
        """Whether it has v1 child cgroups. Each has a list to read, and a tenant can make any number."""
        return any(isinstance(layer, V1Layer) and layer.has_children() for layer in self._layers)

    def was_written(self) -> None:
        for layer in self._layers:
            if isinstance(layer, V1Layer):
                layer.forget_probe()

    def hand_back(self) -> None:
        for layer in self._layers:
            if isinstance(layer, V2Layer):
                layer.hand_back()

    def share(self) -> "DeviceFilter":
        """Keeps it open until one more `close`, so that no descriptor is closed while a thread uses it."""
        self._users += 1
        return self

    def close(self) -> None:
        self._users -= 1
        if self._users > 0:
            return
        for layer in self._layers:
            layer.close()
        for directory in self._directories:
            directory.close()
        self._layers, self._directories = [], []
