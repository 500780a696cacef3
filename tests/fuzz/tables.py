"""The kernel's tables: mountinfo and the v1 device list."""

import os
import re

from reconciler.core import devices
from reconciler.core.devices import ANY, BLOCK, CHAR, Request
from reconciler.sources import mountinfo

from . import mutate

POINTS = [b"/dev/nvidia0", b"/dev/nvidia-caps/nvidia-cap3", b"/dev/nvidia", b"/dev/dri/card0", b"/proc", b"/"]
# The kernel escapes only the first four. A tenant can put any of the others in a mount's name.
ODD_NAMES = [b" ", b"\t", b"\n", b"\\", b"\r", b"\x0b", b"\x0c", b"\xff", b"\\040", b" - ", b"\xc2\x85"]


def _escaped(path):
    return re.sub(rb"[ \t\n\\]", lambda match: b"\\%03o" % match[0][0], path)


def _line(device, source, point, optional=b""):
    number = b"%d:%d" % (os.major(device), os.minor(device))
    paths = _escaped(source), _escaped(point)
    return b"41 30 %s %s %s ro,nosuid%s - devtmpfs udev rw\n" % (number, *paths, optional)


def make_mounts(random):
    def odd():
        return random.choice(ODD_NAMES) + b"x" if random.random() < 0.1 else b""

    data, mounts = b"", []
    for _ in range(random.randint(1, 6)):
        device = os.makedev(random.choice((0, 8, 4095)), random.choice((0, 5, 2**20 - 1)))
        source = random.choice((b"/nvidia0", b"/nvidia0//deleted", b"/")) + odd()
        point = random.choice(POINTS) + odd()
        data += _line(device, source, point, random.choice((b"", b" master:2", b" shared:1 master:2")))
        if point.startswith(b"/dev/nvidia"):
            mounts.append((device, os.fsdecode(source), os.fsdecode(point)))
    return mutate.sometimes(random, data, mounts, mutate.of_words, mutate.of_bytes)


def check_mounts(data, meaning):
    mounts = list(mountinfo.parse(data))
    assert meaning is None or mounts == meaning
    assert all(point.startswith("/dev/nvidia") for _, _, point in mounts)
    # No name can make one line pass for two mounts, or change what another line means.
    by_line = [list(mountinfo.parse(line)) for line in data.split(b"\n")]
    assert max(map(len, by_line)) <= 1
    assert [mount for found in by_line for mount in found] == mounts


KINDS = {"a": ANY, "b": BLOCK, "c": CHAR}
BITS = {"r": 2, "w": 4, "m": 1}
MAJORS, MINORS = [1, 195, 508, 2**32 - 2], [0, 3, 255, 2**20]


def make_list(random):
    text, rules = "", []
    for _ in range(random.randint(0, 10)):
        kind, access = random.choice("abcccc"), random.choice(("rwm", "rw", "r", "wm", "m", ""))
        numbers = random.choice([ANY, *MAJORS]), random.choice([ANY, *MINORS])
        text += "{} {}:{} {}\n".format(kind, *("*" if n == ANY else n for n in numbers), access)
        rules.append((KINDS[kind], *numbers, sum(BITS[letter] for letter in access)))
    return mutate.sometimes(random, text.encode(), rules, mutate.of_words, mutate.of_bytes)


def check_list(data, meaning):
    rules = devices.parse_list(data)
    assert meaning is None or list(rules) == meaning
    assert len(rules) == len(data.splitlines())
    assert devices.parse_list("".join(f"{rule}\n" for rule in rules).encode()) == rules
    named = {(major, minor) for _, major, minor, _ in rules if ANY not in (major, minor)}
    for number in {*named, (195, 0), (1, 77), (77, 3)}:
        for request in (Request(kind, *number, access) for kind in (BLOCK, CHAR) for access in (1, 2, 6)):
            scanned = any(
                all(have in (ANY, want) for have, want in zip(rule[:3], request[:3], strict=True))
                and request.access & rule[3] == request.access
                for rule in rules
            )
            assert rules.allows(request) == scanned, request
