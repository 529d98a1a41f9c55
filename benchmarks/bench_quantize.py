"""`quantize` beside ONNX Runtime's defaults and NNCF's accuracy-aware mode, on real models.

Every file is scored on fresh samples by code that shares nothing with the search. The text is
sentences of Python's manual. The images are random crops of scikit-image's photographs, which is
harder than a validation set, as many crops show nothing that the model knows.

Set MODELS to a comma-separated list of words to choose models, IMAGES to a folder of your own
photographs, SAMPLES for another number, and NNCF=0 to leave NNCF out. TIME_LIMIT is the seconds
that our search and NNCF's each get.
"""

import importlib
import os
import random
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization
from PIL import Image

from benchmarks.measure import Target, median_seconds
from torchbook.inputs.model_spec import load_pretrained
from torchbook.recipes.deploy.onnx_export import quietly
from torchbook.recipes.deploy.ort_threads import Settings, open_session
from torchbook.recipes.deploy.pretrained_models import export_pretrained
from torchbook.recipes.deploy.quantize import Agreement, Cosine, quantize

MODELS = {
    "hf:sentence-transformers/all-MiniLM-L6-v2": Cosine(0.99),
    "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english": Agreement(0.98),
    "timm:resnet18.a1_in1k": Agreement(0.98),
    "hf:google/vit-base-patch16-224": Agreement(0.98),
    "hf:distilbert/distilgpt2": Agreement(0.98),
}
TIME_LIMIT = float(os.environ.get("TIME_LIMIT", 600))
Feed = dict[str, Any]


def _sentences(count: int) -> list[str]:
    prose = " ".join(p for text in topics.values() for p in text.split("\n\n") if p[:1].isalpha())
    found = {s for s in re.split(r"(?<=\.)\s+", " ".join(prose.split())) if 30 < len(s) < 200}
    return random.Random(0).sample(sorted(found), min(count, len(found)))


def _crops(count: int) -> list[Image.Image]:
    if folder := os.environ.get("IMAGES"):
        files = sorted(Path(folder).rglob("*.[jJ][pP]*[gG]"))
        return [Image.open(file).convert("RGB") for file in random.Random(0).sample(files, count)]
    data, draw = importlib.import_module("skimage.data"), random.Random(0)
    names = ("astronaut", "chelsea", "coffee", "rocket", "camera", "coins", "clock", "brick")
    photos, crops = [Image.fromarray(getattr(data, name)()) for name in names], []
    for photo in draw.choices(photos, k=count):
        side = round(min(photo.size) * draw.uniform(0.6, 1))
        left, top = (draw.randint(0, length - side) for length in photo.size)
        crops.append(photo.crop((left, top, left + side, top + side)))
    return crops


def _feed(session: Any, batch: dict[str, Any]) -> Feed:
    feed = {name: tensor.numpy() for name, tensor in batch.items()}
    for one in session.get_inputs():
        if one.name.startswith("past_key_values."):
            feed[one.name] = np.zeros((len(feed["input_ids"]), one.shape[1], 0, one.shape[3]), "f")
            feed["position_ids"] = (feed["attention_mask"].cumsum(1) - 1).clip(0)
    return feed


def _answers(outputs: list[Any], feed: Feed, by_cosine: bool) -> list[Any]:
    """For each sample, its classes or its vectors, without the padding."""
    first = outputs[0] if by_cosine else outputs[0].argmax(-1)
    if outputs[0].ndim == 2:
        return list(first)
    return [row[kept == 1].ravel() for row, kept in zip(first, feed["attention_mask"], strict=True)]


def _scorer(by_cosine: bool, reference: Any, feeds: list[Feed]) -> Callable[..., float]:
    def answers(session: Any, feed: Feed) -> list[Any]:
        return _answers(session.run([session.get_outputs()[0].name], feed), feed, by_cosine)

    wanted = {id(feed): answers(reference, feed) for feed in feeds}

    def score(session: Any, some: list[Feed] = feeds) -> float:
        pairs = [p for f in some for p in zip(wanted[id(f)], answers(session, f), strict=True)]
        if by_cosine:
            return float(np.mean([a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs]))
        return float(np.hstack([a == b for a, b in pairs]).mean())

    return score


def _static(source: Path, target: Path, feeds: list[Feed]) -> None:
    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        remaining = iter(feeds[:8])

        def get_next(self) -> Feed | None:
            return next(self.remaining, None)

    quantization.quantize_static(source, target, Reader())


def _nncf(source: Path, target: Path, feeds: list[Feed], score: Any, drop: float) -> None:
    nncf, runtime = map(importlib.import_module, ("nncf", "onnxruntime"))
    deadline = time.monotonic() + TIME_LIMIT

    def validate(model: Any, some: Any) -> float:
        if time.monotonic() > deadline:
            raise TimeoutError(f"still searching after {TIME_LIMIT:.0f} s")
        session = runtime.InferenceSession(
            model.SerializeToString(), None, ["CPUExecutionProvider"]
        )
        return float(score(session, list(some)))

    is_transformer = any(node.op_type == "Softmax" for node in onnx.load(source).graph.node)
    result = nncf.quantize_with_accuracy_control(
        onnx.load(source),
        nncf.Dataset(feeds[:8]),
        nncf.Dataset(feeds),
        validate,
        max_drop=drop,
        subset_size=8,
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
    )
    onnx.save(result, target)


def _one_model(spec: str, budget: Any, folder: Path) -> Iterator[Target]:
    name, count = spec.replace(":", "/").rpartition("/")[2], int(os.environ.get("SAMPLES", 720))
    with quietly():
        loaded = load_pretrained(spec)
    kept = (
        Path(__file__).parents[1]
        / ".tools"
        / "exports"
        / (f"{name}.onnx" if spec[0] == "t" else f"{name}/model.onnx")
    )
    source = (
        kept
        if os.environ.get("REUSE")
        else export_pretrained(loaded, folder / "float.onnx").files[0]
    )
    samples = (_sentences if loaded.preprocess.takes == "texts" else _crops)(count * 4 // 3)
    batches = [loaded.preprocess(samples[at : at + 8]) for at in range(0, len(samples), 8)]
    given, reference = batches[: len(batches) * 3 // 4], open_session(source, Settings(1))
    feeds, by_cosine = [_feed(reference, batch) for batch in batches], isinstance(budget, Cosine)
    fresh, searched = feeds[len(given) :], feeds[: len(given) : 3]
    search = partial(quantize, source, given, budget=budget, time_limit=TIME_LIMIT, threads=1)
    makers: dict[str, Callable[[Path], Any]] = {
        "ours": lambda to: print(report := search(to), *report.trials, sep="\n", flush=True),
        "quantize_dynamic": lambda to: quantization.quantize_dynamic(source, to),
        "quantize_static": lambda to: _static(source, to, searched),
    }
    if os.environ.get("NNCF") != "0":
        makers["NNCF"] = lambda to: _nncf(
            source, to, searched, _scorer(by_cosine, reference, searched), 1 - budget.least
        )
    score, rows = _scorer(by_cosine, reference, fresh), {}
    for maker, make in makers.items():
        file, start = folder / f"{maker}.onnx", time.perf_counter()
        try:
            make(file)
            seconds, session = time.perf_counter() - start, open_session(file, Settings(1))
            pair = {"old": reference, "new": session}
            times = median_seconds({k: partial(s.run, None, fresh[0]) for k, s in pair.items()}, 7)
            size = file.stat().st_size / source.stat().st_size
            rows[maker] = score(session), size, times["old"] / times["new"], seconds
            print(
                f"| {name} | {maker} | {{:.4f}} | {{:.2f}}x | {{:.2f}}x | {{:.0f}} s |".format(
                    *rows[maker]
                ),
                flush=True,
            )
        except Exception as error:
            print(
                f"| {name} | {maker} | no file: {' '.join(str(error).split())[:90]} |", flush=True
            )
    yield Target(f"{name}: a file is verified", "ours" in rows, "", at_least=1)
    if ours := rows.pop("ours", None):
        is_encoder = not loaded.generates
        yield Target(
            f"{name}: score on fresh samples", 100 * ours[0], "%", at_least=100 * budget.least
        )
        yield Target(f"{name}: size", ours[1], "x", at_most=0.45 if is_encoder else None)
        yield Target(f"{name}: speed", ours[2], "x")
        yield Target(f"{name}: search", ours[3], "s", at_most=300 if "MiniLM" in name else None)
        rivals = [row[2] / ours[2] for row in rows.values() if row[0] >= budget.least]
        yield Target(
            f"{name}: the fastest rival within the budget",
            max(rivals, default=0),
            "x ours",
            at_most=1.05,
        )


def run() -> Iterator[Target]:
    words, speeds = os.environ.get("MODELS", "").split(","), []
    print("| Model | Method | Score | Size | Speed | Time |")
    for spec, budget in MODELS.items():
        if any(word in spec for word in words):
            with tempfile.TemporaryDirectory() as folder:
                for target in _one_model(spec, budget, Path(folder)):
                    speeds += [target.measured] * (
                        target.what.endswith("speed") and "gpt" not in spec
                    )
                    yield target
    if words == [""]:
        yield Target(
            "Encoders at 1.5x the speed", sum(one >= 1.5 for one in speeds), "of 4", at_least=3
        )
