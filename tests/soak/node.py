"""A node's containers, and the checks of what the kernel lets each of them open."""

import contextlib
import itertools
import random
from collections import Counter

from reconciler.cgroup.recordstore import RECORD_ATTRIBUTE
from tests.rig import GPUS, wait_until
from tests.rig.container import Prober
from tests.support.container import NULL

from .service import Service
from .workloads import LONG_LIVED, PROBED


class Node:
    def __init__(self, rig, prevent, seed):
        self.rig, self.prevent = rig, prevent
        self.random = random.Random(seed)
        self.counts = Counter()
        self.service = Service(rig, prevent, self.counts)
        self.long_lived, self.short_lived = [], []
        self._pods, self._numbers = [], itertools.count(1)
        self._started = set()  # short ids, as in the daemon's log

    @property
    def workloads(self):
        return self.long_lived + self.short_lived

    @property
    def with_gpus(self):
        return [workload for workload in self.workloads if workload.given]

    def new_name(self, kind):
        return f"{kind}-{next(self._numbers)}"

    def allocate(self, *new_pods):
        self._pods += new_pods
        self.rig.kubelet.allocate(*self._pods)

    def populate(self, kinds=LONG_LIVED):
        self.rig.toolkit.configure()
        self.allocate()
        for kind, gpu in zip(kinds, itertools.cycle(GPUS)):
            self.long_lived.append(self._checked_start(self.create(kind, [gpu])))

    def create(self, kind, gpus=None):
        workload = kind(self, gpus or self.random.sample(GPUS, self.random.choice((1, 1, 2, 3))))
        self.counts["containers started"] += 1
        self._started.add(workload.container.id[:12])
        return workload

    def clear_failed_start(self):
        """Fails if the daemon changed the container, because then it may have caused the failure."""
        changed = sorted(self.service.changed_containers() - self._started)
        assert not changed, f"the daemon changed {changed}, which then failed to start"
        for pod in set(self._pods) - {workload.pod for workload in self.workloads}:
            self._remove_pod(pod)

    def start(self, kind):
        self.short_lived.append(self._checked_start(self.create(kind)))

    def restart(self, workload):
        """The new run has the old one's id and cgroup path."""
        old = workload.container
        old.close()
        self.rig.containers.remove(old)
        self.rig.docker("restart", "--time=0", old.id)
        workload.container = self.rig.docker.container(old.name)
        workload.is_prevented = workload.lost_unrecorded = workload.config_changed_unrecorded = False
        self._checked_start(workload)
        self.counts["containers restarted"] += 1

    def _checked_start(self, workload):
        assert not self.missing(workload), f"{workload.container.name} started without its devices"
        return workload

    def remove(self, workload):
        self.short_lived.remove(workload)
        workload.container.remove()
        if workload.pod:
            self._remove_pod(workload.pod)

    def _remove_pod(self, pod):
        """As the kubelet does, or the daemon would rightly go on watching the pod's cgroup."""
        parent = self.rig.kubelet.cgroup_parent(pod)
        if self.rig.version == 2:
            self.rig.systemctl("stop", parent)
        else:
            self.rig.sh('rmdir /sys/fs/cgroup/*"$1"', parent)
        if pod in self._pods:
            self._pods.remove(pod)
            self.allocate()

    def missing(self, workload):
        """Asks the kernel. It fails at once if a device opens that the container was not given."""
        name, allowed = workload.container.name, workload.container.allowed(PROBED)
        self.counts["device checks"] += len(PROBED)
        wrong = sorted(allowed & workload.forbidden)
        assert not wrong, f"{name} can open {wrong}, but was given only {sorted(workload.given)}"
        assert NULL in allowed, f"{name} cannot open /dev/null"
        return workload.given - allowed

    def check_access(self):
        """What must hold after every action, with or without a daemon."""
        for workload in self.workloads:
            missing = self.missing(workload)
            assert not (missing and workload.is_prevented), (
                f"{workload.container.name} lost {sorted(missing)} in spite of prevention"
            )

    @contextlib.contextmanager
    def watching(self, workload):
        """Tries its forbidden devices in a tight loop, to catch a grant that lasts only for a moment."""
        container = workload.container
        # The container's own probe must stay free for the other checks.
        prober = Prober(self.rig, container.name, container.pid, container.cgroup)
        with contextlib.closing(prober), prober.watching(workload.forbidden) as tally:
            yield
        self.counts["device checks in a tight loop"] += tally.allowed + tally.denied
        assert not tally.allowed, f"{container.name} could open a forbidden device for a moment"

    def unrecorded(self, workloads):
        return [each for each in workloads if RECORD_ATTRIBUTE not in each.container.attributes()]

    def may_be_unproven(self, workload):
        """The one case here in which a container may stay `unknown` until an operator vouches for it.

        Before a daemon first saw it, a loss on v1 erased the hook's rules, and the toolkit's config
        changed. Only its mounts are left.
        """
        is_trace_gone = self.rig.version == 1 and workload.lost_unrecorded
        return is_trace_gone and workload.config_changed_unrecorded

    def settle(self):
        """Starts the daemon if need be, and waits until every container has its devices and is reported."""
        self.service.wait_until_ready()
        for workload in self.with_gpus:
            self.wait_for_devices(workload)
        self.wait_for_report(self.with_gpus, ("ok", "repaired"))
        if self.prevent and self.rig.version == 2:
            for workload in self.with_gpus:
                if not workload.is_prevented:
                    workload.container.wait_for_prevention(workload.given)
                    workload.is_prevented = True
        self.check_access()

    def wait_for_devices(self, workload):
        def is_whole():
            self.service.check_alive()
            if self.missing(workload) and self.may_be_unproven(workload):
                self._vouch_if_asked(workload)
            return not self.missing(workload)

        container = workload.container
        wait_until(is_whole, lambda: f"{container.name} to get back {sorted(self.missing(workload))}")

    def _vouch_if_asked(self, workload):
        container, report = workload.container, self.service.report()
        if report.state(container) == "unknown" and "unproven-devices" in report.codes(container):
            assert self.missing(workload) == workload.given, f"{container.name} got devices without proof"
            self.counts["unknown until vouched for"] += 1
            self.rig.run("reconciler", "once", container.id, "--trust-mounts")
            workload.lost_unrecorded = False

    def wait_for_report(self, workloads, states):
        def others():
            report = self.service.report()
            found = {each.container.name: report.state(each.container) for each in workloads}
            return {name: state for name, state in found.items() if state not in states}

        wait_until(lambda: not others(), lambda: f"these to be {' or '.join(states)}: {others()}")
