"""ONNX Runtime's quantisers and NNCF, at each of their settings that no CPU saturates on."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod, QuantType

Feeds = Sequence[dict[str, Any]]
_WEIGHTS: dict[str, dict[str, Any]] = {
    "7-bit weights": {"weight_type": QuantType.QInt8, "reduce_range": True},
    "uint8 weights": {"weight_type": QuantType.QUInt8},
}
_RANGES: dict[str, dict[str, Any]] = {
    "extremes": {},
    "mean extremes": {"extra_options": {"CalibMovingAverage": True}},
    "percentiles": {"calibrate_method": CalibrationMethod.Percentile},
}


def _static(source: Path, feeds: Feeds, target: Path, **options: Any) -> None:
    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        remaining = iter(feeds)

        def get_next(self) -> dict[str, Any] | None:
            return next(self.remaining, None)

    options["extra_options"] = {"MatMulConstBOnly": True, **options.get("extra_options", {})}
    quantization.quantize_static(
        source, target, Reader(), per_channel=True, activation_type=QuantType.QUInt8, **options
    )


def _nncf(source: Path, feeds: Feeds, is_transformer: bool, target: Path) -> None:
    nncf = importlib.import_module("nncf")
    model = onnx.load(source)
    read = {name for node in model.graph.node for name in node.input}
    for output in [one for one in model.graph.output if one.name in read]:
        model.graph.output.remove(output)  # NNCF fails on an output that a layer reads
    result = nncf.quantize(
        model,
        nncf.Dataset(feeds),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(feeds),
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            overflow_fix=nncf.OverflowFix.ENABLE
        ),
    )
    onnx.save(result, target)


def rivals(
    source: Path, feeds: Feeds, is_transformer: bool, folder: Path
) -> Iterator[tuple[str, str, Callable[[Path], None]]]:
    """A tool, one of its settings, and what writes the file. All have a scale for each channel."""
    quantization.quant_pre_process(source, ready := folder / "ready.onnx", skip_symbolic_shape=True)
    layers: Any = {"op_types_to_quantize": ["MatMul", "Gemm", "Gather"]} if is_transformer else {}
    for weights, options in _WEIGHTS.items():
        if is_transformer:
            dynamic = partial(quantization.quantize_dynamic, ready, per_channel=True, **options)
            yield "quantize_dynamic", weights, partial(dynamic, **layers)
    for ranges, more in list(_RANGES.items())[: 2 if is_transformer else 3]:
        for weights, options in list(_WEIGHTS.items())[: 1 if is_transformer else 2]:
            some = feeds[: 4 if is_transformer or "calibrate_method" in more else None]
            static = partial(_static, ready, some, **options, **more, **layers)
            yield "quantize_static", f"{weights}, {ranges}", static
    yield (
        "NNCF",
        "SmoothQuant" if is_transformer else "mixed",
        partial(_nncf, source, feeds, is_transformer),
    )
