"""Checks on other machines: right files must pass there, and edited ones must fail.

The other machines are environments without torch and onnx: the oldest ONNX Runtime that the book
allows, its OpenVINO provider, and an old CPU if qemu-x86_64 is installed. MODELS names the models.
"""

import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import torch
from onnx.numpy_helper import from_array, to_array

from benchmarks.measure import Target
from torchbook.inputs.model_spec import load_pretrained
from torchbook.recipes.deploy import hand_over
from torchbook.recipes.deploy.onnx_export import quietly
from torchbook.recipes.deploy.replay import check, start_session

MODELS = "timm:resnet18.a1_in1k hf:sentence-transformers/all-MiniLM-L6-v2"
MODELS += " hf:distilbert/distilgpt2 hf:google-t5/t5-small"
_NEHALEM = "an emulated Nehalem, without AVX"
Machines = dict[str, tuple[list[str], list[str]]]
"""By name: the words that start Python, and check.py's options."""
Edit = Callable[[list[onnx.TensorProto], random.Random], None]


def _environment(folder: Path, *packages: str) -> str:
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    python = str(folder / "bin" / "python")
    subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
    return python


def machines(folder: Path) -> Machines:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    needs = [*project["optional-dependencies"]["cpu"], *project["dependencies"]]
    oldest = [f"{n.replace('>=', '==')}.*" for n in needs if re.match("onnxruntime|numpy", n)]
    old = _environment(folder / "oldest", *oldest)
    openvino = _environment(folder / "openvino", "onnxruntime-openvino")
    found: Machines = {
        " and ".join(oldest): ([old], []),
        "the OpenVINO provider": ([openvino], ["--provider", "OpenVINO"]),
    }
    if qemu := shutil.which("qemu-x86_64"):
        found[_NEHALEM] = [qemu, "-cpu", "Nehalem", old], []
    return found


def passes_on(machine: tuple[list[str], list[str]], folder: Path, file: Path) -> bool:
    words = [*machine[0], str(folder / "check.py"), str(file), *machine[1]]
    done = subprocess.run(words, capture_output=True, text=True)
    print(folder, *machine[0], *done.stdout.splitlines()[:3], sep=" | ", file=sys.stderr)
    return done.returncode == 0


def _change(weight: onnx.TensorProto, change: Callable[[Any], Any]) -> None:
    values = to_array(weight)
    weight.CopyFrom(from_array(np.asarray(change(values.copy()), values.dtype), weight.name))


def _scaled(factor: float) -> Edit:
    return lambda weights, draw: _change(draw.choice(weights), lambda values: values * factor)


def _one_row_zeroed(weights: list[onnx.TensorProto], draw: random.Random) -> None:
    def change(values: Any) -> Any:
        values.reshape(len(values) if values.ndim else 1, -1)[draw.randrange(len(values))] = 0
        return values

    _change(draw.choice([one for one in weights if one.dims] or weights), change)


def _through_float16(weights: list[onnx.TensorProto], _: random.Random) -> None:
    for weight in weights:
        _change(weight, lambda values: values.clip(-6e4, 6e4).astype(np.float16))


EDITS = {
    "one weight tensor times 1.01": _scaled(1.01),
    "one row of one weight tensor zeroed": _one_row_zeroed,
    "all weights rounded to float16": _through_float16,
}
QUANTISED_EDITS = {"one scale or bias times 1.25": _scaled(1.25), "one times 2": _scaled(2)}


def caught(folder: Path, file: Path, edit: Edit, draw: random.Random) -> bool | None:
    """None if the file has no weights. An edit counts even if it happens to change nothing."""
    model = onnx.load(file)
    floats = (one for one in model.graph.initializer if one.data_type == one.FLOAT)
    if not (weights := [one for one in floats if one.dims and to_array(one).any()]):
        return None
    edit(weights, draw)
    onnx.save(model, edited := file.with_name("edited.onnx"))
    del model, weights, floats
    try:
        return not check(folder, edited).passed
    finally:
        edited.unlink()


def _exported(spec: str, folder: Path) -> tuple[Path, float]:
    """The last file, and the whole command's time over the time before its check."""
    output, start = folder / ("out" if spec.startswith("hf:") else "model.onnx"), time.monotonic()
    words = ["-m", "torchbook", "export", spec, "-o", str(output), "--check", str(folder / "check")]
    log = subprocess.run([sys.executable, *words], check=True, capture_output=True, text=True)
    (before,) = re.findall(r"([\d.]+) s\] writing the check", log.stderr)
    return min(folder.rglob("*.onnx")), (time.monotonic() - start) / float(before)


def quantised(file: Path, example: Any, reduce: bool, is_static: bool) -> tuple[Path, Path]:
    """An int8 file and its check, as a CPU that never saturates writes it."""
    from onnxruntime import quantization

    names = [one.name for one in start_session(file).get_inputs()]
    tensors = example if isinstance(example, dict) else dict(zip(names, example, strict=True))
    feeds = iter([{name: tensors[name].numpy() for name in names if name in tensors}])
    small = file.with_name(f"int8_{reduce}.onnx")
    options = {"per_channel": True, "reduce_range": reduce}
    with quietly():
        if is_static:
            reader = mock.Mock(get_next=lambda: next(feeds, None))
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(file, small, reader, activation_type=unsigned, **options)
        else:
            quantization.quantize_dynamic(file, small, ["MatMul", "Gather"], **options)

    def exact(file: Path, config: dict[str, int], **settings: Any) -> Any:
        return start_session(file, config=config | {"session.x64quantprecision": 1}, **settings)

    with mock.patch.object(hand_over.folder, "start_session", start_session if reduce else exact):
        hand_over.write_quantized_check(file, tensors, small, small.with_suffix(""))
    return small, small.with_suffix("")


def run() -> Iterator[Target]:
    draw, tried, hits = random.Random(os.environ.get("SEED")), Counter[str](), Counter[str]()

    def count(what: str, result: bool | None) -> None:
        tried[what] += result is not None
        hits[what] += bool(result)

    def judge(kind: str, folder: Path, file: Path, edits: dict[str, Edit]) -> None:
        for name, machine in others.items():
            count(f"Right {kind} files that pass on {name}", passes_on(machine, folder, file))
        for name, edit in [*edits.items()] * 3:
            count(
                f"Edits of {kind} files that are caught: {name}", caught(folder, file, edit, draw)
            )

    with tempfile.TemporaryDirectory() as home:
        others = machines(Path(home))
        for spec in os.environ.get("MODELS", MODELS).split():
            with tempfile.TemporaryDirectory() as name:
                file, ratio = _exported(spec, folder := Path(name))
                size = sum(one.stat().st_size for one in (folder / "check").iterdir())
                yield Target(f"{spec}: the export's time with --check", ratio, "x", at_most=1.3)
                yield Target(f"{spec}: the check's size", size / 1e6, "MB", at_most=10)
                judge("float", folder / "check", file, EDITS)
                loaded = load_pretrained(spec)
                if loaded.generates:
                    continue
                example = loaded.examples[0]
                example = (example,) if isinstance(example, torch.Tensor) else example
                is_static = spec.startswith("timm:")
                judge("int8", *quantised(file, example, True, is_static)[::-1], QUANTISED_EDITS)
                small, own = quantised(file, example, False, is_static)
                what = "Full-range int8 files that fail here, as they should on AVX2 without VNNI"
                count(what, not check(own, small).passed)
                if nehalem := others.get(_NEHALEM):
                    count(
                        f"Right full-range files that pass on {_NEHALEM}",
                        passes_on(nehalem, own, small),
                    )
    for what, total in tried.items():
        # OpenVINO has faults of its own, which the check is right to report.
        least = total if what.startswith("Right") and "OpenVINO" not in what else None
        yield Target(what, hits[what], f"of {total}", at_least=least)
