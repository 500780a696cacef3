"""The observer changes no verdict, goes with its daemon, and turns each refusal into a check."""

import itertools
import json
import os
import random
import signal
import time

import pytest

from reconciler.cgroup import observer_program
from reconciler.cgroup.observer import RING_NOTES
from reconciler.cgroup.observer_program import ALLOWANCE
from tests.patches import kernels
from tests.support.daemon import paused
from tests.support.guest import syscalls
from tests.support.history import pids, unix_time
from tests.support.waiting import wait_until
from tests.workbench import files, shapes
from tests.workbench.cgroup import BASE

GIVEN = files.with_companions(0)
GET_RETVAL, SET_RETVAL, GET_NS_PID = 186, 187, 120


def observers(bench):
    return len(syscalls.attached(bench.tops[2]))


def status(bench):
    return json.loads(bench.cli("status", "--output=json").stdout)["daemon"]


def doctor(bench, **options):
    return json.loads(bench.cli("doctor", "--output=json", **options).stdout)["node"]["observer"]


def refusals(bench, container):
    return json.loads(bench.cli("explain", container.id, "--output=json").stdout)["containers"][0]["refusals"]


def test_no_verdict_differs_with_it_attached(v2):
    numbers = [(195, 0), (195, 1), (195, 255), (508, 0), (226, 0), (1, 3), (10, 229), (600, 1)]
    questions = [(k, *n, a) for k, n, a in itertools.product("cb", numbers, ("r", "w", "rw", "m"))]
    chance = random.Random(7)

    def rules():
        return [
            shapes.Rule(
                chance.choice("cb"), major, chance.choice((minor, None)), chance.choice(("r", "rw", "rwm"))
            )
            for major, minor in chance.sample(numbers, 5)
        ]

    cgroups = [v2.healthy(0), v2.container(wipe=False), v2.cgroup("/host").start()]
    for shape, flags in itertools.product(shapes.SHAPES.values(), (syscalls.MULTI, syscalls.OVERRIDE)):
        cgroups.append(container := v2.container(wipe=False))
        container.attach(shape(rules(), default=False), flags=flags)
        cgroups.append(child := container.child("step").start())
        child.attach(shape(rules()))
    before = [each.verdicts(questions) for each in cgroups]
    assert {verdict for each in before for verdict in each.values()} == {True, False}

    daemon = v2.daemon("--dry-run")
    assert observers(v2) == 1
    for _ in range(2):  # the second time it has a verdict to compare with
        assert [each.verdicts(questions) for each in cgroups] == before
    assert daemon.metric("refusals_total")


def test_it_is_not_attached_where_it_would_displace_an_inherited_program(v2):
    v2.cgroup("/outer").attach(shapes.runc(BASE), flags=syscalls.OVERRIDE)
    process = v2.cgroup("/outer/top/process").start()
    v2.configure(paths={"cgroup": v2.tops[2] / "outer/top"})
    v2.daemon()
    assert process.allowed() == set()
    assert "could displace a device program" in status(v2)["no_observer_because"]


def test_only_a_working_daemon_has_one_and_it_goes_with_a_sigkill(v2):
    container = v2.healthy(0).wipe()
    for command in (("once",), ("doctor",), ("explain", container.id)):
        v2.cli(*command)
    assert (observers(v2), doctor(v2)) == (0, "can work")
    host = v2.daemon()
    assert (observers(v2), status(v2)["observer"], host.metric("observer_attached")) == (1, True, 1)

    v2.configure("[kubernetes]\ndefer_to_host = true")
    pod = v2.daemon()
    [first] = syscalls.attached(v2.tops[2])
    assert pod.metric("observer_attached") == 0
    host.kill()
    pod.wait_for("observer_attached", 1)
    wait_until(lambda: first not in syscalls.attached(v2.tops[2]), "the first observer to go")
    assert observers(v2) == 1

    v2.configure()
    v2.daemon()
    pod.wait_for("observer_attached", 0)
    assert observers(v2) == 1


def test_a_config_key_turns_it_off_and_on(v2):
    container, plain = v2.healthy(0), v2.container(granted=())
    daemon = v2.daemon()
    v2.configure(observer=False)
    daemon.reload()
    assert observers(v2) == 0
    assert status(v2)["no_observer_because"] == "the config sets observer = false"
    assert "observer = false" in doctor(v2) and refusals(v2, container) is None

    v2.configure()
    daemon.reload()
    wait_until(lambda: not plain.allowed(["195:0"]) and refusals(v2, plain), "a refusal to be noted")


def test_on_v1_status_and_doctor_say_that_there_is_none(v1):
    v1.daemon()
    assert "cgroup v1" in status(v1)["no_observer_because"] and "cgroup v1" in doctor(v1)
    assert "processes that a loss hurt are inferred" in " ".join(v1.cli("status").stdout.split())


def test_a_kernel_without_the_helpers_falls_back(v2):
    container, old = v2.healthy(0), kernels.without_helpers(GET_RETVAL)
    v2.daemon(patch=old)
    assert "need Linux 6.1" in status(v2)["no_observer_because"] and "6.1" in doctor(v2, patch=old)
    container.wipe()
    assert v2.history.wait_for("repaired")[0]["named_by"] == "inference"


@pytest.mark.parametrize("patch", [(), kernels.without_helpers(GET_NS_PID)], ids=["6.10", "6.1"])
def test_other_commands_and_daemons_know_it(v2, patch):
    container = v2.healthy(0)
    v2.daemon("--dry-run", patch=patch)
    second = v2.daemon("--dry-run")
    assert (observers(v2), second.metric('containers{state="ok"}')) == (2, 1)
    container.wipe()
    assert v2.once().state(container) == "repaired"
    assert container.allowed() == GIVEN


def test_a_program_that_only_has_its_name_is_judged_like_any_other(v2):
    container, top = v2.healthy(0), v2.cgroup("/k8s.io")
    top.attach(shapes.runc(BASE), observer_program.NAME)
    assert "parent-denies" in v2.once().messages(container)
    syscalls.detach_by_id(top.path, *top.programs())

    # This one returns 1 and calls a helper, as ours does, but denies everything.
    denies = shapes.op(0xB7, 1, value=-1) + shapes.op(0x85, value=SET_RETVAL) + shapes.ALLOW_ALL
    top.attach(denies, observer_program.NAME)
    assert (container.allowed(), v2.once().state(container)) == (set(), "unknown")


@pytest.mark.parametrize("place", ["", "system.slice/train.service"])
def test_a_refusal_wakes_the_repair_of_a_loss_that_raised_no_event(v2, place):
    container = v2.healthy(0)
    job = v2.processes.job(container.child(place) if place else container)
    daemon = v2.daemon()
    time.sleep(0.1)
    for count in (1, 2):
        container.wipe_silently()
        assert job.open() == "refused"
        daemon.wait_for_repairs(count)
        incident = v2.history.wait_for(*["repaired"] * count)[-1]
        assert pids(incident["processes"]) == {job.pid} and incident["lost_at_is_exact"]
    assert container.allowed() == GIVEN


def test_a_refusal_bounds_the_time_of_a_loss(v2):
    program = syscalls.load(shapes.systemd(BASE), "sd_devices")  # so that its load time says nothing
    time.sleep(0.03)
    container = v2.healthy(0)
    job, daemon = v2.processes.job(container), v2.daemon()
    with paused(daemon):
        container.wipe_silently(program)
        assert job.open() == "refused"
        refused_by = time.time()
        time.sleep(0.2)
    [incident] = v2.history.wait_for("repaired")
    assert incident["lost_at"] == incident["processes"][0]["refused_at"] and not incident["lost_at_is_exact"]
    assert unix_time(incident["lost_at"]) < refused_by + 0.002 and incident["outage_seconds"] > 0.2


def test_a_loss_that_was_over_before_we_looked_is_an_incident_if_it_hurt(v2):
    container, unhurt = v2.healthy(0), v2.healthy(1)
    job, daemon = v2.processes.job(container), v2.daemon()
    with paused(daemon):
        undo = [each.wipe_silently() for each in (container, unhurt)]
        assert job.open() == "refused"
        for each in undo:
            each()
    [incident] = v2.history.wait_for("recovered")
    assert (incident["devices"], pids(incident["processes"])) == (["195:255"], {job.pid})
    daemon.wait_for("processes_needing_restart", 1)


def test_a_refusal_grants_nothing_and_explain_shows_it(v2):
    container, plain = v2.healthy(0), v2.container(granted=())
    step = container.child("step")
    step.attach(shapes.runc(BASE))
    jobs = [v2.processes.job(each) for each in (container, plain, step)]
    daemon = v2.daemon()
    before = [each.filter() for each in (container, plain, step)]
    files.make_node(v2.dev / "fuse", "10:229")
    assert jobs[0].open("nvidia1", "fuse", "nvidia0") == "refused refused allowed"
    assert jobs[1].open() == jobs[2].open() == "refused"
    assert not any(container.verdicts([("c", 195, 2, "m"), ("b", 195, 3, "r")]).values())
    daemon.wait_for("refusals_total", 3)

    shown = [(r["path"], r["is_expected"], r["pid"]) for c in (container, plain) for r in refusals(v2, c)]
    assert shown == [
        ("/dev/nvidia1", False, jobs[0].pid),
        ("/dev/nvidiactl", True, jobs[2].pid),
        ("/dev/nvidiactl", False, jobs[1].pid),
    ]
    assert f"/dev/nvidia1 (not expected) {jobs[0].pid}" in " ".join(
        v2.cli("explain", container.id).stdout.split()
    )
    assert daemon.request(f"/refusals/{os.stat(container.path).st_ino}")[0] == 404
    daemon.stop()
    assert [each.filter() for each in (container, plain, step)] == before and v2.history() == []


def test_a_process_that_is_refused_in_a_loop_is_noted_once(v2):
    container = v2.healthy(0)
    job, daemon = v2.processes.job(container), v2.daemon()
    with paused(daemon), job.repeating("spin", "nvidia1"):
        time.sleep(0.2)
    wait_until(lambda: daemon.metric("refusals_total"), "the refusal")
    # Its stamp changes about once a minute.
    assert job.rounds > 100 and daemon.metric("refusals_total") <= 2


def test_a_tenant_that_is_refused_without_end_takes_no_room_from_a_neighbour(v2):
    noisy, neighbour = v2.healthy(1), v2.healthy(0)
    # Child cgroups earn it nothing, even if they are named like containers.
    places = [noisy, noisy.child("a"), noisy.child(f"docker-{'a' * 64}.scope")]
    jobs = [v2.processes.job(each) for each in places]
    victim, daemon = v2.processes.job(neighbour), v2.daemon()
    names = [f"n{minor}" for minor in range(RING_NOTES // 2)]
    for minor, name in enumerate(names):
        files.make_node(v2.dev / name, f"511:{minor}")
    with paused(daemon):
        for job in jobs:
            job.open(*names)
        neighbour.wipe_silently()
        assert victim.open() == "refused"
    [incident] = v2.history.wait_for("repaired")
    assert (incident["named_by"], pids(incident["processes"])) == ("observer", {victim.pid})
    daemon.wait_for("refusals_dropped_total", len(jobs) * len(names) - ALLOWANCE)
    assert daemon.metric("refusals_total") == ALLOWANCE + 1


def test_an_incident_whose_refusals_were_dropped_falls_back_to_inference(v2):
    container = v2.healthy(0)
    job, daemon = v2.processes.job(container), v2.daemon()
    with paused(daemon):
        container.wipe()
        time.sleep(0.03)
        workers = job.fork(ALLOWANCE + 20, "nvidiactl")
        time.sleep(0.03)
    [incident] = v2.history.wait_for("repaired")
    assert (incident["named_by"], pids(incident["processes"])) == ("inference", set(workers))
    assert sum(bool(each["refused_at"]) for each in incident["processes"]) == ALLOWANCE
    assert daemon.stop(signal.SIGTERM) == 0
