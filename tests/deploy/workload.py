"""A GPU container that must not notice an installation."""

import contextlib

from tests.rig import GPUS, devices_of

from .support import NAME

OWN = devices_of(GPUS[0])


def gpu_container(rig):
    return rig.docker.run("--gpus", f"device={GPUS[0].uuid}")


@contextlib.contextmanager
def undisturbed(container):
    with container.watching(OWN) as tally:
        yield
    print(tally)
    assert tally.denied == 0
    assert tally.rounds > 1000


def is_recorded(container):
    return any(name.startswith("trusted.") and NAME in name for name in container.attributes())
