"""What `quantize` and `compare` share: a budget's flags, and the float model with its data."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from torchbook.errors import UsageError
from torchbook.inputs.class_names import class_names_of
from torchbook.inputs.example_data import is_shuffled, stream_examples
from torchbook.inputs.model_spec import is_model_spec, load_function, load_pretrained
from torchbook.worker.supervisor import Job, Tell

_FLAGS = ("max_accuracy_drop", "min_agreement", "min_cosine", "metric", "max_drop")
_OF_LANGUAGE = {"max_perplexity_rise": "max_rise", "max_kl": "max_kl"}
_ENCODER = "encoder_model.onnx"


def budget_options(arguments: argparse.Namespace) -> Job:
    """The flags of a budget that were given."""
    given = {name: getattr(arguments, name) for name in (*_FLAGS, *_OF_LANGUAGE)}
    given = {name: value for name, value in given.items() if value is not None}
    if ("metric" in given) != ("max_drop" in given):
        raise UsageError("--metric and --max-drop go together.")
    if "max_kl" in given and given.keys() & {*_FLAGS}:
        raise UsageError("--max-kl goes only with --max-perplexity-rise, or alone.")
    return given


def budget_of(given: Job) -> Any:
    """None if no flag was given."""
    from torchbook.recipes.deploy.quantize import Accuracy, Agreement, Cosine, Metric, Perplexity

    if "metric" in given:
        return Metric(load_function(given["metric"]), given["max_drop"])
    if given.keys() & _OF_LANGUAGE:
        return Perplexity(**{_OF_LANGUAGE[name]: value for name, value in given.items()})
    kinds = {"max_accuracy_drop": Accuracy, "min_agreement": Agreement, "min_cosine": Cosine}
    return next((kinds[name](value) for name, value in given.items()), None)


def are_classes(model: Any) -> bool | None:
    """What a timm or transformers model says of itself, which its file no longer does."""
    if getattr(model, "pretrained_cfg", None) and getattr(model, "num_classes", 0) > 1:
        return True
    problem = getattr(getattr(model, "config", None), "problem_type", None)
    return problem and problem == "single_label_classification"


@dataclass
class Original:
    """The float model: a file, a folder that `export` wrote, or a MODEL that is `loaded`."""

    source: Path
    loaded: Any
    data: str
    tell: Tell
    notes: list[str] = field(default_factory=list)
    conditions: list[str] = field(default_factory=list)

    @classmethod
    def load(cls, spec: str, job: Job, tell: Tell) -> Self:
        if not is_model_spec(spec):
            from torchbook.recipes.deploy.onnx_inspect import summarize

            original = cls(Path(spec).expanduser(), None, job["examples"], tell)
            inputs = {one.name for one in summarize(original.first_file).require_usable().inputs}
            if {"inputs_embeds", "past_key_values.0.key"} <= inputs:
                raise UsageError(
                    "a decoder that takes embeddings cannot be quantised; its encoder can."
                )
            return original
        loaded = load_pretrained(spec, progress=lambda message: tell(None, message))
        if loaded.files[1:] and _ENCODER not in loaded.files:
            raise UsageError(f"this model cannot be quantised whole; its {loaded.files[0]} can.")
        next(stream_examples(job["examples"], [], loaded.preprocess))  # a bad path should not wait
        source = Path(job["scratch"], "float" if loaded.files[1:] else "float.onnx")
        return cls(source, loaded, job["examples"], tell, list(loaded.notes))

    @property
    def is_pair(self) -> bool:
        """Whether it is an encoder-decoder."""
        return bool(self.loaded.files[1:]) if self.loaded else (self.source / _ENCODER).is_file()

    @property
    def first_file(self) -> Path:
        inside = (self.source / name for name in (_ENCODER, "model.onnx"))
        return next(filter(Path.is_file, inside), self.source)

    def export(self) -> list[Any]:
        """Write a MODEL to `source`. It returns the findings of a refusal."""
        if not self.loaded:
            return []
        from torchbook.recipes.deploy.pretrained_models import export_pretrained

        exported = export_pretrained(
            self.loaded, self.source, progress=lambda _, text: self.tell(None, text)
        )
        self.conditions = exported.conditions
        return exported.findings if exported.verdict == "refused" else []

    def examples(self) -> Iterator[Any]:
        from torchbook.recipes.deploy.onnx_inspect import summarize

        inputs = summarize(self.first_file).require_usable().inputs
        shapes = [one.shape for one in inputs[:1] if one.shape]
        if not self.loaded:
            return stream_examples(self.data, shapes)
        options: Any = {"classes": class_names_of(self.loaded.model), "most": float("inf")}
        return stream_examples(self.data, shapes, self.loaded.preprocess, **options)

    def options(self) -> dict[str, Any]:
        """Those that `quantize` and `hold_to_budget` share."""
        return {
            "are_classes": self.loaded and are_classes(self.loaded.model),
            "are_shuffled": is_shuffled(self.data, self.loaded and self.loaded.preprocess),
            "progress": lambda message: self.tell(None, message),
        }
