"""Spare the default exporter from reading its own library of operators anew for each export.

It parses the source and the type hints of hundreds of functions every time, which takes longer than
tracing a small model. Its table of them is still built afresh, so an operator that is registered
later is found.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock


class _Unparsed:
    """Stands for a function's parsed source, of which the table needs only the domain."""

    def __init__(self, parse: Callable[[Any], Any], function: Any) -> None:
        self.domain = function.opset.domain
        self._parsed = functools.partial(parse, function)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parsed(), name)


@functools.cache
def _remembering(read: Callable[..., Any], kind: type) -> Callable[..., Any]:
    kept = functools.lru_cache(maxsize=4096)(read)

    def read_once(function: Any, *args: Any, **kwargs: Any) -> Any:
        return (kept if isinstance(function, kind) else read)(function, *args, **kwargs)

    return read_once


@contextlib.contextmanager
def known_signatures() -> Iterator[None]:
    """Neither of the names that it replaces is public. A release that lacks one is only slower."""
    onnxscript = importlib.import_module("onnxscript")
    with contextlib.ExitStack() as patches:
        with contextlib.suppress(AttributeError):
            traced = onnxscript.TracedOnnxFunction
            lazy = property(functools.partial(_Unparsed, traced.function_ir.fget))
            patches.enter_context(mock.patch.object(traced, "function_ir", lazy))
        with contextlib.suppress(ImportError, AttributeError):
            schemas = importlib.import_module("torch.onnx._internal.exporter._schemas")
            read = _remembering(schemas.op_signature_from_function, onnxscript.values.Op)
            patches.enter_context(mock.patch.object(schemas, "op_signature_from_function", read))
        yield
