"""The worker's part of `torchbook compare`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torchbook.errors import UsageError
from torchbook.inputs.example_data import load_examples
from torchbook.inputs.model_spec import is_model_spec, is_pretrained, load_pretrained
from torchbook.worker.budgets import Original, budget_of
from torchbook.worker.records import as_json, final_event
from torchbook.worker.supervisor import Event, Job, Tell

_EMBEDDING = "sentence_embedding"


def _is_quantised(spec: str) -> bool:
    from torchbook.recipes.deploy.onnx_inspect import summarize

    weights = () if is_model_spec(spec) else summarize(_file_of(spec)).weights
    narrow = sum(one.nbytes for one in weights if one.dtype.endswith(("int8", "int4")))
    return narrow > sum(one.nbytes for one in weights) / 10


def _event(comparison: Any, notes: list[str], job: Job) -> Event:
    if comparison.verdict == "different" and sum(map(_is_quantised, job["sides"])) == 1:
        notes = [*notes, "A quantised file always differs. To judge how much, add --budget."]
    report = as_json(comparison := replace(comparison, notes=notes + comparison.notes))
    del report["layers"]
    return {"report": report, "text": str(comparison)}


def _file_of(spec: str) -> Path:
    """A folder that `export` wrote stands for its model, or for its decoder."""
    path = Path(spec).expanduser()
    inside = (path / name for name in ("decoder_model_merged.onnx", "model.onnx"))
    return next(filter(Path.is_file, inside), path)


def _compare_decoding(job: Job, tell: Tell) -> Event | None:
    """A file with a cache is held to a model by name over whole decoding loops."""
    from torchbook.recipes.deploy.compare_models import split_example
    from torchbook.recipes.deploy.onnx_inspect import summarize
    from torchbook.recipes.deploy.verified_generation import compare_generation

    model, other = sorted(job["sides"], key=is_model_spec, reverse=True)
    if not is_pretrained(model) or is_model_spec(other):
        return None
    file = _file_of(other)
    names = [value.name for value in summarize(file).require_usable().inputs]
    if not any(name.startswith("past_key_values.") for name in names):
        return None
    pretrained = load_pretrained(model, progress=lambda message: tell(None, message))
    example, more = pretrained.examples[0], []
    if job["examples"]:
        types = {name: tensor.dtype for name, tensor in example.items()}
        given = load_examples(job["examples"], [], pretrained.preprocess)
        example, *more = (split_example(one, types)[0] for one in given)
    tell(None, "comparing decoding loops")
    path = file.parent if pretrained.files[1:] else file
    comparison = compare_generation(pretrained.model, example, path, more_examples=more)
    return _event(comparison, pretrained.notes, job)


def _compare_to_budget(job: Job, tell: Tell) -> Event:
    from torchbook.recipes.deploy.quantize import hold_to_budget

    options, (spec, candidate) = {"budget": budget_of(job["budget"])}, job["sides"]
    original = Original.load(spec, job, tell)
    if refusal := original.export():
        raise UsageError(f"{spec} cannot be exported to compare with: {refusal[0].cause}")
    options |= original.options() | {"may_lack_outputs": is_pretrained(spec)}
    held = hold_to_budget(original.source, candidate, original.examples(), **options)
    return final_event(replace(held, notes=original.notes + held.notes))


def _models(specs: list[str], tell: Tell) -> dict[int, Any]:
    """Each side that is a model. One by name has `sentence_embedding` if the other side has too."""
    from torchbook.recipes.deploy.onnx_inspect import summarize

    def load(spec: str, pools: bool) -> Any:
        tell(None, "" if is_pretrained(spec) else f"loading {spec}")
        return load_pretrained(spec, "float32", lambda message: tell(None, message), pools)

    files = [summarize(_file_of(one)).require_usable() for one in specs if not is_model_spec(one)]
    pools = all(any(one.name == _EMBEDDING for one in file.outputs) for file in files)
    models = {n: load(spec, pools) for n, spec in enumerate(specs) if is_model_spec(spec)}
    pooling = [n for n, loaded in models.items() if hasattr(loaded.model, _EMBEDDING)]
    if len(models) == 2 and len(pooling) == 1 and is_pretrained(spec := specs[pooling[0]]):
        models[pooling[0]] = load(spec, False)
    return models


def run(job: Job, tell: Tell) -> Event:
    tell(None, "importing torch")
    from torchbook.recipes.deploy.compare_models import compare_models, tensors_in
    from torchbook.recipes.deploy.onnx_inspect import summarize
    from torchbook.recipes.deploy.pretrained_models import fitted_to_file
    from torchbook.recipes.deploy.verified_export import kept_state

    if "budget" in job:
        return _compare_to_budget(job, tell)
    if decoded := _compare_decoding(job, tell):
        return decoded
    sides: list[Any] = []
    examples: list[Any] = []
    shapes: list[Any] = []
    preprocess, notes = None, list[str]()
    by_side = _models(job["sides"], tell)
    for number, spec in enumerate(job["sides"]):
        if loaded := by_side.get(number):
            model, own, preprocess = loaded.model, loaded.examples, preprocess or loaded.preprocess
            sides.append((model, own[0]))
            examples, notes = examples or own, notes + loaded.notes
            shapes.append(tensors_in(own[0])[0].shape if tensors_in(own[0]) else ())
        else:
            sides.append(_file_of(spec))
            inputs = summarize(sides[-1]).require_usable().inputs
            shapes[:0] = [value.shape for value in inputs[:1] if value.shape]
    if job["examples"]:
        examples = load_examples(job["examples"], shapes, preprocess)
    elif any(map(is_pretrained, job["sides"])):  # nobody chose these examples' sizes
        for summary in (summarize(side) for side in sides if isinstance(side, Path)):
            examples = [fitted_to_file(example, summary) for example in examples]
    tell(None, "comparing")
    comparison = compare_models(*sides, examples=examples)
    # Each probe runs on a new copy of the model, which hides what it remembers.
    models = [one for one, spec in zip(sides, job["sides"], strict=True) if is_model_spec(spec)]
    is_own = len(models) == 1 and not any(map(is_pretrained, job["sides"]))
    if comparison.verdict == "same" and is_own and (finding := kept_state(*models[0])):
        comparison = replace(comparison, verdict="different", findings=[finding])
    return _event(comparison, notes, job)
