"""Our copies of device programs, and the marks that they carry."""

import struct

from reconciler.base.errors import UnreadableError
from reconciler.cgroup import program
from reconciler.core.devices import ANY, CHAR, Driver, Grant
from tests.workbench.shapes import op

from . import mutate, programs

GRANTS = (Grant(Driver.GPU, 195, 0), Grant(Driver.GPU, 195, 255), Grant(Driver.UVM, 508, ANY))
# The verifier refuses a program that reads a register before it is set, so a copy may leave any value there.
SET_REGISTERS = op(0xB7, 0) + op(0xB7, 2)


def check_copy(code, _):
    code = SET_REGISTERS + code
    before = programs.plain_verdicts(code)
    # The length picks the grants, so that a failure can be repeated from the input alone.
    grants = tuple(grant for bit, grant in enumerate(GRANTS) if len(code) // 8 >> bit & 1)
    copied = program.copy_of(program.recognise(7, "", 9, code), grants)
    try:
        copy = program.recognise(8, program.COPY_NAME, 10, copied)
        after = {request: copy.logic.allows(request) for request in before}
    except UnreadableError as error:
        raise AssertionError("the original can be read, and its copy cannot") from error
    for request, verdict in before.items():
        is_granted = request.kind == CHAR and any(
            major == request.major and minor in (ANY, request.minor) for _, major, minor in grants
        )
        assert after[request] == (verdict or is_granted), request
    assert (copy.body, copy.grants) == (code, grants)
    assert program.copy_of(copy, grants) == copied


def _of_mark(random, code):
    """Changes a word near the start, and keeps the instruction that holds it."""
    place = 8 * random.randrange(min(16, len(code) // 8)) + 4
    value = random.choice([*mutate.NUMBERS, 2, 3, 11, 12, program.MAGIC]) % 2**32
    return code[:place] + struct.pack("<I", value) + code[place + 4 :]


def _mark(copy):
    return copy.owner, copy.origin, copy.born, copy.grants, copy.body


def make_mark(random):
    body, _ = programs.valid(random)
    if random.random() < 0.1:
        body = op(0xB4, value=program.MAGIC) + body
    name, born = random.choice(("", "sd_devices", "other")), random.getrandbits(random.choice((8, 32, 63)))
    original = program.recognise(random.randint(2, 2**31 - 1), name, born, body)
    # An InfiniBand grant is stored as Tegra's, on purpose.
    drivers = [driver for driver in Driver if driver != Driver.INFINIBAND]
    grants = tuple(
        Grant(random.choice(drivers), random.randrange(4096), random.choice((ANY, 0, 255, 2**20 - 1)))
        for _ in range(random.randint(0, 4))
    )
    meaning = original.owner, original.id, born, grants, body
    mutations = _of_mark, _of_mark, programs.of_instructions, mutate.of_bytes
    return mutate.sometimes(random, program.copy_of(original, grants), meaning, *mutations)


def check_mark(code, meaning):
    copy = program.recognise(1, program.COPY_NAME, 0, code)
    assert meaning is None or _mark(copy) == meaning
    assert code.endswith(copy.body)
    assert len(copy.body) % 8 == 0, "the body starts inside an instruction"
    again = program.recognise(1, program.COPY_NAME, 0, program.copy_of(copy, GRANTS))
    assert _mark(again) == (*_mark(copy)[:3], GRANTS, copy.body)
    copy.logic.allows(programs.REQUESTS[0])
