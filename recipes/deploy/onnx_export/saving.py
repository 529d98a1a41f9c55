"""Write an ONNX model, one weight at a time, and without the paths of its source."""

import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from ..onnx_inspect import field_head, load_graph

SINGLE_FILE_BYTES = 1_900_000_000
"""Protocol buffers stop at 2 GiB; heavier weights go to a second file."""
_SMALL_BYTES, _PAGE = 1024, 4096
_PARTS = ("graph", "functions", "node", "attribute", "g", "graphs", "initializer", "value_info")


def _strip(message: Any) -> None:
    fields = (*_PARTS, "input", "output")
    for name in (name for name in fields if name in message.DESCRIPTOR.fields_by_name):
        value = getattr(message, name)
        parts = [value] * message.HasField(name) if hasattr(value, "ListFields") else value
        for part in (part for part in parts if not isinstance(part, str)):
            for note in {"doc_string", "metadata_props"} & {*part.DESCRIPTOR.fields_by_name}:
                part.ClearField(note)
            _strip(part)


def strip_source_paths(model: onnx.ModelProto) -> None:
    """Remove, in place, the stack traces and notes that the exporters attach to a model's parts.

    The model's own `metadata_props` and `doc_string`, where authors put labels, are kept.
    """
    _strip(model)


def _weights_name(path: Path) -> str:
    """A name of its own, so that an older model beside it keeps working until it is replaced."""
    return f"{path.name}.{uuid.uuid4().hex[:8]}.data"


def _stored(weight: ir.TensorProtocol, file: Path, offset: int | None) -> ir.ExternalTensor:
    shape, name = ir.Shape(weight.shape.numpy()), str(weight.name)
    return ir.ExternalTensor(file.name, offset, weight.nbytes, weight.dtype, shape=shape, name=name)


def _write_inline(proto: onnx.ModelProto, weights: dict[str, Any], path: Path) -> None:
    """A message is a run of fields in any order, so the `weights` can follow the graph's others."""
    light = [one for one in proto.graph.initializer if one.name not in weights]
    proto.graph.ClearField("initializer")
    proto.graph.initializer.extend(light)
    heads, graph = [], proto.graph.SerializeToString()
    proto.ClearField("graph")
    for name, one in weights.items():
        head = onnx.TensorProto(name=name, dims=one.shape.numpy(), data_type=one.dtype)
        start = head.SerializeToString() + field_head(head.RAW_DATA_FIELD_NUMBER, one.nbytes)
        size = len(start) + one.nbytes
        heads.append(field_head(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, size) + start)
    size = len(graph) + sum(map(len, heads)) + sum(one.nbytes for one in weights.values())
    imports = onnx.ModelProto(opset_import=proto.opset_import).SerializeToString()
    proto.ClearField("opset_import")  # it comes last, so that a file which is cut off is unusable
    with path.open("wb") as stream:
        stream.write(proto.SerializeToString() + field_head(proto.GRAPH_FIELD_NUMBER, size) + graph)
        for before, one in zip(heads, weights.values(), strict=True):
            stream.write(before)
            stream.write(one.tobytes())
        stream.write(imports)


def save(model: ir.Model | onnx.ModelProto, path: Path) -> list[Path]:
    """Write `model` to `path`, and return its files. A traced `ir.Model` loses its source paths.

    Weights too large for one file go into a second one beside it. The write is not atomic, so save
    into a `staging_folder` and then `publish`.
    """
    whole = model if isinstance(model, ir.Model) else ir.serde.deserialize_model(model)
    values = (value for graph in whole.graphs() for value in graph.initializers.values())
    held = {value: value.const_value for value in values if value.const_value}
    is_split = sum(weight.nbytes for weight in held.values()) >= SINGLE_FILE_BYTES
    if isinstance(model, onnx.ModelProto) and not is_split:
        onnx.save(model, path, "protobuf")
        return [path]
    files, offset = [path, *[path.with_name(_weights_name(path))] * is_split], 0
    heavy = {
        value: weight
        for value, weight in held.items()
        if (weight.nbytes > _SMALL_BYTES or isinstance(weight, ir.ExternalTensor))
        and weight.dtype != ir.DataType.STRING
        and (is_split or value.graph is whole.graph)
    }
    try:
        for value, weight in heavy.items():
            value.const_value = _stored(weight, files[-1], offset)
            if is_split:
                with files[1].open("ab") as stream:
                    stream.writelines([weight.tobytes(), bytes(-weight.nbytes % _PAGE)])
                    offset = stream.tell()
        proto = ir.serde.serialize_model(whole)
    finally:
        for value, weight in heavy.items():
            value.const_value = weight
    if model is whole:
        strip_source_paths(proto)
    _write_inline(proto, {str(v.name): weight for v, weight in heavy.items() if not is_split}, path)
    return files


def save_anew(
    files: list[Path],
    path: Path,
    edit: Callable[[ir.Model], ir.Model] | None = None,
    *,
    weights: str | None = None,
) -> list[Path]:
    """Write the `files` that `save` made to `path`, with an `edit` that changes no weight.

    It returns the new files. A second file is moved and not copied, and `weights` is its new name.
    """
    model = ir.load(files[0], "protobuf") if files[1:] else load_graph(files[0])
    model = edit(model) if edit else model
    if not files[1:]:
        return save(model, path)
    data = Path(shutil.move(files[1], path.with_name(weights or _weights_name(path))))
    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        if isinstance(old := value.const_value, ir.ExternalTensor):
            value.const_value = _stored(old, data, old.offset)
    path.write_bytes(ir.serde.serialize_model(model).SerializeToString())
    return [path, data]
