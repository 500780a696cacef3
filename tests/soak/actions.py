"""What happens to a node. A command that fails, such as a start or an update, fails the soak."""

import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.e2e import steps
from tests.rig import wait_until
from tests.rig.standins.grants import PROG_DETACH, PROG_GET_FD_BY_ID

from . import workloads
from .service import NO_SWEEP

MOST_SHORT_LIVED = 8
LOSSES = "losses seen by the probe"
_PROGRAM_IS_GONE = re.compile(rf"bpf command ({PROG_DETACH}|{PROG_GET_FD_BY_ID}): No such file")


def start_container(node):
    while len(node.short_lived) >= MOST_SHORT_LIVED:
        remove_container(node)
    node.start(node.random.choice(workloads.KINDS))


def remove_container(node):
    if node.short_lived:
        node.remove(node.random.choice(node.short_lived))


def restart_container(node):
    if candidates := [each for each in node.short_lived if each.in_docker and not each.pod]:
        node.restart(node.random.choice(candidates))


def _apply(node, step, targets, count):
    for workload in node.unrecorded(targets):
        workload.lost_unrecorded = True
    step(node.rig, targets[0].container)
    node.counts[count] += 1


def reload(node):
    _apply(node, steps.reload, node.workloads, "daemon-reload")


def reexec(node):
    _apply(node, steps.reexec, node.workloads, "daemon-reexec")


def set_property(node):
    _apply(node, steps.set_property, [node.random.choice(node.workloads)], "set-property")


def docker_update(node):
    target = node.random.choice([each for each in node.workloads if each.in_docker])
    try:
        _apply(node, steps.docker_update, [target], "docker update")
    except AssertionError as error:
        # A known gap: nothing locks a v1 list, so a repair can fall just before runc rc93 reads it back.
        # That is rare, so the next update must work.
        if "resulting devices cgroup" not in str(error):
            raise
        node.counts["updates that failed once, on rc93"] += 1
        time.sleep(2)  # We cannot wait for the repair, because the daemon may just have been killed.
        _apply(node, steps.docker_update, [target], "docker update")


def rewrite_all(node):
    """A reload. The v1 rig has no systemd, so there its writes are replayed on each container."""
    if node.rig.version == 2:
        reload(node)
        return
    for workload in node.workloads:
        _apply(node, steps.replay_systemd, [workload], "replays of systemd's writes")


def _any_trigger(node):
    node.random.choice(TRIGGERS[node.rig.version])(node)


def watched_trigger(node):
    with node.watching(node.random.choice(node.workloads)):
        _any_trigger(node)
        node.settle()


def start_during_reloads(node):
    """A reload may fall at any step of the start, so the container may begin without its devices."""
    pauses = [node.random.uniform(0, 0.2) for _ in range(3)]
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(node.create, node.random.choice(workloads.KINDS))
        for pause in pauses:
            time.sleep(pause)
            rewrite_all(node)
    try:
        node.short_lived.append(starting.result())
    except AssertionError as error:
        # NVIDIA's hook fails if a reload replaces the program that it is patching, with or without a daemon.
        if not _PROGRAM_IS_GONE.search(str(error)):
            raise
        node.counts["starts that a reload made fail"] += 1
        node.clear_failed_start()


def _count_losses(node):
    node.counts[LOSSES] += sum(bool(node.missing(each)) for each in node.with_gpus)


def trigger_while_held(node):
    """A repair is usually over before the probe can ask. This shows that the triggers do take devices."""
    node.service.wait_until_ready()
    with node.service.held():
        rewrite_all(node)
        _count_losses(node)


def rewrite_toolkit_config(node):
    """With the same settings, as the GPU Operator does whenever its toolkit restarts."""
    for workload in node.unrecorded(node.workloads):
        workload.config_changed_unrecorded = True
    node.rig.toolkit.configure()
    node.counts["rewrites of the toolkit's config"] += 1


def _stop_engine(node, engine, name):
    engine.process.stop(node.random.choice((signal.SIGTERM, signal.SIGKILL)))
    node.counts[f"restarts of {name}"] += 1


def restart_dockerd(node):
    """The containers that the daemon knows are repaired while dockerd is down."""
    node.settle()
    _stop_engine(node, node.rig.docker, "dockerd")
    rewrite_all(node)
    node.settle()
    node.rig.docker.start()


def restart_containerd(node):
    rig = node.rig
    _stop_engine(node, rig.containerd, "containerd")
    rewrite_all(node)
    rig.containerd.start()
    top = ("docker", "top", node.long_lived[0].container.id)
    wait_until(lambda: rig.run(*top, check=False).returncode == 0, "dockerd to reach containerd again")


def _signal_during_trigger(node, number):
    """The delay is spread over what a trigger takes, so the signal may also come just after it."""
    timer = threading.Timer(node.random.uniform(0, 0.3), node.service.send, [number])
    timer.start()
    try:
        _any_trigger(node)
    finally:
        timer.join()


def sighup(node):
    service = node.service
    service.wait_until_ready()
    before = node.rig.reconciler.metric("config_reloads_total", result="applied")
    service.configure(sweep_interval=node.random.choice((2, NO_SWEEP, NO_SWEEP)))
    _signal_during_trigger(node, signal.SIGHUP)
    node.rig.reconciler.wait_for("config_reloads_total", before + 1, result="applied")
    node.counts["SIGHUPs"] += 1


def kill_during_trigger(node):
    node.service.wait_until_ready()
    _signal_during_trigger(node, signal.SIGKILL)
    node.service.note_killed()


def kill_during_repairs(node):
    """The daemon wakes to a loss in every container, and dies within the time that the repairs take."""
    trigger_while_held(node)
    time.sleep(node.random.uniform(0, 0.01))
    node.service.kill()


def kill_after_container_start(node):
    node.service.wait_until_ready()
    start_container(node)
    node.service.kill()


def kill_during_startup(node):
    if node.service.process:
        node.service.kill()
    rewrite_all(node)
    node.service.start()
    time.sleep(node.random.uniform(0, 2))
    node.service.kill()


def first_sight_after_loss(node):
    """The daemon meets containers that have already lost their devices, under a config that has changed."""
    if node.service.process:
        node.service.kill()
    for kind in (workloads.variable, node.random.choice(workloads.KINDS)):
        node.start(kind)
    rewrite_toolkit_config(node)
    rewrite_all(node)
    _count_losses(node)


def start_daemon_without_dockerd(node):
    """The records have Docker's last answers, so the containers are repaired as before."""
    node.settle()
    node.service.kill()
    _stop_engine(node, node.rig.docker, "dockerd")
    rewrite_all(node)
    node.settle()
    node.rig.docker.start()


TRIGGERS = {
    2: (reload, reload, reexec, set_property, docker_update),
    1: (rewrite_all, docker_update, docker_update),
}
KILLS = (
    kill_during_trigger,
    kill_during_repairs,
    kill_after_container_start,
    kill_during_startup,
    first_sight_after_loss,
    start_daemon_without_dockerd,
)
_FREQUENT = (start_container, start_container, start_container, remove_container)
_RARE = (
    restart_container,
    start_during_reloads,
    watched_trigger,
    trigger_while_held,
    rewrite_toolkit_config,
    restart_dockerd,
    restart_containerd,
    sighup,
)


def deck(version, *, with_kills, weight):
    """Every action at least once. The everyday ones are there `weight` times."""
    return [*(*_FREQUENT, *TRIGGERS[version]) * weight, *_RARE, *(KILLS if with_kills else ())]
