"""Parse a ModelProto while stepping over its weights.

On the wire a message is a run of fields, and a nested message or a block of bytes is preceded by
its length. So a weight can be skipped without being read, and a cut-off file says what it lacks.
"""

import mmap
from collections.abc import Collection, Iterator
from typing import Any

import onnx

SMALL_BYTES = 1024
"""A tensor up to this size is kept, since shapes and axes are stored as tensors too."""
NOT_LOADED = "#not-loaded"
"""The external location of a skipped tensor. ONNX's checker does not look for names with `#`."""

_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_TENSOR, _ATTRIBUTE = onnx.TensorProto.DESCRIPTOR, onnx.AttributeProto.DESCRIPTOR
_DATA = {f.number for f in _TENSOR.fields if f.name.endswith("_data") and not f.message_type}
_LISTS = {_ATTRIBUTE.fields_by_name[name].number for name in ("floats", "ints", "strings")}
Buffer = bytes | mmap.mmap


class CutShort(ValueError):
    def __init__(self, needed: int) -> None:
        super().__init__(f"a field runs on to byte {needed}")
        self.needed = needed


def _read_varint(data: Buffer, position: int, end: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if position >= end:
            raise CutShort(position + 1)
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise ValueError(f"the number before byte {position} does not end")


def _varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def _fields(data: Buffer, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and where it starts, where its content starts, and where it ends."""
    while position < end:
        start = position
        key, content = _read_varint(data, position, end)
        number, kind = key >> 3, key & 7
        if number and kind == _VARINT:
            _, position = _read_varint(data, content, end)
        elif number and kind == _SIZED:
            length, content = _read_varint(data, content, end)
            position = content + length
        elif number and kind in _FIXED_BYTES:
            position = content + _FIXED_BYTES[kind]
        else:
            raise ValueError(f"byte {start} starts no field")
        if position > end:
            raise CutShort(position)
        yield number, start, content, position


def _light_tensor(data: Buffer, start: int, end: int, location: str) -> bytes:
    kept, skipped = [], 0
    for number, first, content, last in _fields(data, start, end):
        if number in _DATA:
            skipped += last - content
        else:
            kept.append(data[first:last])
    if skipped <= SMALL_BYTES:
        return data[start:end]
    tensor = onnx.TensorProto.FromString(b"".join(kept))
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        tensor.data_location = onnx.TensorProto.EXTERNAL
        del tensor.external_data[:]
        tensor.external_data.add(key="location", value=location)
        tensor.external_data.add(key="length", value=str(skipped))
    return bytes(tensor.SerializeToString())


def field_head(number: int, length: int) -> bytes:
    """The tag and the length that precede a field's bytes in protobuf's wire format."""
    return _varint(number << 3 | _SIZED) + _varint(length)


def _light_message(data: Buffer, start: int, end: int, descriptor: Any, only: Any) -> bytes:
    if descriptor is _TENSOR:
        return _light_tensor(
            data, start, end, f"{NOT_LOADED} {start} {end}" if only else NOT_LOADED
        )
    pieces, copied = [], start
    for number, first, content, last in _fields(data, start, end):
        if descriptor is _ATTRIBUTE and number in _LISTS:
            break  # it holds no tensor, and a tree ensemble's lists have millions of entries
        field = last - content > SMALL_BYTES and descriptor.fields_by_number.get(number)
        if field and field.message_type and (not only or field.name in only):
            try:
                inner = _light_message(data, content, last, field.message_type, only)
            except CutShort as error:  # inside a whole field, that is damage
                raise ValueError(str(error)) from None
            pieces += [data[copied:first], field_head(number, len(inner)), inner]
            copied = last
    return b"".join([*pieces, data[copied:end]])


def parse_without_weights(data: Buffer, only: Collection[str] = ()) -> onnx.ModelProto:
    """With `only`, just the fields of those names are entered, and the location of a skipped tensor
    ends with where its message starts and ends, so that it can be read later."""
    model = onnx.ModelProto()
    model.ParseFromString(_light_message(data, 0, len(data), model.DESCRIPTOR, only))
    return model
