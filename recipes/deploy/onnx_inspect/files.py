"""Open an ONNX file, or say why it cannot be used."""

import functools
import mmap
import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from .graphs import stored_tensors
from .impostors import identify
from .runtime import version_problems
from .values import printable
from .weights import Weight, weight_of, weight_problems, weights_in
from .wire import NOT_LOADED, CutShort, parse_without_weights

if TYPE_CHECKING:
    import onnx_ir as ir

File = str | os.PathLike[str]
_IR_VERSION_KEY = b"\x08"


class OnnxFileError(ValueError):
    """The file cannot be used. The message is one line that names the cause."""


def refusal(path: Path, cause: str) -> OnnxFileError:
    """The error to raise about a file, with the cause made safe to print."""
    return OnnxFileError(printable(f"Cannot use {path}: {cause}"))


def _parse(path: Path) -> tuple[onnx.ModelProto, tuple[Weight, ...]]:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
        raise refusal(path, f"it is {kind}. Name the .onnx file itself.")
    with path.open("rb") as file:
        starts_well = file.read(1) == _IR_VERSION_KEY
        try:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                model = parse_without_weights(data)
            if not model.HasField("graph"):
                cause = "it holds no graph: it is truncated, or another kind of protobuf file."
            elif not model.opset_import and model.ir_version >= 3:
                cause = "it is truncated after the graph, or was saved without an opset."
            elif model.ir_version < 1:
                cause = "it has no IR version."
            else:
                return model, weights_in(model)
        except CutShort as cut:
            sizes = f"{status.st_size:,} bytes and needs at least {cut.needed:,}"
            cause = f"it is truncated: it has {sizes}. Fetch or export it again."
        except (ValueError, DecodeError, RecursionError) as error:
            cause = f"it starts like a model but is damaged ({error}). Copy it again, as binary."
    if what := identify(path):
        cause = f"it is {what}."
    elif not starts_well:
        cause = "it is not an ONNX model, nor any format known here."
    raise refusal(path, cause)


def read_file(path: Path) -> tuple[onnx.ModelProto, tuple[Weight, ...]]:
    try:
        return _parse(path)
    except FileNotFoundError:
        cause = "it is a link to a file that is gone." if path.is_symlink() else "no such file."
        raise refusal(path, cause) from None
    except OSError as error:
        raise refusal(path, f"{error.strerror}.") from None


def read_structure(file: File) -> onnx.ModelProto:
    """The model without its tensors of over 1 KB, which keep their names, types and shapes.

    Raises OnnxFileError if `file` is missing, damaged or not ONNX.
    """
    return read_file(Path(file).expanduser())[0]


def problems_of(path: Path, model: onnx.ModelProto, weights: tuple[Weight, ...]) -> list[str]:
    return [*weight_problems(path, weights), *version_problems(model)]


def refuse_any(path: Path, problems: Sequence[str]) -> None:
    if problems:
        more = f" Problems besides this one: {len(problems) - 1:,}." if problems[1:] else ""
        raise refusal(path, problems[0] + more)


def check_file(file: File) -> onnx.ModelProto:
    """As `read_structure`, but the weights must be there and the versions suit ONNX Runtime.

    Raises OnnxFileError with the first problem.
    """
    path = Path(file).expanduser()
    model, weights = read_file(path)
    refuse_any(path, problems_of(path, model, weights))
    return model


def load_model(file: File) -> onnx.ModelProto:
    """The checked model with all its weights. Unlike `onnx.load`, it reads Hugging Face's links.

    Raises OnnxFileError if `file` fails `check_file`, or its weights are damaged.
    """
    path = Path(file).expanduser()
    check_file(path)
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise refusal(path, f"its weights are damaged, or exceed 2 GB ({error}).") from None
    for name, tensor in stored_tensors(model):
        weight = weight_of(name, tensor)
        if weight.location is not None:
            with (path.parent / weight.location).open("rb") as data:
                data.seek(weight.offset)
                tensor.raw_data = data.read(weight.nbytes)
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    return model


def load_graph(file: File) -> "ir.Model":
    """The model in `file`, to edit. A weight is read each time that it is used, and never kept."""
    import onnx_ir as ir

    def read(stub: ir.ExternalTensor) -> ir.TensorProtocol:
        if not str(stub.location).startswith(NOT_LOADED):
            return ir.external_data.convert_tensors_from_external([stub])[0]
        start, end = map(int, str(stub.location).split()[1:])
        data = np.fromfile(path, np.uint8, end - start, offset=start)
        return ir.serde.deserialize_tensor(onnx.TensorProto.FromString(data.data))

    path = Path(file).absolute()
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        model = ir.serde.deserialize_model(parse_without_weights(data, ("graph", "initializer")))
    ir.external_data.set_base_dir(model.graph, path.parent)
    for value in model.graph.initializers.values():
        if isinstance(stub := value.const_value, ir.ExternalTensor):
            reader = functools.partial(read, stub)
            value.const_value = ir.LazyTensor(reader, stub.dtype, stub.shape, name=stub.name)
    return model
