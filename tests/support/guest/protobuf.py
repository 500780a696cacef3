"""Protobuf's length-delimited fields, which are all that the device plugin API needs here."""


def field(number, payload):
    payload = payload.encode() if isinstance(payload, str) else payload
    length, varint = len(payload), b""
    while length > 127:
        length, varint = length >> 7, varint + bytes([length & 127 | 128])
    return bytes([number << 3 | 2]) + varint + bytes([length]) + payload


def _varint(stream):
    value = 0
    for shift, byte in enumerate(stream):
        value |= (byte & 127) << 7 * shift
        if byte < 128:
            break
    return value


def values(message, number):
    """Each value of one field. Fields that are numbers are passed over."""
    stream = iter(message)
    for tag in stream:
        length = _varint(stream)
        if tag & 7 == 2:
            payload = bytes(next(stream) for _ in range(length))
            if tag >> 3 == number:
                yield payload


def text(message, number):
    return next(values(message, number), b"").decode()
