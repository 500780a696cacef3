"""A guest for one test that needs more files, or a network, than the shared guests have."""

import tarfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from tests.qemu import payload
from tests.qemu.image import Image
from tests.qemu.machine import Machine
from tests.qemu.node import Node


@contextmanager
def own_node(
    image: Image, cgroups: str, directory: Path, files: Mapping[str, Path], **options
) -> Iterator[Node]:
    """`files` maps a path in the guest to a file on the host. The options are those of `Machine`."""
    archive = payload.build(image, directory / "payload.tar")
    with tarfile.open(archive, "a", dereference=True) as tar:
        for name, source in files.items():
            tar.add(source, name)
    machine = Machine(image, archive, cgroups, directory / "console.log", **options)
    try:
        node = Node(machine)
        node.driver.load()
        try:
            yield node
        finally:
            # pytest shows this only for a failure.
            print(node.run("journalctl -q --no-hostname -o short-monotonic -n 200"))
        node.reconciler.stop()
    finally:
        machine.stop()
