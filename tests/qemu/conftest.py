"""Boots as few guests as the selected tests need, one at a time.

A test names its hierarchy with a `cgroups` parameter. One marked `own_boot` gets a guest to itself.
"""

import pytest

from tests.qemu import image, payload
from tests.qemu.machine import Machine
from tests.qemu.node import Node

FIGURES = pytest.StashKey[list[str]]()


def pytest_configure(config):
    config.addinivalue_line("markers", "own_boot: leaves the guest unfit for other tests")
    config.stash[FIGURES] = []


def boot_of(item):
    return item.callspec.params["cgroups"], item.nodeid if item.get_closest_marker("own_boot") else ""


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=boot_of)


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("measured, under software emulation")
    for line in config.stash[FIGURES]:
        terminalreporter.write_line(line)


@pytest.fixture
def record(request):
    """Adds a line to the summary at the end of the run."""
    return lambda line: request.config.stash[FIGURES].append(f"{request.node.name}: {line}")


class Guests:
    def __init__(self, directories):
        self.directories = directories
        self.image = image.build()
        self.boot = self.machine = self.node = None

    def get(self, boot):
        if boot != self.boot:
            self.stop()
            directory = self.directories.mktemp("boot")
            files = payload.build(self.image, directory / "payload.tar")
            self.machine = Machine(self.image, files, boot[0], directory / "console.log")
            self.node = Node(self.machine)
            self.boot = boot
        return self.node

    def stop(self):
        if self.machine:
            self.machine.stop()
        self.boot = self.machine = self.node = None


@pytest.fixture(scope="session")
def guests(tmp_path_factory, pytestconfig):
    guests = Guests(tmp_path_factory)
    pytestconfig.stash[FIGURES].append(f"guest: {guests.image.versions()}")
    yield guests
    guests.stop()


@pytest.fixture
def node(request, guests, cgroups):
    """A guest with the driver loaded, no containers, and the daemon stopped."""
    node = guests.get(boot_of(request.node))
    node.driver.load()
    yield node
    try:
        # What is new since the last test. pytest shows it only for a failure.
        journal = node.run("journalctl -q --no-hostname -o short-monotonic --cursor-file /run/rig/cursor")
        print(*(line for line in journal.splitlines() if "level=info" not in line), sep="\n")
        node.reconciler.stop()
        node.reset()
    except BaseException:
        guests.stop()
        raise
