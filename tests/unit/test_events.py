"""The wording, folding and limits of Events, with a clock of the test's own."""

from collections import Counter

import pytest

from reconciler.incidents.incident import AffectedProcess, Ending, Trigger, TriggerKind
from reconciler.kubernetes import notices, outbox
from reconciler.kubernetes.outbox import BURST, REFILL_TIME, Delivery, Outbox

from .incidents import incident

UID = "0f8c2a52-7b1e-4c9d-8a06-5d2e9b7c4f10"
RELOAD = Trigger(TriggerKind.DAEMON_RELOAD, "systemd was reloaded by PID 310 in snapd.service")


def of_pod(name="train", cgroup=f"/kubepods/pod{UID}/abc", **fields):
    found = incident(100, **fields)
    subject = found.subject._replace(namespace="ml", pod=name, container="main", cgroup=cgroup)
    return found._replace(subject=subject)


class Box:
    def __init__(self):
        self.counts = Counter()
        self.outbox = Outbox(lambda: self.counts.update(["dropped"]))

    def add(self, now, name="train", **fields):
        self.outbox.add(notices.restored(of_pod(name, **fields)), now)

    def write(self, now):
        due = self.outbox.due(now, 10_000)
        self.outbox.settle(Delivery(written=due), now)
        return due


@pytest.fixture
def box():
    return Box()


def test_the_messages_give_the_cause_the_length_and_the_processes():
    suspects = (AffectedProcess(338, 102, "train.py"), AffectedProcess(340, 107.6, "sh"))
    repaired = of_pod(seconds=7.6, trigger=RELOAD, processes=suspects)
    cause = "because systemd was reloaded by PID 310 in snapd.service (daemon-reload)."
    assert (
        notices.lost(repaired, is_dry_run=False).message == f"Container main lost access to its GPUs {cause}"
    )
    assert notices.restored(repaired).message == (
        f"Container main has its GPUs again after 7.6 s. Access was lost {cause} "
        "Restart these processes, which started without a GPU: train.py (PID 338 on the node). "
        "These processes may have started without a GPU, and need a restart if they did: "
        "sh (PID 340 on the node)."
    )
    assert "after 7.6 s or more." in notices.restored(repaired._replace(is_exact=False, good_at=0)).message


def test_a_refused_process_is_named_by_its_pid_in_the_container():
    refused = AffectedProcess(338, 50, "train.py", container_pid=7, refused_at=102)
    others = refused._replace(pid=339, container_pid=8, has_gpu_open=True), refused._replace(is_running=False)
    message = notices.restored(of_pod(seconds=7.6, processes=(refused, *others))).message
    assert message.endswith(
        "Restart these processes, which were refused a GPU: train.py (PID 7 in the container). "
        "These processes were refused a GPU and have opened it since, so they may need no restart: "
        "train.py (PID 8 in the container). "
        "These processes were refused a GPU, and have ended: train.py (PID 7 in the container)."
    )


@pytest.mark.parametrize("ending", [Ending.EXITED, Ending.NOT_EXPECTED, Ending.ONGOING])
def test_only_devices_that_came_back_are_restored(ending):
    assert notices.restored(of_pod(ending=ending)) is None


@pytest.mark.parametrize(
    ("cgroup", "uid"),
    [
        (f"/kubepods.slice/kubepods-pod{UID.replace('-', '_')}.slice/crio-abc.scope", UID),
        (
            f"/system.slice/containerd.service/kubepods-pod{UID.replace('-', '_')}.slice:cri-containerd:abc",
            UID,
        ),
        (f"/kubepods/burstable/pod{UID.replace('-', '')}/abc", UID.replace("-", "")),
    ],
)
def test_the_uid_is_written_as_kubernetes_has_it(cgroup, uid):
    assert notices.restored(of_pod(cgroup=cgroup)).pod.uid == uid


@pytest.mark.parametrize("name", ["", "../other", "a/b", "a?b", "a b", "a\n", "Ünï", "%2e"])
def test_a_name_that_no_pod_can_have_gives_no_event(name):
    assert notices.restored(of_pod(name)) is None


def test_a_fight_gets_a_burst_and_then_one_write_in_five_minutes_with_the_whole_count(box):
    writes = []
    for second in range(3600):
        box.add(second, seconds=1 + second % 2)
        writes += box.write(second)
    assert len(writes) == BURST + 3599 // REFILL_TIME
    [last] = box.write(box.outbox.next_due_at())
    assert ({event.name for event in writes}, last.times, last.is_combined) == ({last.name}, 3600, True)
    assert (box.outbox.next_due_at(), box.counts) == (None, {})


def test_one_pods_limit_is_not_anothers_and_holds_within_a_batch(box):
    for number in range(40):
        box.outbox.add(notices.restored(of_pod())._replace(container=f"c{number}"), 0)
    box.add(0, "neighbour")
    assert Counter(event.notice.pod.name for event in box.write(0)) == {"train": BURST, "neighbour": 1}


def test_a_call_for_a_restart_another_cause_and_a_long_silence_each_get_their_own_event(box):
    box.add(0, seconds=5, processes=(AffectedProcess(338, 102, "train.py"),))
    box.add(1)
    box.add(2)
    box.add(3, trigger=RELOAD)
    box.add(3 + outbox.FOLD_TIME)
    events = box.write(1000)
    assert [(event.times, event.is_combined) for event in events] == [
        (1, False),
        (2, False),
        (1, False),
        (1, False),
    ]
    assert "train.py" in events[0].notice.message


def test_news_that_comes_during_a_write_is_written_next(box):
    box.add(0)
    due = box.outbox.due(0, 10)
    box.add(1)
    box.outbox.settle(Delivery(written=due), 2)
    assert [(event.times, event.is_created) for event in box.write(2)] == [(2, True)]


def test_an_event_that_fails_goes_last(box):
    box.add(0, "first")
    box.add(0, "second")
    box.outbox.settle(Delivery(left=box.outbox.due(0, 10), problem="429"), 0)
    assert [event.notice.pod.name for event in box.write(1)] == ["second", "first"]


def test_what_waits_is_bounded_in_number_and_in_time(box):
    for number in range(outbox.MAX_EVENTS + 5):
        box.add(0, f"pod-{number}")
    assert (len(box.outbox.due(0, 10_000)), box.counts["dropped"]) == (outbox.MAX_EVENTS, 5)
    assert (box.write(outbox.LONGEST_WAIT + 1), box.counts["dropped"]) == ([], outbox.MAX_EVENTS + 5)


def test_the_longest_pod_name_gives_a_valid_event_name(box):
    box.add(0, "a" * 229 + "-" + "b" * 23)
    [event] = box.write(0)
    assert len(event.name) <= 253
    assert event.name.startswith("a" * 229 + ".")
