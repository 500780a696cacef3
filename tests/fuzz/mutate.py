"""Ways to damage an input: its bytes, its words, or its JSON values."""

import json
import re

NUMBERS = [0, 1, -1, -2, 7, 8, 195, 255, 4095, 4096, 16384, 2**20 - 1, 2**20, 2**31, 2**32, 2**64, -(2**63)]
TEXTS = ["", " ", "\n", "\r", "\0", "*", "-", "\\", "\\400", "\u00b2", "\u0661", "\ud800", "9" * 5000]
VALUES = [*NUMBERS, *TEXTS, None, True, False, 1.5, float("inf"), float("nan"), "7", [], [None], {}, {"v": 1}]

_NESTED = "the place of a deeply nested value"


def sometimes(random, data, meaning, *mutations):
    """One input in four stays valid, and keeps its meaning."""
    if random.random() < 0.25:
        return data, meaning
    return random.choice(mutations)(random, data), None


def of_bytes(random, data):
    data = bytearray(data)
    for _ in range(random.choice((1, 1, 2, 6))):
        start = random.randint(0, len(data))
        end = start + random.choice((0, 1, 1, 1, 2, 8, len(data)))
        elsewhere = random.randint(0, len(data))
        data[start:end] = random.choice(
            (
                b"",
                random.randbytes(min(end - start, 64)),
                bytes(byte ^ 1 << random.randrange(8) for byte in data[start:end]),
                random.choice((b"\0", b"\x7f", b"\x80", b"\xff")) * random.choice((1, 11)),
                data[elsewhere : elsewhere + random.randint(1, 40)],
            )
        )
    return bytes(data)


def of_words(random, data):
    words = re.split(rb"([\s:,/=])", data)
    for _ in range(random.randint(1, 3)):
        odd = str(random.choice(NUMBERS + TEXTS)).encode(errors="surrogatepass")
        words[random.randrange(len(words))] = random.choice((odd, random.choice(words), b""))
    return b"".join(words)


def places(value):
    """Each (container, key) in a JSON value."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def of_json(random, data):
    top = [json.loads(data)]
    for _ in range(random.choice((1, 1, 2, 4))):
        every = list(places(top))
        (holder, key), (other, other_key) = random.choice(every), random.choice(every)
        old, how = holder[key], random.random()
        if how < 0.1 and holder is not top:
            del holder[key]
        elif how < 0.12:
            holder[key] = _NESTED
        elif how < 0.45 and isinstance(old, int):
            holder[key] = random.choice((old - 1, old + 1, *NUMBERS))
        else:
            # A copy, so that the value can neither hold itself nor change those in VALUES.
            new = other[other_key] if how < 0.6 else random.choice(VALUES)
            holder[key] = json.loads(json.dumps(new))
    depth = random.choice((30, 300, 3000))
    return json.dumps(top[0]).replace(json.dumps(_NESTED), "[" * depth + "]" * depth).encode()
