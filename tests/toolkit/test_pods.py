"""A pod gets back what it was given, as far as its allocation goes."""

import pytest

from tests.rig import GPUS, INSTANCES, MODESET, Pod, Unsupported, devices_of, installed, plugin

from .cases import NOTHING, Case
from .devices import INFINIBAND, WHOLE_NODE, devices_of_instance
from .setups import CDI, LEGACY, REAL_LEGACY, on

pytestmark = [pytest.mark.kernel, pytest.mark.parametrize("observer", ["daemon", "once"])]

GREEDY = "--env=NVIDIA_VISIBLE_DEVICES=all"
ONE, TWO, INSTANCE = devices_of(GPUS[0]), devices_of(*GPUS[1:3]), devices_of_instance(INSTANCES[1])
# By default the plugin's CDI spec calls two hooks that toolkit 1.17 does not have.
FOR_1_17 = "--cdi-disable-hooks=disable-device-node-modification,update-application-profile"
MIG = {"resource": "nvidia.com/mig-1g.5gb"}
SHARED = {"config": {"sharing": {"timeSlicing": {"resources": [{"name": plugin.GPU, "replicas": 2}]}}}}


class Pods:
    def __init__(self, trial):
        self._trial, self._pods = trial, []

    def start(self, pod, allotted, *options, gets=None):
        """The kubelet saves an allocation before it creates the container."""
        self._pods.append(pod)
        self._trial.rig.kubelet.allocate(*self._pods)
        gets = allotted if gets is None else gets
        self._trial.start(
            Case(pod.name, lambda rig: rig.kubelet.run_cri(pod, *options), gets, allotted=allotted)
        )


@on(LEGACY + CDI)
def test_an_allocation_limits_and_never_grants(trial, observer):
    pods = Pods(trial)
    pods.start(Pod("two", GPUS[1:3]), TWO)
    pods.start(Pod("instance", INSTANCES[1:]), INSTANCE)
    pods.start(Pod("greedy", GPUS[:1]), ONE, GREEDY, gets=WHOLE_NODE)
    pods.start(Pod("greedy-instance", INSTANCES[1:]), INSTANCE, GREEDY, gets=WHOLE_NODE)
    pods.start(Pod("plain-runc", GPUS[:1]), ONE, "--runc-binary=runc", gets=NOTHING)
    if observer == "daemon":
        trial.seen_healthy()
    else:
        report = trial.first_seen_after_a_loss()
        assert "hook-never-ran" in report.codes(trial.subjects["plain-runc"].container)


@on(REAL_LEGACY + CDI)
def test_the_real_plugins_answers(trial, observer):
    try:
        installed.device_plugin()
    except Unsupported as reason:
        pytest.skip(str(reason))
    trial.configure(lists_by_mount=True)
    pods = Pods(trial)

    def start(name, ids, allotted, *flags, options=(), gets=None, **keywords):
        answer = plugin.allocate(trial.rig, ids, "--mig-strategy=mixed", *flags, **keywords)
        pods.start(Pod(name, answer=answer), allotted, *options, gets=gets)

    one, two, instance = [GPUS[0].uuid], [gpu.uuid for gpu in GPUS[1:3]], [INSTANCES[1].uuid]
    start("default", two, TWO)
    start("index", one, ONE, "--device-id-strategy=index")
    start("replica", [f"{GPUS[0].uuid}::1"], ONE, **SHARED)
    start("device-specs", one, ONE, "--pass-device-specs", gets=ONE | {MODESET})
    with_mofed = INFINIBAND if trial.setup.mofed_takes_the_gpus else ONE | INFINIBAND
    start("mofed", one, ONE, "--mofed-enabled", gets=with_mofed)
    start("instance", instance, INSTANCE, **MIG)
    start("instance-index", instance, INSTANCE, "--device-id-strategy=index", **MIG)
    start("greedy", one, ONE, options=[GREEDY], gets=WHOLE_NODE)
    if not trial.setup.reads_only_the_variable:
        start("volume-mounts", two, TWO, "--device-list-strategy=volume-mounts")
    if trial.setup.mode == "cdi":
        start("cdi-annotations", two, TWO, "--device-list-strategy=cdi-annotations", FOR_1_17)
        start("cdi-cri", instance, INSTANCE, "--device-list-strategy=cdi-cri", FOR_1_17, **MIG)

    if observer == "daemon":
        trial.seen_healthy()
    else:
        trial.first_seen_after_a_loss()
