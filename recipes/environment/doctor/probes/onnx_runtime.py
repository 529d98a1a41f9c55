"""Import ONNX Runtime, and see which provider a session really gets."""

from __future__ import annotations

from types import ModuleType

from .channel import installed, step, tell

_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


def _field(number: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return bytes([8 * number + 2, len(body)]) + body


def _model() -> bytes:
    """y = Conv(x, x) in ONNX's wire format. A convolution, so that CUDA needs cuDNN."""

    def value(number: int, name: bytes) -> bytes:
        return _field(number, _field(1, name), _field(2, _field(1, b"\x08\x01")))

    node = _field(1, _field(1, b"x"), _field(1, b"x"), _field(2, b"y"), _field(4, b"Conv"))
    graph = _field(7, node, _field(2, b"probe"), value(11, b"x"), value(12, b"y"))
    return b"\x08\x06" + graph + _field(8, b"\x10\x0b")


def _provider(ort: ModuleType, listed: list[str]) -> str:
    import numpy

    session = ort.InferenceSession(_model(), providers=[p for p in (_CUDA, _CPU) if p in listed])
    session.run(None, {"x": numpy.ones((1, 1, 2, 2), "float32")})
    return str(session.get_providers()[0])


def examine() -> None:
    present, listed, got = installed("onnxruntime"), [], None
    tell(installed=present)
    if present:
        with step("import onnxruntime"):
            import onnxruntime as ort

            listed = ort.get_available_providers()
            tell(version=ort.__version__, listed=listed, cuda=getattr(ort, "cuda_version", None))
    if listed:
        with step("session"):
            got = _provider(ort, listed)
            tell(provider=got)
    if _CUDA in listed and got != _CUDA and hasattr(ort, "preload_dlls"):
        with step("preload"):
            ort.preload_dlls()
        with step("preloaded session"):
            tell(preloaded_provider=_provider(ort, listed))
