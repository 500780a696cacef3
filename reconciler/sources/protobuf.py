"""Just enough of the protobuf wire format for the kubelet's AllocResp, whose fields are all strings."""

from collections.abc import Iterator

from reconciler.base.errors import UnreadableError

MAX_FIELDS = 100_000

_VARINT, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    """The length-delimited fields, as (number, content). Others are skipped."""
    position = 0
    for _ in range(MAX_FIELDS):
        if position == len(data):
            return
        tag, position = _varint(data, position)
        wire_type = tag & 7
        if wire_type == _VARINT:
            _, position = _varint(data, position)
            continue
        if wire_type == _BYTES:
            size, position = _varint(data, position)
        elif wire_type in _FIXED_SIZES:
            size = _FIXED_SIZES[wire_type]
        else:
            raise UnreadableError(f"protobuf wire type {wire_type} is not supported")
        if position + size > len(data):
            raise UnreadableError("a protobuf field is cut short")
        if wire_type == _BYTES:
            yield tag >> 3, data[position : position + size]
        position += size
    raise UnreadableError(f"a protobuf message has over {MAX_FIELDS} fields")


def strings(data: bytes) -> dict[int, str]:
    return {number: content.decode(errors="replace") for number, content in fields(data)}


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise UnreadableError("a protobuf number is cut short or too long")
