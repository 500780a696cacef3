"""Tells whether the device programs on a v2 cgroup have changed, after an event that says that they may have.

Most such events come from monitoring agents. Before mid-2024 (commit 702eb71fd650) even the closing of an
O_PATH descriptor raised one. So the cgroup stays open, or each question would raise the next event.
"""

from reconciler.cgroup import bpf
from reconciler.cgroup.directory import Directory
from reconciler.cgroup.hierarchy import Hierarchy


class AttachedPrograms:
    def __init__(self, hierarchy: Hierarchy, cgroup: str) -> None:
        """Raises GoneError or OSError."""
        self.directory = Directory.open(cgroup, hierarchy.directory(cgroup) + "/")
        self._ids: tuple[int, ...] = ()

    def have_changed(self) -> bool:
        """Since the last call. At the first, whether there are any."""
        earlier = self._ids
        try:
            self._ids = bpf.query(self.directory.fd)[0]
        except OSError:
            return False  # the cgroup is gone, or a check of the container reports this
        return self._ids != earlier

    def close(self) -> None:
        self.directory.close()
