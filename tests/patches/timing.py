"""Other waits, and steps of a test at an exact point of the product's work."""

import atexit
import os
import subprocess
import sys
import time
from pathlib import Path

from . import around, patch, replace


@patch
def quick_retries():
    """This only saves time: a source that is down is otherwise left alone for seconds."""
    from reconciler.daemon import controller, docker, driver, files, incidents, queue, server, units
    from reconciler.sources import runtimes

    waits = [(module, "RETRY") for module in (controller, docker, driver, files, incidents, queue, units)]
    waits += [(driver, "NVML_RETRY"), (runtimes, "VERSION_RETRY")]
    waits += [(server, "BIND_RETRY"), (server, "SOCKET_RETRY")]
    for module, name in waits:
        wait = getattr(module, name)
        setattr(module, name, tuple(each / 20 for each in wait) if isinstance(wait, tuple) else wait / 20)


@patch
def still_for(seconds, at_most=None):
    """A filter must be still for that long before its loss is judged."""
    from reconciler.reconcile import judging

    replace(judging, STILL=seconds, LONGEST_WAIT=at_most or judging.LONGEST_WAIT)


@patch
def stuck_after(seconds):
    from reconciler.reconcile import updates

    replace(updates, STUCK=seconds)


@patch
def never_backs_off():
    from reconciler.triggers.pacing import RepairPacer

    replace(RepairPacer, FIGHT=10**9)


@patch
def no_repair_is_short_lived():
    from reconciler.triggers.pacing import RepairPacer

    replace(RepairPacer, SHORT_LIFE=-1e9)


@patch
def no_follow_ups():
    from reconciler.daemon import scheduler

    replace(scheduler, FOLLOW_UPS=())


@patch
def no_late_follow_ups():
    from reconciler.daemon import scheduler

    replace(scheduler, LATE_FOLLOW_UPS=())


@patch
def no_second_sweep():
    from reconciler.daemon import controller

    replace(controller, SWEEP_GAP=3000)


@patch
def on_the_first_cpu():
    """At the priority of any other process."""
    os.sched_setaffinity(0, {0})
    os.setpriority(os.PRIO_PROCESS, 0, 0)


@patch
def slow_writes():
    """A repair of hundreds of devices takes seconds, nearly all of them between two writes."""
    from reconciler.cgroup.directory import Directory

    @around(Directory, "write")
    def write(real, *arguments):
        real(*arguments)
        time.sleep(0.005)


@patch
def held_writes(flag):
    """It stops before each write to a cgroup, and says "held", for as long as that file exists."""
    from reconciler.cgroup.directory import Directory

    @around(Directory, "write")
    def write(real, *arguments):
        while os.path.exists(flag):
            print("held", file=sys.stderr, flush=True)
            time.sleep(0.01)
        real(*arguments)


@patch
def deaf(flag):
    """It reads no event of a cgroup for as long as that file exists."""
    from reconciler.triggers.cgroups import CgroupWatcher

    around(CgroupWatcher, "read")(lambda real, self: [] if os.path.exists(flag) else real(self))


@patch
def wakeups_counted(path):
    """That file grows each time that events wake the daemon."""
    from reconciler.triggers.cgroups import CgroupListener
    from reconciler.triggers.rules import RuleListener

    def counted(real, self):
        with open(path, "a") as file:
            file.write(".")
        real(self)

    for listener in (CgroupListener, RuleListener):
        around(listener, "_on_readable")(counted)


@patch
def opens_around_last_check(cgroup, before, after):
    """Opens one file before the check that precedes that cgroup's writes, and another after it."""
    from reconciler.reconcile.engine import Engine

    @around(Engine, "still_holds")
    def still_holds(real, self, tracked, inputs):
        if tracked.cgroup.path != cgroup:
            return real(self, tracked, inputs)
        os.close(os.open(before, os.O_RDONLY))
        holds = real(self, tracked, inputs)
        os.close(os.open(after, os.O_RDONLY))
        return holds


def _once(step):
    """A function that takes the step on its first call. A process that never calls it ends in a traceback."""
    due = [step]

    @atexit.register
    def check():
        assert not due, "the product never came to the patch"

    leave = os._exit  # the daemon ends with this, which skips that check
    os._exit = lambda status: (atexit._run_exitfuncs(), leave(status))
    return lambda *arguments: due and due.pop()(*arguments)


def _once_before(owner, name, step):
    interrupt = _once(step)

    @around(owner, name)
    def call(real, *arguments, **options):
        interrupt()
        return real(*arguments, **options)


@patch
def denies_before_reading_children(directory, numbers):
    from reconciler.cgroup import v1

    def deny():
        for number in numbers:
            Path(directory, "devices.deny").write_text(f"c {number} rwm")

    _once_before(v1, "_children", deny)


@patch
def runs_before_reading_units(*command):
    from reconciler.prevention.preventer import Preventer

    _once_before(Preventer, "protect", lambda: subprocess.check_call(command))


@patch
def runs_after_planning_a_change(*command):
    from reconciler.prevention import unitplan

    @_once
    def interrupt(planned):
        assert planned.change
        subprocess.check_call(command)

    @around(unitplan, "plan")
    def plan(real, *arguments, **options):
        interrupt(planned := real(*arguments, **options))
        return planned


@patch
def runs_before_sending_a_change(*command):
    from reconciler.prevention.systemd import Systemd

    _once_before(Systemd, "allow", lambda: subprocess.check_call(command))


@patch
def processes_polled_every(seconds):
    from reconciler.daemon import affected

    replace(affected, POLL=seconds)


@patch
def slow_to_unload():
    """Python takes long to unload its modules at exit, as on a busy node."""

    class Slow:
        def __del__(self, sleep=time.sleep):
            sleep(3)

    sys.modules["__main__"].slow = Slow()
