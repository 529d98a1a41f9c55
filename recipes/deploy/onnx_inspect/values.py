"""Names, types and shapes, as plain Python values."""

from dataclasses import dataclass

import onnx

_DTYPES: dict[int, str] = {
    number: name.lower() for name, number in onnx.TensorProto.DataType.items()
}
_DTYPES |= {onnx.TensorProto.FLOAT: "float32", onnx.TensorProto.DOUBLE: "float64"}


def text(name: str | bytes) -> str:
    """`name` as a string. Protocol buffers hand over a name that is not UTF-8 as bytes."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def printable(name: str) -> str:
    """`name` on one line, with nothing that a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in name)


def dtype_name(element_type: int) -> str:
    """The name, such as "float32", of a type's number in `onnx.TensorProto`."""
    return _DTYPES.get(element_type, f"type {element_type}")


@dataclass(frozen=True)
class Value:
    """An input or an output, with the type and the shape that the file declares for it."""

    name: str
    dtype: str
    """Such as "float32" or "string"; for what is no tensor, such as "sequence of float32"."""
    shape: tuple[int | str, ...] | None
    """A free axis is its name, or `NAME[AXIS]` if it has none. None if the rank is unknown."""

    def __str__(self) -> str:
        shape = "" if self.shape is None else f" [{', '.join(map(str, self.shape))}]"
        return printable(f"{self.name}: {self.dtype}{shape}")


def _type_name(proto: onnx.TypeProto) -> str:
    match proto.WhichOneof("value"):
        case "tensor_type":
            return dtype_name(proto.tensor_type.elem_type)
        case "sparse_tensor_type":
            return f"sparse {dtype_name(proto.sparse_tensor_type.elem_type)}"
        case "sequence_type":
            return f"sequence of {_type_name(proto.sequence_type.elem_type)}"
        case "optional_type":
            return f"optional {_type_name(proto.optional_type.elem_type)}"
        case "map_type":
            key, value = proto.map_type.key_type, proto.map_type.value_type
            return f"map of {dtype_name(key)} to {_type_name(value)}"
    return "unknown"


def value_of(info: onnx.ValueInfoProto) -> Value:
    """The name, type and shape that a graph declares for an input or an output."""
    name, tensor = text(info.name), info.type.tensor_type

    def size(axis: int, dim: onnx.TensorShapeProto.Dimension) -> int | str:
        if dim.HasField("dim_value") and dim.dim_value >= 0:  # some converters write -1
            return dim.dim_value
        return f"{name}[{axis}]" if dim.dim_param in ("", "?", "None") else text(dim.dim_param)

    shape = tuple(size(axis, dim) for axis, dim in enumerate(tensor.shape.dim))
    return Value(name, _type_name(info.type), shape if tensor.HasField("shape") else None)
