"""Fuse attention and normalisation with ONNX Runtime's optimiser, if that is right and faster."""

# Needs from pip: onnxruntime
from functools import partial
from pathlib import Path
from typing import Any

from ..compare_models import compare_models
from ..kv_cache import Cache
from ..onnx_export import publish, quietly, staging_folder
from ..ort_threads import Settings, available_cpus, open_session, time_in_turn
from ..verified_generation import compare_generation
from .loading import Pretrained

_FASTER = 1.03


def _feed(session: Any, example: dict[str, Any]) -> dict[str, Any]:
    """The example, and for a decoder an empty past."""
    feed = {name: tensor.numpy() for name, tensor in example.items()}
    if all(one.name in feed for one in session.get_inputs()):
        return {one.name: feed[one.name] for one in session.get_inputs()}
    return Cache(session).inputs(feed["input_ids"], feed["attention_mask"])


def _speedup(plain: Path, fused: Path, example: dict[str, Any]) -> tuple[float, float, float]:
    sessions = {file: open_session(file, Settings(available_cpus())) for file in (plain, fused)}
    calls = {file: partial(s.run, None, _feed(s, example)) for file, s in sessions.items()}
    timings = time_in_turn(calls, rounds=15)
    return timings[fused].speedup_over(timings[plain])


def fuse(pretrained: Pretrained, file: Path) -> str:
    """Replace the verified `file` if fusing verifies and measures faster. Says what happened."""
    from onnxruntime.transformers.optimizer import optimize_model

    model, example = pretrained.model, pretrained.examples[0]
    kind = "gpt2" if pretrained.generates else "vit" if "pixel_values" in example else "bert"
    with staging_folder(file) as folder:
        try:
            with quietly():
                optimized = optimize_model(str(file), kind, opt_level=0)
                optimized.save_model_to_file(str(fused := folder / file.name))
                counts = optimized.get_fused_operator_statistics()
            low, speedup, _ = _speedup(file, fused, example)
        except Exception as error:  # the optimiser and the runtime raise all kinds
            return f"Not fused: that fails with {' '.join(str(error).split())[:160]}."
        made = ", ".join(f"{count} {name}" for name, count in counts.items() if count) or "nothing"
        if low <= 1 or speedup < _FASTER:
            return f"Not fused: the optimiser made {made}, at {speedup:.2f}x the speed."
        if pretrained.generates:
            comparison = compare_generation(model, example, fused)
        else:
            comparison = compare_models(model, fused, examples=pretrained.examples)
        if comparison.findings:
            return f"Not fused: the result differs. {comparison.findings[0].cause}"
        publish([fused], file)
    return f"Fused {made}, at {speedup:.2f}x the speed. The file now runs only in ONNX Runtime."
