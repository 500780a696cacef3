"""What is kept in a cgroup's attributes: the record, and what release 0.1.0 stored."""

import json

from reconciler.base.errors import UnreadableError
from reconciler.core import record
from reconciler.core.container import Allocation
from reconciler.core.devices import ANY, Device, Driver, Grant
from reconciler.core.inventory import Gpu
from reconciler.core.nodes import DeviceNode
from tests.workbench import files

from . import mutate

PATHS = {Driver.GPU: "/dev/nvidia{}", Driver.CAPS: "/dev/nvidia-caps/nvidia-cap{}"}
MUTATIONS = mutate.of_json, mutate.of_json, mutate.of_json, mutate.of_bytes


def _some(random, values):
    return [value for value in values if random.random() < 0.5]


def _grants(random):
    """Minors are close together, because neighbours are stored as one run."""
    driver, major = random.choice(list(Driver)), random.choice((0, 195, 4095))
    return [Grant(driver, major, minor) for minor in _some(random, (ANY, 0, 1, 2, 3, 255, 2**20 - 1))]


def _devices(random):
    return frozenset(
        Device(driver, major, minor, PATHS[driver].format(minor))
        for driver, major in ((Driver.GPU, 195), (Driver.CAPS, random.choice((234, 511))))
        for minor in _some(random, range(6))
    )


def _numbers(random):
    return frozenset(device.pair for device in _devices(random))


def _child(random):
    return random.choice((None, record.Child(_numbers(random), _numbers(random))))


def _observation(random):
    allocation = Allocation(
        "nvidia.com/gpu", ("gpu-\u00e9",), random.choice((None, ("0",))), ("/dev/nvidia2",)
    )
    allotted = frozenset(DeviceNode(Driver.GPU, minor) for minor in _some(random, range(4)))
    return record.Observation(
        given=_devices(random),
        unproven=_devices(random),
        gpus=frozenset(Gpu(files.BUSES[minor], minor, files.UUIDS[minor]) for minor in _some(random, (0, 1))),
        allocations=random.choice((None, (), (allocation,))),
        allotted=random.choice((None, allotted)),
        pinned=frozenset(_some(random, [("all", files.BUSES[0]), ("1", files.BUSES[1])])),
        vouched=random.random() < 0.5,
        destroyed=frozenset(DeviceNode(Driver.CAPS, minor) for minor in _some(random, (3, 4, 12))),
    )


def make_record(random):
    made = record.Record(
        run=random.choice((None, record.Run(random.getrandbits(22), random.getrandbits(40)))),
        observation=_observation(random) if random.random() < 0.8 else None,
        held=frozenset(_some(random, files.BUSES)),
        filter={grant: random.choice((0, 0, 6, 7)) for grant in _grants(random)},
        unit={grant: random.choice((0, 0, 6, 7)) for grant in _grants(random)},
        children={random.getrandbits(40): _child(random) for _ in range(random.randint(0, 3))},
        restoring=_numbers(random),
        imported=random.getrandbits(32),
        access=record.Access(
            {number: random.choice(list(record.Cause)) for number in sorted(_numbers(random))},
            random.choice((None, _numbers(random))),
            _numbers(random),
            random.getrandbits(20),
            _numbers(random),
            _numbers(random),
        ),
        listed=random.choice((None, _numbers(random))),
        unlisted=_numbers(random),
    )
    return mutate.sometimes(random, record.encode(made), made, *MUTATIONS)


def _read_back(value):
    try:
        return record.decode(record.encode(value))
    except UnreadableError as error:
        raise AssertionError("what was accepted cannot be read again once it is saved") from error


def check_record(data, meaning):
    found = record.decode(data)
    assert meaning is None or found == meaning
    assert max(len(found.filter), len(found.unit)) <= record.MAX_DEVICES
    assert _read_back(found) == found


def make_notes(random):
    made = record.Record(
        filter=dict.fromkeys(_grants(random), 0),
        unit=dict.fromkeys(_grants(random), 0),
        held=frozenset(_some(random, files.BUSES)),
    )
    fields = {"v": 1, "filter": sorted(made.filter), "unit": sorted(made.unit), "held": sorted(made.held)}
    return mutate.sometimes(random, json.dumps(fields).encode(), made, *MUTATIONS)


def check_notes(data, meaning):
    found = record.decode_first_format(data)
    if found is None:
        raise UnreadableError("they are in a format that this release does not know")
    assert meaning is None or found == meaning
    assert _read_back(found) == found  # it is merged into the record, which it must not spoil
