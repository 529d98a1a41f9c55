"""Compare two models or files from start to end, and say where they part."""

import contextlib
import linecache
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import torch
from torch import nn
from torch.utils._pytree import tree_map

from ..onnx_inspect import Summary, summarize
from .eager import Eager, shallow_twin
from .examples import Types, split_example
from .file_probes import axes_of, made_up_examples, types_of
from .judge import Fault, Measurement, Witness
from .locate import Layer, Step, locate
from .obstacles import not_finite, require_values
from .onnx_file import OnnxFile
from .places import Place, place_of_error
from .probes import Probe, ProbeMaker
from .signature import Axes, Signature, Tensors, unique_names
from .trees import Example, from_numpy, leaves, tensors_in
from .verification import Result, Subject, Verification, verify
from .weights import Difference, differing_weights, require_shown

Model = nn.Module | tuple[nn.Module, Example] | str | os.PathLike[str]
"""A module, a module with an example of its own arguments, or an ONNX file."""
_TOPIC = "compare_models"
_SAME_TENSORS = "Check that both sides take and return the same tensors, at the same sizes."


@dataclass(frozen=True)
class Finding:
    """What is wrong, where, and what to do about it."""

    id: str
    module: str | None
    file: str | None
    line: int | None
    cause: str
    fix: str
    topic: str
    """The Torchbook page that tests the fix."""

    @classmethod
    def at(cls, place: Place | None, id: str, cause: str, fix: str, topic: str) -> "Finding":
        """A finding at `place`, which may be unknown. Give `cause` without its full stop."""
        if place and place.library_line:
            library, number = place.library_line
            cause += f" (in {'/'.join(Path(library).parts[-2:])}:{number})"
        file, line = place.line if place and place.line else (None, None)
        return cls(id, place.module if place else None, file, line, f"{cause}.", fix, topic)

    def __str__(self) -> str:
        lines = [f"Module: {self.module}"] if self.module else []
        if self.file and self.line:
            code = linecache.getline(self.file, self.line).strip()
            lines.append(f"Line:   {self.file}:{self.line}: {code}")
        lines += [f"Cause:  {self.cause}", f"Fix:    {self.fix}", f"Page:   {self.topic}"]
        return "\n".join(lines)


@dataclass(frozen=True)
class Comparison:
    """What `compare_models` found: the verdict, each output's errors and any findings."""

    verdict: Literal["same", "different"]
    outputs: list[Measurement]
    findings: list[Finding]
    probes: int
    """How many inputs both sides were compared on."""
    notes: list[str]
    tried: list[str]
    not_tried: list[str]
    layers: list[Layer] = field(default_factory=list)
    """If they differ: each step of one side, a model if there is one, on a failing input."""

    def __str__(self) -> str:
        same = "they differ by rounding at most" if self.verdict == "same" else "compared"
        lines = [f"{self.verdict.capitalize()}: {same} on {self.probes} probes."]
        lines += [f"Output {output}." for output in self.outputs]
        lines += [f"Note: {note}" for note in self.notes]
        kinds = {"Tried": self.tried, "Not tried": self.not_tried}
        lines += [f"{words}: {'; '.join(some)}." for words, some in kinds.items() if some]
        return "\n".join([*lines, *map(str, self.findings)])


@dataclass
class _Side:
    """A subject whose inputs and outputs are renamed and ordered to fit the other side's."""

    subject: Eager | OnnxFile
    types: Types
    summary: Summary | None = None
    outputs: Sequence[str] = ()
    lone: Sequence[str] = ()
    """The outputs that only one side has."""
    meets_a_runtime: bool = True
    """Between two models, torch computes every gate, and no approximation needs an excuse."""

    def feed(self, inputs: Tensors) -> Tensors:
        if set(self.types) <= set(inputs):
            return {name: inputs[name] for name in self.types}
        fits = len(inputs) == len(self.types)
        return dict(zip(self.types, inputs.values(), strict=True)) if fits else inputs

    def _chosen(self, outputs: Tensors) -> Tensors:
        names = (name for name in (*self.outputs, *outputs) if name not in self.lone)
        return {name: outputs[name] for name in names if name in outputs}

    def with_weight(self, name: str, value: torch.Tensor) -> Subject:
        changed = self.subject.with_weight(name, value)
        return lambda inputs: self._chosen(changed(self.feed(inputs)))

    def __call__(self, inputs: Tensors) -> Tensors:
        return self._chosen(self.subject(self.feed(inputs)))

    def witnesses(self, inputs: Tensors) -> Iterator[Witness]:
        for witness in self.subject.witnesses(self.feed(inputs)):
            if self.meets_a_runtime or not witness.approximates:
                yield replace(witness, outputs=self._chosen(witness.outputs))

    def steps(self, inputs: Tensors) -> list[Step]:
        return self.subject.steps(self.feed(inputs))


def _side(model: Model, examples: Sequence[Example]) -> _Side:
    if not isinstance(model, nn.Module | tuple):
        summary = summarize(model).require_usable()
        return _Side(OnnxFile(summary.path), types_of(summary), summary)
    if not examples and not isinstance(model, tuple):
        raise ValueError("a model needs an example; only for two files can one be made up")
    module, example = model if isinstance(model, tuple) else (model, examples[0])
    if not tensors_in(example):
        example = tree_map(from_numpy, example)
    require_values(module, [example])
    signature = Signature(module, example)
    types = {name: tensor.dtype for name, tensor in signature.inputs.items()}
    return _Side(Eager(shallow_twin(module).eval(), signature), types)


def _inputs(example: Example, lead: _Side, other: _Side) -> Tensors:
    """An example as `lead` names it. A mapping may use the tensor names of either side."""
    if isinstance(example, Mapping) and not lead.types.keys() <= example.keys():
        found = dict(leaves(example))
        flat = dict(zip(unique_names(found), found.values(), strict=True))
        if other.types.keys() <= example.keys() and len(other.types) == len(lead.types):
            example = lead.feed({name: example[name] for name in other.types})
        elif lead.types.keys() <= flat.keys():
            example = flat
    return split_example(example, lead.types)[0]


def _free_axes(sides: Sequence[_Side], examples: Sequence[Tensors]) -> Axes:
    """Those that every file declares; between two models, those that differ in the examples."""
    names, tables = list(examples[0]), []
    for side in sides:
        fed = side.feed({name: name for name in names})  # type: ignore[misc]
        if side.summary:
            tables.append({str(fed.get(key)): one for key, one in axes_of(side.summary).items()})
    axes: dict[str, dict[int, str]] = {name: {} for name in names}
    labels: dict[tuple[int, ...], str] = {}
    for name, tensor in examples[0].items():
        for axis in range(tensor.dim()):
            sizes = tuple(example[name].shape[axis] for example in examples)
            if tables and all(axis in table.get(name, {}) for table in tables):
                axes[name][axis] = tables[0][name][axis]
            elif not tables and len(set(sizes)) > 1:
                axes[name][axis] = labels.setdefault(sizes, f"{name}[{axis}]")
    return axes


def _pair_outputs(first: _Side, second: _Side, examples: Sequence[Tensors]) -> str | None:
    """Outputs go by name if one side has all the other's names, and else in order.

    Returns words for those that only one side has. The others are still compared.
    """
    try:
        ours, *_ = [list(first(example)) for example in examples]
    except Exception as error:
        place = place_of_error(error)
        where = f" at {place.line[0]}:{place.line[1]}" if place and place.line else ""
        raise ValueError(f"the reference fails on an example{where}: {error}") from error
    try:
        theirs = list(second(examples[0]))
    except Exception:  # the comparison will report it
        return None
    common = [name for name in ours if name in theirs]
    numbered = all(name.startswith("output") for name in common)
    if len(common) < min(len(ours), len(theirs)) or (numbered and len(ours) != len(theirs)):
        return None
    first.outputs = second.outputs = common
    first.lone = second.lone = [name for name in ours + theirs if name not in common]
    side = "reference" if len(ours) > len(theirs) else "candidate"
    return f"Only the {side} returns {', '.join(first.lone)}" if first.lone else None


def _hidden(
    differences: Iterable[Difference], sides: Sequence[_Side], probes: Sequence[Probe]
) -> list[Difference]:
    """Both sides are asked, as folding can leave a weight without effect on one of them."""
    in_order = sorted(enumerate(sides), key=lambda one: bool(one[1].summary))  # files load slowly
    return [d for d in differences if not any(d.shows(side, probes, n) for n, side in in_order)]


def _probe_weights(first: _Side, second: _Side, maker: ProbeMaker) -> tuple[Verification, str]:
    """Verify on further probes, for weights that differ where the others did not look."""
    sides, known = (first, second), set(maker.probes)
    differences = differing_weights(*(side.subject.weights() for side in sides))
    results, unseen = list[Result](), []
    for difference in _hidden(differences, sides, maker.accepted):
        maker.add_rows(difference.rows)
        new = [probe for probe in maker.accepted if probe not in known]
        known.update(new)
        results += (checked := verify(first, second, new)).results
        if checked.failures:
            return Verification(tuple(results)), f"The weight {difference}. "
        unseen += _hidden([difference], sides, [result.probe for result in results])
    require_shown(unseen)
    return Verification(tuple(results)), ""


def _explain(first: _Side, second: _Side, failure: Result) -> tuple[Finding, list[Layer]]:
    evidence = f"At {failure.probe}, {' '.join(failure.judgement.note.split()).rstrip('.')}"
    if failure.judgement.fault in (Fault.RUNTIME, Fault.STRUCTURE, Fault.DTYPE):
        return Finding.at(None, "compare-interface", evidence, _SAME_TENSORS, _TOPIC), []
    # Only a model has source lines.
    sides = (second, first) if first.summary and not second.summary else (first, second)
    layers, layer = locate(*(side.steps(failure.probe.make()) for side in sides))
    cause = f"The first step that differs is {layer.operation}. {evidence}" if layer else evidence
    fix = "Compare the weights and the settings of this step on both sides."
    place = layer.place if layer else None
    return Finding.at(place, "compare-mismatch", cause, fix, _TOPIC), layers


def compare_models(
    reference: Model,
    candidate: Model,
    *,
    examples: Sequence[Example] = (),
    seed: int = 0,
) -> Comparison:
    """Run both on `examples` and on probes made from them. Each is a module or an ONNX file.

    Modules are compared in eval mode, as copies. Give one as `(module, example)` if its arguments
    differ from the other side's. Tensors are paired by name where the names agree, and else in
    order. An output that only one side has is a difference. Weights that differ are probed, and
    ValueError is raised if no probe depends on them. It is also raised if the reference fails on an
    example, or returns only zeros or NaN.

        compare_models(model, "model.onnx", examples=[torch.randn(2, 3, 224, 224)]).verdict

    A difference between the two is reported in the result, and raises no error.
    """
    examples = examples or [one[1] for one in (reference, candidate) if isinstance(one, tuple)][:1]
    require_values(None, examples)
    first, second = _side(reference, examples), _side(candidate, examples)
    first.meets_a_runtime = bool(first.summary or second.summary)
    lead, other = (second, first) if first.summary and not second.summary else (first, second)
    inputs = [_inputs(one, lead, other) for one in examples]
    if not inputs:
        assert isinstance(first.subject, OnnxFile) and first.summary, "both are files"
        inputs = made_up_examples(first.subject, first.summary)
    lone = _pair_outputs(first, second, inputs)
    axes = _free_axes([first, second], inputs)
    maker = ProbeMaker(first, inputs, axes, lead.subject.usage, seed=seed)
    maker.add_values()
    maker.add_sizes()
    with contextlib.suppress(Exception):  # the comparison will report it
        maker.add_constants(other.subject.usage)
    verification, weight = verify(first, second, maker.accepted), ""
    if not (verification.failures or lone):
        if verification.proves_nothing:
            why = not_finite(first(inputs[0]), inputs[0], first.subject.weights())
            raise ValueError(
                f"in the reference, {why}, so a match would prove nothing"
                if why
                else "the reference's outputs are near zero or decided by ties on every probe, so "
                "a match would prove nothing; use trained weights and a real example"
            )
        further, weight = _probe_weights(first, second, maker)
        verification = Verification(verification.results + further.results)
    failures = sorted(verification.failures, key=lambda r: (r.probe.foreign, bool(r.probe.kind)))
    findings, layers = list[Finding](), list[Layer]()
    if failures:
        finding, layers = _explain(first, second, failures[0])
        findings.append(replace(finding, cause=weight + finding.cause))
    if lone:
        cause = lone + ". The other outputs match on the probes" * (not failures)
        findings.append(Finding.at(None, "compare-interface", cause, _SAME_TENSORS, _TOPIC))
    return Comparison(
        "different" if findings else "same",
        verification.outputs(),
        findings,
        len(verification.results),
        verification.notes(),
        *maker.kinds(),
        layers,
    )
