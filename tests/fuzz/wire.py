"""Protobuf, and the kubelet's AllocResp."""

import base64

from reconciler.base.errors import UnreadableError
from reconciler.sources import checkpoint
from tests.workbench import files

from . import mutate

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
ALLOTTED = files.UUIDS[0]


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, content):
    return varint(number << 3 | BYTES) + varint(len(content)) + content


def skipped_field(random):
    bodies = {
        VARINT: varint(random.getrandbits(random.choice((1, 8, 64)))),
        FIXED64: random.randbytes(8),
        FIXED32: random.randbytes(4),
    }
    kind = random.choice(list(bodies))
    return varint(random.randint(1, 40) << 3 | kind) + bodies[kind]


def make_message(random):
    data, fields = b"", []
    for _ in range(random.randint(0, 8)):
        if random.random() < 0.3:
            data += skipped_field(random)
        else:
            number = random.choice((1, 2, 15, 16, 2**29 - 1))
            fields.append((number, random.randbytes(random.choice((0, 1, 5, 127, 128, 300)))))
            data += field(*fields[-1])
    return mutate.sometimes(random, data, fields, mutate.of_bytes)


def check_message(data, meaning):
    fields = list(checkpoint.protobuf_fields(data))
    assert meaning is None or fields == meaning
    written = b"".join(field(*each) for each in fields)
    assert len(written) <= len(data), "it read more than there was"
    assert list(checkpoint.protobuf_fields(written)) == fields
    # Protobuf defines the joining of two messages as the joining of their fields.
    assert list(checkpoint.protobuf_fields(data + data)) == fields + fields
    assert checkpoint.protobuf_strings(data).keys() == dict(fields).keys()


def make_response(random):
    uuids = random.sample(files.UUIDS, random.randint(1, 4))
    paths = [f"/dev/nvidia{minor}" for minor in random.sample(range(8), random.randint(0, 3))]
    cdi = [f"nvidia.com/gpu={uuid}" for uuid in uuids]
    strategies = [
        [(1, ["NVIDIA_VISIBLE_DEVICES", ",".join(uuids)])],
        [(2, [f"/var/run/nvidia-container-devices/{uuid}", "/dev/null"]) for uuid in uuids],
        [(4, ["cdi.k8s.io/plugin", ",".join(cdi)])],
        [(5, [name]) for name in cdi],
    ]
    parts = [part for strategy in random.sample(strategies, random.randint(1, 2)) for part in strategy]
    parts += [(3, ["/dev/x", path, "rw"]) for path in paths]
    parts += [(1, ["OTHER", "GPU-ffff"]), (3, ["/dev/x", "/dev/nvidia9", "r"]), (9, ["nvidia.com/gpu=7"])]
    random.shuffle(parts)
    parts = [(number, [text.encode() for text in texts]) for number, texts in parts]

    meaning = {uuid.lower() for uuid in uuids}, set(paths)
    if random.random() < 0.4:
        # The framing stays sound, so that the damage reaches the code that reads the strings.
        _, texts = random.choice(parts)
        place = random.randrange(len(texts))
        texts[place], meaning = random.choice((mutate.of_words, mutate.of_bytes))(random, texts[place]), None
    data = b"".join(
        field(number, b"".join(field(*each) for each in enumerate(texts, 1)) + skipped_field(random))
        for number, texts in parts
    )
    return (data, None) if meaning is None else mutate.sometimes(random, data, meaning, mutate.of_bytes)


def check_response(data, meaning):
    entries = files.entry("a", [ALLOTTED], base64.b64encode(data).decode()), files.entry("b", [ALLOTTED])
    try:
        found = checkpoint.parse(files.checkpoint(*entries))
    except UnreadableError as error:
        raise AssertionError("one bad AllocResp spoiled the whole checkpoint") from error
    (fuzzed,), (neighbour,) = found.values()
    _, device_ids, listed, paths, broken = fuzzed
    assert neighbour[1:] == ((ALLOTTED.lower(),), (ALLOTTED.lower(),), (), "")
    assert device_ids == (ALLOTTED.lower(),)
    assert meaning is None or (set(listed), set(paths), broken) == (*meaning, "")
    if broken:
        assert (listed, paths) == (None, ()), "half of a broken response was believed"
        raise UnreadableError(broken)
    assert all(path.encode() in data for path in paths if path.isascii())
