"""`quantize` under its default budget, beside the stock quantisers at their best safe settings.

Every file is scored on samples that no search or calibration saw, by code that shares nothing with
`quantize`. `labelled_data.py` says where they come from. Set MODELS to a comma-separated list of
words to choose models, and EXPORTS to a folder in which to keep the float files between runs.
"""

import math
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.special
import torch
from torch import nn

from benchmarks import labelled_data
from benchmarks.measure import Target, median_seconds
from benchmarks.stock_quantizers import rivals
from torchbook.inputs.model_spec import load_pretrained
from torchbook.recipes.deploy.onnx_export import export, quietly
from torchbook.recipes.deploy.ort_threads import Settings, open_session
from torchbook.recipes.deploy.pretrained_models import export_pretrained
from torchbook.recipes.deploy.quantize import quantize
from torchbook.recipes.deploy.quantize.pipeline import instructions

MODELS = {
    "resnet18": "timm:resnet18.a1_in1k",
    "resnet50": "timm:resnet50.a1_in1k",
    "vit": "hf:google/vit-base-patch16-224",
    "distilbert": "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "minilm": "hf:sentence-transformers/all-MiniLM-L6-v2",
    "distilgpt2": "hf:distilbert/distilgpt2",
    "fashion": "",
}
_SEARCHED_BATCHES, _GLANCED_BATCHES = 16, 6
Batch = dict[str, Any]


@dataclass(frozen=True)
class Task:
    source: Path
    given: Sequence[Batch]
    fresh: Sequence[Batch]
    measure: str
    """One of "accuracy", "cosine" and "perplexity"."""


def _fashion(source: Path) -> Task:
    """A small network in the manner of MobileNet."""
    torch.manual_seed(0)

    def block(inputs: int, outputs: int, size: int, **more: Any) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False, **more)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]

    layers = block(1, 32, 3, stride=2)
    for inputs, outputs, stride in ((32, 64, 1), (64, 128, 2), (128, 256, 1), (256, 256, 1)):
        layers += block(inputs, inputs, 3, groups=inputs, stride=stride) + block(inputs, outputs, 1)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))
    x, labels = labelled_data.fashion("t10k")
    if not source.exists():
        labelled_data.trained(model, *labelled_data.fashion("train"), steps=800)
        export(model, x[:2], source, dynamic={"input": {0: "batch"}}, more_examples=[x[:3]])
    batches = [{"input": a, "label": b} for a, b in zip(x.split(8), labels.split(8), strict=True)]
    return Task(source, batches[:625], batches[625:], "accuracy")


def _task(name: str, source: Path) -> Task:
    if not MODELS[name]:
        return _fashion(source)
    with quietly():
        loaded = load_pretrained(MODELS[name])
    if not source.exists():
        export_pretrained(loaded, source)
    takes_texts = loaded.preprocess.takes == "texts"
    samples: list[Any] = labelled_data.sentences() if takes_texts else labelled_data.photographs()
    batches = []
    for start in range(0, min(len(samples), 5000), 8):
        inputs, labels = zip(*samples[start : start + 8], strict=True)
        batches.append(dict(loaded.preprocess(inputs)) | {"label": torch.tensor(labels)})
    if not takes_texts:  # they are too few to part, and the search sees only the first ones
        return Task(source, batches, batches[_SEARCHED_BATCHES:], "accuracy")
    measure = {"minilm": "cosine", "distilgpt2": "perplexity"}.get(name, "accuracy")
    return Task(
        source, batches[:375], batches[375 : None if measure == "accuracy" else 425], measure
    )


def _feed(session: Any, batch: Batch) -> Batch:
    feed = {name: tensor.numpy() for name, tensor in batch.items() if name != "label"}
    for one in session.get_inputs():
        if one.name.startswith("past_key_values."):
            feed[one.name] = np.zeros((len(feed["input_ids"]), one.shape[1], 0, one.shape[3]), "f")
            feed["position_ids"] = (feed["attention_mask"].cumsum(1) - 1).clip(0)
    return feed


def _answers(task: Task, session: Any, batches: Sequence[Batch]) -> Any:
    """Each sample's logits or embedding, or the loss of each token."""
    found = []
    for batch in batches:
        name = "sentence_embedding" if task.measure == "cosine" else session.get_outputs()[0].name
        (output,) = session.run([name], feed := _feed(session, batch))
        if task.measure == "perplexity":
            real = (feed["attention_mask"][:, 1:] * feed["attention_mask"][:, :-1]) == 1
            logits, tokens = output[:, :-1][real], feed["input_ids"][:, 1:][real]
            output = scipy.special.logsumexp(logits, 1) - logits[np.arange(len(tokens)), tokens]
        found.append(output)
    return np.concatenate(found)


def _result(task: Task, old: Any, new: Any) -> tuple[str, float]:
    """In words, and as a share of the default budget."""
    old = old[: len(new)]
    if task.measure == "cosine":
        cosine = float(np.mean((old * new).sum(1) / np.linalg.norm(new, axis=1)))
        return f"{cosine:.4f}", (1 - cosine) / 0.01
    if task.measure == "perplexity":
        before, after = math.exp(old.mean()), math.exp(new.mean())
        return f"{before:.1f} to {after:.1f}", (after / before - 1) / 0.02
    labels = np.concatenate([batch["label"] for batch in task.fresh])[: len(new)]
    before, after = (float((one.argmax(1) == labels).mean()) for one in (old, new))
    changed = (old.argmax(1) != new.argmax(1)).mean()
    return f"{before:.1%} to {after:.1%}, {changed:.1%} changed", (before - after) / 0.01


def _one_model(name: str, task: Task, folder: Path) -> Iterator[Target]:
    reference = open_session(task.source, Settings(1))
    old, timed = _answers(task, reference, task.fresh), _feed(reference, task.fresh[0])
    files, seconds = dict[tuple[str, str], Path](), dict[tuple[str, str], float]()
    unlabelled = [{k: v for k, v in batch.items() if k != "label"} for batch in task.given]
    kinds = {"no labels": unlabelled} | (
        {"labels": task.given} if task.measure == "accuracy" else {}
    )
    for setting, given in list(kinds.items())[: 1 if name == "vit" else 2]:
        start, file = time.perf_counter(), folder / f"{len(files)}.onnx"
        options: Any = {"are_classes": task.measure == "accuracy" or None, "are_shuffled": True}
        print(report := quantize(task.source, given, file, threads=1, **options), flush=True)
        if report.files:
            files["Torchbook", setting], seconds["Torchbook", setting] = (
                file,
                time.perf_counter() - start,
            )
    feeds = [_feed(reference, batch) for batch in task.given[:8]]
    for tool, setting, make in rivals(
        task.source, feeds, "net" not in name and name != "fashion", folder
    ):
        start, file = time.perf_counter(), folder / f"{len(files)}.onnx"
        try:
            with quietly():
                make(file)
            open_session(file, Settings(1)).run(None, timed)
            files[tool, setting], seconds[tool, setting] = file, time.perf_counter() - start
        except Exception as error:
            print(f"| {name} | {tool}, {setting} | fails: {' '.join(str(error).split())[:90]} |")
    sessions = {key: open_session(file, Settings(1)) for key, file in files.items()}
    calls = {
        str(k): partial(s.run, None, timed) for k, s in [("float", reference), *sessions.items()]
    }
    times = median_seconds(calls, 3 if name == "vit" else 9)
    speeds = {key: times["float"] / times[str(key)] for key in files}

    def error_of(key: tuple[str, str]) -> float:
        new = _answers(task, sessions[key], task.fresh[:_GLANCED_BATCHES])
        return float(np.square(new - old[: len(new)]).mean() / old.var())

    errors, used = {key: error_of(key) for key in files}, {}
    for tool in dict.fromkeys(tool for tool, _ in files):
        keys = [key for key in files if key[0] == tool]
        if tool != "Torchbook":  # the most exact of its fastest settings, and of all
            quick = [key for key in keys if speeds[key] > 0.95 * max(map(speeds.__getitem__, keys))]
            keys = list(dict.fromkeys(min(some, key=errors.__getitem__) for some in (quick, keys)))
        for key in keys:
            is_ruined = errors[key] > 0.2
            batches = task.fresh[: _GLANCED_BATCHES if is_ruined else None]
            words, used[key] = _result(task, old, _answers(task, sessions[key], batches))
            size = files[key].stat().st_size / task.source.stat().st_size
            figures = f"{words}{' (a glance)' * is_ruined} | {size:.2f}x | {speeds[key]:.2f}x"
            print(f"| {name} | {', '.join(key)} | {figures} | {seconds[key]:.0f} s |", flush=True)
            if tool != "Torchbook" and used[key] <= 1:
                break
    has_vnni, is_decoder = any("vnni" in one for one in instructions()[1]), "gpt" in name
    yield Target(f"{name}: a file is verified", ("Torchbook", "no labels") in files, "", at_least=1)
    fastest = max((speeds[k] for k in used if k[0] != "Torchbook" and used[k] <= 1), default=0)
    for key in (key for key in used if key[0] == "Torchbook"):
        what, size = f"{name}, {key[1]}", files[key].stat().st_size / task.source.stat().st_size
        yield Target(f"{what}: budget used", 100 * used[key], "%", at_most=100)
        yield Target(f"{what}: size", size, "x", at_most=0.4 if is_decoder else 0.33)
        least = (1.5 if is_decoder else 2) if has_vnni and MODELS[name] else None
        yield Target(f"{what}: speed", speeds[key], "x", at_least=least)
        yield Target(f"{what}: time", seconds[key], "s", at_most=180 if name == "resnet18" else 600)
        yield Target(
            f"{what}: fastest rival in budget", fastest / speeds[key], "x ours", at_most=1.05
        )


def run() -> Iterator[Target]:
    for name in MODELS:
        if any(word in name for word in os.environ.get("MODELS", "").split(",")):
            with tempfile.TemporaryDirectory() as folder:
                task = _task(name, Path(os.environ.get("EXPORTS", folder), f"{name}.onnx"))
                yield from _one_model(name, task, Path(folder))
