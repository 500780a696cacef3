"""The soak must fail for each kind of fault that it looks for. The soak itself is not part of CI."""

import pytest

from tests.e2e import steps
from tests.rig import GPUS, wait_until

from . import actions, readings, workloads
from .node import Node
from .readings import HISTORY_SIZE, MEMORY

PROGRAMS = "attached BPF programs"


def judge(name, *, killed=(), last):
    """The figures are those of the daemons that were killed, and then those of the last one."""
    series = [{name: value} for value in (*killed, *last)]
    readings.check_flat(readings.first_and_last(series, series[len(killed) :]))


@pytest.mark.parametrize(
    ("name", "killed", "last"),
    [
        ("descriptors", [], [30, 31]),
        ("descriptors", [40, 40, 40], [30, 30, 30, 30, 31, 31]),
        ("inotify watches", [], [20, 21, 22, 23, 24, 25]),
        (MEMORY, [], [60_000, 60_700, 61_400, 62_100, 62_800, 63_500]),
        (PROGRAMS, [10, 10, 11], [12, 12, 12]),
        (HISTORY_SIZE, [], [2000, 2000]),
    ],
)
def test_growth_fails(name, killed, last):
    with pytest.raises(AssertionError, match=f"{name} went from"):
        judge(name, killed=killed, last=last)


@pytest.mark.parametrize(
    ("name", "killed", "last"),
    [
        ("descriptors", [], [29, 30, 30, 30, 30, 31]),
        (MEMORY, [50_000, 50_000, 50_000], [60_000, 60_100, 60_200, 60_200, 60_300, 63_000]),
        (HISTORY_SIZE, [30, 200, 500], [900, 1030, 1000]),
    ],
)
def test_one_odd_reading_and_bounded_growth_pass(name, killed, last):
    judge(name, killed=killed, last=last)


def test_the_kernel_shows_a_loss_a_repair_and_a_wrong_grant(rig_v1):
    node = Node(rig_v1, prevent=False, seed=0)
    node.populate([workloads.cri_pod, workloads.pod_without_gpu])
    with_gpu, without = node.long_lived

    actions.rewrite_all(node)
    assert node.missing(with_gpu) == with_gpu.given
    reading = readings.take(node)
    assert not node.missing(with_gpu)
    assert all(reading[name] > 0 for name in readings.OF_THE_PROCESS)
    node.service.stop()

    rig_v1.write(f"{without.container.directory}/devices.allow", f"c {GPUS[0].number} rw")
    with pytest.raises(AssertionError, match=f"can open .*{GPUS[0].number}"):
        node.check_access()


def test_a_failed_start_is_excused_only_if_the_daemon_left_the_container_alone(rig_v1):
    node = Node(rig_v1, prevent=False, seed=0)
    node.populate([workloads.cri_pod])
    actions.rewrite_all(node)
    node.settle()
    node.clear_failed_start()

    # The node is not told that this one started.
    unlisted = workloads.cri_pod(node, GPUS[:1])
    steps.replay_systemd(rig_v1, unlisted.container)
    wait_until(lambda: len(node.service.changed_containers()) == 2, "the daemon to log both repairs")
    with pytest.raises(AssertionError, match=f"changed .*{unlisted.container.id[:12]}"):
        node.clear_failed_start()
