"""Boots as few guests as the selected tests need, one at a time in each worker.

A test names its hierarchy with a `cgroups` parameter. One marked `own_boot` gets a guest to itself.
The guest runs Debian 12, unless the test is marked `debian(13)` or `debian("sid")`.
AppArmor is off, unless it is marked `apparmor`.
"""

import fcntl
import itertools
import re
from typing import NamedTuple

import pytest

from tests.qemu import image, payload
from tests.qemu.machine import Machine
from tests.qemu.node import Node

# Figures travel in the reports, because a worker shares nothing else with the process that prints them.
FIGURE = "figure"


def pytest_configure(config):
    config.addinivalue_line("markers", "own_boot: leaves the guest unfit for other tests")
    config.addinivalue_line("markers", "one_thread: runs the guest's CPUs in turn, so that it cannot freeze")
    config.addinivalue_line("markers", "alone: is too slow to run beside another worker's test")
    config.addinivalue_line("markers", "debian(release): the release that the guest runs")
    config.addinivalue_line("markers", "apparmor: boots the guest with AppArmor enforcing")


class Boot(NamedTuple):
    debian: int | str
    cgroups: str
    owner: str  # the test that has it to itself, if any
    threads: str
    security: str


def boot_of(item):
    release = item.get_closest_marker("debian")
    owner = item.name if item.get_closest_marker("own_boot") else ""
    threads = "single" if item.get_closest_marker("one_thread") else "multi"
    security = "apparmor" if item.get_closest_marker("apparmor") else ""
    return Boot(release.args[0] if release else 12, item.callspec.params["cgroups"], owner, threads, security)


def name_of(boot):
    return re.sub(r"\W+", "-", " ".join(map(str, boot))).rstrip("-")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    # With --numprocesses, the tests that share a boot go to one worker.
    for item in items:
        item.add_marker(pytest.mark.xdist_group(name_of(boot_of(item))))
    yield
    items.sort(key=lambda item: name_of(boot_of(item)))


def pytest_terminal_summary(terminalreporter):
    reports = itertools.chain(*map(terminalreporter.getreports, ("passed", "failed")))
    figures = (line for report in reports for name, line in report.user_properties if name == FIGURE)
    terminalreporter.section("measured, under software emulation")
    for line in dict.fromkeys(figures):
        terminalreporter.write_line(line)


@pytest.fixture
def record(request, record_property):
    """Adds a line to the summary at the end of the run."""
    return lambda line: record_property(FIGURE, f"{request.node.name}: {line}")


class Guests:
    def __init__(self, directories):
        self.directories = directories
        self.images = {}
        self.boot = self.machine = self.node = None

    def image(self, debian=12):
        if debian not in self.images:
            self.images[debian] = image.build(debian)
        return self.images[debian]

    def get(self, boot):
        if not self.machine:
            directory = self.directories.mktemp("boot")
            files = payload.build(self.image(boot.debian), directory / "payload.tar")
            console = directory / "console.log"
            options = {"threads": boot.threads, "apparmor": boot.security == "apparmor"}
            self.machine = Machine(self.image(boot.debian), files, boot.cgroups, console, **options)
            self.node = Node(self.machine)
            self.boot = boot
        return self.node

    def stop(self):
        if self.machine:
            self.machine.stop()
        self.boot = self.machine = self.node = None


@pytest.fixture(scope="session")
def guests(tmp_path_factory):
    guests = Guests(tmp_path_factory)
    yield guests
    guests.stop()


@pytest.fixture(autouse=True)
def stop_other_guest(request, guests):
    """A kubelet that is left running would take the CPU from a test that boots a machine by itself."""
    if guests.boot != boot_of(request.node):
        guests.stop()


@pytest.fixture(autouse=True)
def take_turn(request, stop_other_guest, tmp_path_factory, worker_id):
    """Gives a test marked `alone` the host's CPUs, by making the other workers wait."""
    own = tmp_path_factory.getbasetemp()
    shared = own if worker_id == "master" else own.parent
    with (shared / "queue.lock").open("w") as queue, (shared / "cpus.lock").open("w") as cpus:
        # Without the queue, a stream of shared locks could keep an exclusive one waiting.
        fcntl.flock(queue, fcntl.LOCK_EX)
        fcntl.flock(cpus, fcntl.LOCK_EX if request.node.get_closest_marker("alone") else fcntl.LOCK_SH)
        fcntl.flock(queue, fcntl.LOCK_UN)
        yield


@pytest.fixture
def node(request, guests, cgroups, record_property):
    """A guest with the driver loaded, no containers, and the daemon stopped."""
    boot = boot_of(request.node)
    node = guests.get(boot)
    record_property(FIGURE, f"guest: {guests.image(boot.debian).versions()}")
    node.driver.load()
    yield node
    try:
        # What is new since the last test. pytest shows it only for a failure.
        print(node.run("journalctl -q --no-hostname -o short-monotonic --cursor-file /run/rig/cursor"))
        node.reconciler.stop()
        node.reset()
    except BaseException:
        guests.stop()
        raise
