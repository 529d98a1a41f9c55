"""The stock exporters beside verified_export, judged on inputs that none of them saw.

Set ZOO to a comma-separated list of words to run only the models whose names hold one of them.
Set STOCK=0 to leave the stock exporters out.
"""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from benchmarks.measure import Target
from benchmarks.zoo import DECODERS, ZOO, Entry
from torchbook.recipes.deploy.kv_cache import generate
from torchbook.recipes.deploy.onnx_export import quietly
from torchbook.recipes.deploy.verified_export import verified_export
from torchbook.recipes.deploy.verified_export.tracing.deadline import deadline
from torchbook.recipes.deploy.verified_generation import verified_generation

TOLERANCE = 1e-3
STOCK_TIME_LIMIT = 120  # three times ours, so that no rival loses narrowly to the clock
Inputs = tuple[Tensor, ...]


def _expected(model: nn.Module, inputs: Inputs) -> list[Any] | None:
    try:
        with torch.no_grad():
            return [tensor.numpy() for tensor in tree_leaves(model(*inputs))]
    except (RuntimeError, AssertionError):
        return None  # not a size that this model takes


def _judge(file: Path, cases: list[tuple[Inputs, list[Any]]], conditions: list[str]) -> str:
    """Shares no code with the comparison under test."""
    outcome = "right"
    for inputs, expected in cases:
        try:
            session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
            feed = {i.name: x.numpy() for i, x in zip(session.get_inputs(), inputs, strict=False)}
            actual = session.run(None, feed)
        except Exception as error:
            outcome = "guarded" if any(one in str(error) for one in conditions) else "CRASH"
            if outcome == "CRASH":
                break
            continue
        for got, wanted in zip(actual, expected, strict=True):
            if (
                got.shape != wanted.shape
                or not np.abs(got - wanted).max() <= TOLERANCE * np.abs(wanted).max()
            ):
                return "WRONG"
    return outcome


def _stock(
    model: nn.Module, example: Inputs, axes: dict[int, str], file: Path, dynamo: bool
) -> str:
    """Why there is no file, or an empty string."""
    names = [f"input{index}" for index in range(len(example))]
    options: dict[str, Any] = {"dynamic_axes": dict.fromkeys(names, axes)}
    if dynamo:
        options = {"dynamic_shapes": (axes,) * len(example)}
    try:
        with deadline(STOCK_TIME_LIMIT), quietly():
            torch.onnx.export(model, example, file, input_names=names, dynamo=dynamo, **options)
    except TimeoutError:
        return "timeout"
    except Exception:
        return "fails"
    return ""


def _outcomes(entry: Entry, with_sizes: bool, folder: Path) -> list[str]:
    torch.manual_seed(0)
    model, example = entry.build(), entry.inputs(2, *entry.sizes)
    axes = {0: "batch", **(entry.axes if with_sizes else {})}
    sizes = entry.unseen if with_sizes else [entry.sizes] * 3
    inputs = [example, *(entry.inputs(n, *size) for n, size in zip((3, 1, 5), sizes, strict=True))]
    cases = [(one, expected) for one in inputs if (expected := _expected(model, one))]
    outcomes = []
    for dynamo in (True, False):
        file = folder / f"stock{dynamo}.onnx"
        if os.environ.get("STOCK") == "0":
            outcomes.append("not run")
            continue
        outcomes.append(_stock(model, example, axes, file, dynamo) or _judge(file, cases, []))
    dynamic = dict.fromkeys(range(len(example)), axes)
    report = verified_export(model, example, folder / "ours.onnx", dynamic=dynamic)
    judged = f", {_judge(report.files[0], cases, report.conditions)}" if report.files else ""
    return [*outcomes, report.verdict + judged]


def _decodes_as_generate(model: Any, file: Path) -> bool:
    """Verified on one batch, and then equal to `generate` for 60 tokens on another."""
    tokens, mask = torch.randint(3, 500, (5, 9)), torch.arange(9) >= torch.arange(5)[:, None]
    seen, unseen = (
        {"input_ids": tokens[r], "attention_mask": mask[r].long()} for r in ([0, 1], [2, 3, 4])
    )
    if verified_generation(model, seen, file).verdict != "verified":
        return False
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    wanted = model.generate(**unseen, max_new_tokens=60, **options)[:, 9:]
    return bool(generate(session, **unseen, max_new_tokens=60).tolist() == wanted.tolist())


def run() -> Iterator[Target]:
    onnxruntime.set_default_logger_severity(4)
    words = os.environ.get("ZOO", "").split(",")
    rows = {}
    print("| Model | Batch: default | legacy | ours | Batch and size: default | legacy | ours |")
    for name, entry in ZOO.items():
        if any(word in name for word in words):
            with tempfile.TemporaryDirectory() as folder:
                rows[name] = [
                    o for sizes in (False, True) for o in _outcomes(entry, sizes, Path(folder))
                ]
            print(f"| {name} | {' | '.join(rows[name])} |", flush=True)
    verified = sum(row[2] == "verified, right" for row in rows.values())
    bad = sum(row[5].endswith(("WRONG", "CRASH")) for row in rows.values())
    refused = sum(row[5] == "refused" for row in rows.values())
    whole = sum(row[5] == "verified, right" for row in rows.values())
    yield Target("Verified and right with a dynamic batch", verified, "models", at_least=len(rows))
    yield Target("Wrong or crashing with dynamic sizes", bad, "models", at_most=0)
    yield Target("Refused with dynamic sizes", refused, "models", at_most=0)
    yield Target("Verified and right with dynamic sizes", whole, "models", at_least=0.9 * len(rows))
    decoders = {name: build for name, build in DECODERS.items() if any(w in name for w in words)}
    for name, build in decoders.items():
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            is_right = _decodes_as_generate(build(), Path(folder, "model.onnx"))
        yield Target(
            f"Verified with a cache, and equal to generate: {name}", is_right, "", at_least=1
        )
