"""Errors, hangs, kills and bugs. A fault with a `flag` lasts for as long as that file exists."""

import errno
import itertools
import logging
import os
import signal
import threading
import time
from pathlib import Path

from . import around, patch, replace


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def _hang(*_, **__):
    time.sleep(9000)


def _die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def _no_space_while(flag, owner, name):
    @around(owner, name)
    def call(real, *arguments):
        return (failing(errno.ENOSPC) if os.path.exists(flag) else real)(*arguments)


@patch
def watches_limited(flag):
    """No inotify watch is granted. The real limit is the whole host's."""
    import inotify_simple

    _no_space_while(flag, inotify_simple.INotify, "add_watch")


@patch
def attributes_full(flag):
    _no_space_while(flag, os, "setxattr")


@patch
def files_follow(switch):
    """Opening a file hangs, fails or gives garbage, as the file of a trouble.switch.Switch says."""

    def fault_at(path):
        try:
            fault, _, target = Path(switch).read_text().partition(" ")
        except FileNotFoundError:
            return None
        return fault if target == str(path) else None

    @around(os, "open")
    def open_(real, path, *arguments, **options):
        if fault := fault_at(path):
            Path(f"{switch}.reached").write_text("")
        while fault == "hang":
            time.sleep(0.01)
            fault = fault_at(path)
        if fault == "fail":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(f"{switch}.noise" if fault else path, *arguments, **options)


@patch
def information_fails(address):
    """One GPU's file gives EIO."""
    from reconciler.sources import driver

    @around(driver, "read_text")
    def read_text(real, path, limit):
        return (failing(errno.EIO) if address in path else real)(path, limit)


@patch
def driver_hangs():
    from reconciler.sources import driver

    replace(driver, parse_information=_hang)


@patch
def history_hangs():
    import sqlite3

    replace(sqlite3, connect=_hang)


@patch
def processes_exit_while_read():
    from reconciler.sources import mountinfo

    replace(mountinfo, read_bytes=failing(errno.EINVAL))


@patch
def chatter(flag):
    """Logs without end, and then makes FLAG.ended. Repairs would take minutes to fill the daemon's queue."""

    def chat():
        while not os.path.exists(flag):
            time.sleep(0.01)
        while os.path.exists(flag):
            for _ in range(100):
                logging.getLogger("reconciler.chatter").warning("chatter " * 20)
            time.sleep(0.005)
        Path(f"{flag}.ended").touch()

    threading.Thread(target=chat, daemon=True).start()


@patch
def signal_before_write(count, number):
    """It sends itself that signal just before its `count`th change to the kernel."""
    from reconciler.cgroup import bpf
    from reconciler.cgroup.directory import Directory

    counter = itertools.count(1)

    def counted(real, *arguments, **options):
        is_observer = options.get("reads_verdict")  # it changes nobody's access
        if not is_observer and next(counter) == count:
            os.kill(os.getpid(), number)
        return real(*arguments, **options)

    for write in (bpf, "loaded"), (bpf, "attach"), (bpf, "detach"), (Directory, "write"), (os, "setxattr"):
        around(*write)(counted)


@patch
def killed_before_the_writes():
    from reconciler.reconcile import repair

    replace(repair, _first_failure=_die)


@patch
def killed_after_the_writes():
    from reconciler.reconcile import repair

    @around(repair, "_first_failure")
    def write_and_die(real, steps):
        real(steps)
        _die()


@patch
def killed_before_the_history():
    from reconciler.incidents import store

    replace(store, save=_die)


@patch
def killed_while_writing_the_history():
    from reconciler.incidents import store

    def fold(database, _):
        # More than SQLite's cache holds, so that the file itself is half written.
        database.execute("UPDATE incidents SET trigger_detail = hex(zeroblob(1000000))")
        _die()

    replace(store, fold=fold)


@patch
def repairs_do_nothing():
    from reconciler.cgroup.filter import ActualFilter

    replace(ActualFilter, plan=lambda _: [])


@patch
def bug_in_reading(cgroup, flag):
    """Reading that cgroup's filter raises ZeroDivisionError("a bug")."""
    from reconciler.cgroup.filter import DeviceFilter

    @around(DeviceFilter, "read")
    def read(real, self, *arguments, **options):
        if os.path.exists(flag) and any(directory.cgroup == cgroup for _, directory in self.own):
            raise ZeroDivisionError("a bug")
        return real(self, *arguments, **options)


@patch
def bug_in(target):
    """The function with that dotted name raises ZeroDivisionError("a bug")."""
    import pkgutil

    def bug(*_, **__):
        raise ZeroDivisionError("a bug")

    owner, _, name = target.rpartition(".")
    replace(pkgutil.resolve_name(owner), **{name: bug})
