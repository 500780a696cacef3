"""The workbench and the namespace rig, as the scenarios see them."""

import functools

from tests.e2e import steps
from tests.rig import GPUS, devices_of
from tests.workbench.cgroup import Cgroup
from tests.workbench.files import with_companions


class WorkbenchSite:
    wipes = (Cgroup.wipe, Cgroup.erase)

    def __init__(self, bench):
        self._bench = bench

    def gpu_container(self):
        return self._bench.healthy(2), with_companions(2)

    def plain_container(self):
        return self._bench.container()

    def once(self, dry_run=False, **settings):
        self._bench.configure(**settings)
        return self._bench.once(dry_run=dry_run)

    def start(self, **settings):
        self._bench.configure(**settings)
        return self._bench.daemon()


class RigSite:
    """On v1 the rig must have runc rc93, under which an update takes the GPUs."""

    def __init__(self, rig):
        self._rig = rig
        wipes = {1: (steps.docker_update, steps.replay_systemd), 2: (steps.reload, steps.set_property)}
        self.wipes = [functools.partial(wipe, rig) for wipe in wipes[rig.version]]

    def gpu_container(self):
        return self._rig.docker.run(f"--gpus=device={GPUS[0].uuid}"), devices_of(GPUS[0])

    def plain_container(self):
        return self._rig.docker.run()

    def once(self, dry_run=False, **settings):
        self._rig.reconciler.configure(**settings)
        return self._rig.reconciler.audit() if dry_run else self._rig.reconciler.once()

    def start(self, **settings):
        self._rig.reconciler.configure(sweep_interval=3600, **settings)
        return self._rig.reconciler.start()
