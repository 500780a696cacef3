"""A changed DeviceAllow= list as evidence of a decision. The guest has this under a real systemd on v1."""

import pytest

from reconciler.core.container import Container, Spec
from reconciler.core.devices import CHAR, RWM, Device, Driver, Rule
from reconciler.core.record import Record
from reconciler.entitlement import losses

CONTROL = 255
KEPT = [Device(Driver.GPU, 195, minor, f"/dev/nvidia{minor}") for minor in (0, 1, CONTROL)]
# The minors that the spec allows, that the unit listed before and lists now, and that are released.
CASES = {
    "one GPU is taken out": ((), (0, 1, CONTROL), (0, CONTROL), {1}),
    "the owner lists only one": ((), (), (0, CONTROL), {1}),
    "the runtime resets the list": ((), (0, 1, CONTROL), (), set()),
    "it is reset to the spec's": ((0, CONTROL), (0, 1, CONTROL), (0, CONTROL), set()),
    "a GPU that was added is not listed yet": ((), (0, CONTROL), (0, CONTROL), set()),
    "it is read for the first time": ((), None, (0, CONTROL), set()),
}


def numbers(minors):
    return frozenset((195, minor) for minor in minors)


@pytest.mark.parametrize("case", CASES)
def test_what_a_changed_list_releases(case):
    in_spec, before, now, released = CASES[case]
    spec = Spec(rules=tuple((True, Rule(CHAR, 195, minor, RWM)) for minor in in_spec))
    record = Record(listed=None if before is None else numbers(before))
    access = losses.by_unit(record, Container("id", "/id", "docker", "name", spec), KEPT, numbers(now))
    assert access.released.keys() == numbers(released)
