"""Open and run an ONNX file with NumPy and ONNX Runtime alone."""

# Needs from pip: onnxruntime
import os
from collections.abc import Mapping, Sequence
from typing import Any

__all__ = ["CPU", "import_runtime", "start_session"]

CPU = "CPUExecutionProvider"


def import_runtime() -> Any:
    """ONNX Runtime, whose official builds send telemetry unless told not to before they start.

    It returns the module, with telemetry off unless ORT_DISABLE_TELEMETRY says otherwise. Raises
    ModuleNotFoundError, with what to install, if it is missing.
    """
    quiet = os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1") == "1"
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "ONNX Runtime is missing: pip install onnxruntime, or onnxruntime-gpu for CUDA"
        ) from error
    if quiet:
        onnxruntime.disable_telemetry_events()  # for when it was imported earlier
    return onnxruntime


def start_session(
    file: str | os.PathLike[str] | bytes,
    providers: Sequence[Any] = (CPU,),
    *,
    config: Mapping[str, object] | None = None,
    options: Any = None,
    **settings: Any,
) -> Any:
    """An `InferenceSession` for `file`, a path or a serialised model, that logs nothing.

    `settings` are attributes of `SessionOptions`, and `config` has its entries; both are added to
    `options`, if you give some. A failure is raised, and never moves the session to the CPU. The
    runtime may still leave out one of the `providers`, so ask the session's `get_providers`.
    """
    runtime = import_runtime()
    if options is None:
        options, settings = runtime.SessionOptions(), {"log_severity_level": 4, **settings}
    for name, value in settings.items():
        setattr(options, name, value)
    for name, value in (config or {}).items():
        options.add_session_config_entry(name, str(value))
    source = file if isinstance(file, bytes) else os.fspath(file)
    session = runtime.InferenceSession(source, options, list(providers), enable_fallback=False)
    session.disable_fallback()
    return session
