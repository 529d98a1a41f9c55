"""The worker's part of `torchbook quantize`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchbook.errors import UsageError
from torchbook.inputs.example_data import stream_examples
from torchbook.inputs.model_spec import (
    is_model_spec,
    load_function,
    load_pretrained,
)
from torchbook.worker.checks import published, require_room_for_check, with_check
from torchbook.worker.records import final_event
from torchbook.worker.supervisor import Event, Job, Tell


def _budget(job: Job) -> Any:
    from torchbook.recipes.deploy.quantize import Agreement, Cosine, Metric

    if job["metric"]:
        return Metric(load_function(job["metric"]), job["max_drop"])
    if job["min_agreement"] is not None:
        return Agreement(job["min_agreement"])
    return None if job["min_cosine"] is None else Cosine(job["min_cosine"])


def _are_classes(model: Any) -> bool | None:
    """What a timm or transformers model says of itself, which its file no longer does."""
    if getattr(model, "pretrained_cfg", None) and getattr(model, "num_classes", 0) > 1:
        return True
    problem = getattr(getattr(model, "config", None), "problem_type", None)
    return problem and problem == "single_label_classification"


def _keeping_first(examples: Iterable[Any], first: list[Any]) -> Iterator[Any]:
    """The data is read only once, and the check needs one batch of it."""
    for example in examples:
        if not first:
            first.append(example)
        yield example


def run(job: Job, tell: Tell) -> Event:
    tell(None, "importing torch")
    from torchbook.recipes.deploy.onnx_export import destination_of, publish
    from torchbook.recipes.deploy.onnx_inspect import summarize
    from torchbook.recipes.deploy.pretrained_models import export_pretrained
    from torchbook.recipes.deploy.quantize import Report, quantize, source_lines

    destination_of(job["output"])  # a bad link should not wait for the search
    require_room_for_check(job)
    spec, budget, scratch = job["model"], _budget(job), Path(job["scratch"])
    source, locate, preprocess = Path(spec).expanduser(), None, None
    notes, conditions, are_classes = [], [], None
    if is_model_spec(spec):
        loaded = load_pretrained(spec, progress=lambda message: tell(None, message))
        if loaded.files[1:]:
            raise UsageError(
                f"a model of several files cannot be quantised whole; its {loaded.files[0]} can."
            )
        preprocess, source = loaded.preprocess, scratch / "float.onnx"
        next(stream_examples(job["examples"], [], preprocess))  # a wrong path should not wait
        exported = export_pretrained(loaded, source, progress=lambda _, text: tell(None, text))
        if exported.verdict == "refused":
            return final_event(Report("refused", findings=exported.findings))
        are_classes = _are_classes(loaded.model)
        conditions = exported.conditions
        notes = loaded.notes + [f"The file checks that {one}." for one in conditions]
        locate = source_lines(loaded.model, loaded.examples[0])
    inputs = summarize(source).require_usable().inputs
    if {"inputs_embeds", "past_key_values.0.key"} <= {one.name for one in inputs}:
        raise UsageError("a decoder that takes embeddings cannot be quantised; its encoder can.")
    shapes = [one.shape for one in inputs[:1] if one.shape]
    first: list[Any] = []
    report = quantize(
        source,
        _keeping_first(stream_examples(job["examples"], shapes, preprocess), first),
        scratch / "staged" / Path(job["output"]).name,
        budget=budget,
        are_classes=are_classes,
        locate=locate,
        progress=lambda message: tell(None, message),
        **job["options"],
    )

    def write(folder: Path, **options: Any) -> Any:
        from torchbook.recipes.deploy.hand_over import write_quantized_check

        files = source, first[0], report.files[0], folder
        return write_quantized_check(*files, conditions=conditions, **options)

    report = with_check(replace(report, notes=report.notes + notes), job, tell, write)
    return published(report, job, publish)
