"""What a file computes, for a simplified or converted one to be held to."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..compare_models import (
    Close,
    Kind,
    OnnxFile,
    Probe,
    RunError,
    Subject,
    Tensors,
    UnsupportedOutput,
    as_inputs,
    file_probes,
    is_random,
    is_weak,
    made_up_examples,
    not_finite,
    unvaried_axes,
    verify,
)
from ..onnx_compare import Mismatch
from ..onnx_inspect import Summary, refusal, summarize
from ..ort_session import named_inputs


class Unverifiable(ValueError):
    """The original gives nothing that a simplified model could be checked against."""


def open_literally(path: Path, known_as: Path) -> tuple[OnnxFile, Summary]:
    """The runtime's own optimiser is a simplifier too, and can make the very same mistakes."""
    file, summary = OnnxFile(path, literal=True), summarize(path)
    try:
        _ = file.session
    except RunError as error:
        cause = " ".join(str(error).replace(str(path), str(known_as)).split())
        raise refusal(known_as, cause) from error
    return file, summary


def _sizes(probe: Probe) -> str:
    return ", ".join(f"{name}={size}" for name, size in probe.sizes.items()) or "its fixed sizes"


class Original:
    """The file at `copy`, with `probes` made from `examples`, or from random inputs.

    Errors name `source`, which the user knows. Raises `Unverifiable`. The kinds of values in `skip`
    are left out of the probes. Raises TypeError if `examples` is one example, and not a list.
    """

    def __init__(
        self, copy: Path, source: Path, examples: Sequence[Any], *, skip: Iterable[Kind] = ()
    ) -> None:
        if isinstance(examples, Mapping) or hasattr(examples, "shape"):
            raise TypeError("examples is a list of examples; put a single one in brackets")
        self._file, self.summary = open_literally(copy, source)
        overridable = [one.name for one in self._file.session.get_overridable_initializers()]
        inputs = [
            as_inputs(named_inputs(one, self.summary.inputs, overridable)) for one in examples
        ]
        try:
            inputs = inputs or made_up_examples(self._file, self.summary)
            self._require_proof(inputs)
        except UnsupportedOutput:
            kinds = ", ".join(map(str, self.summary.outputs))
            raise Unverifiable(f"Only numbers can be compared, and it returns {kinds}.") from None
        except ValueError as error:
            raise Unverifiable(str(error)) from None
        self.probes = file_probes(self._file, self.summary, inputs, skip=skip)
        self.checked_at = tuple(_sizes(probe) for probe in self.probes if probe.kind is None)

    def _require_proof(self, examples: Sequence[Tensors]) -> None:
        if all(is_weak(self._file(example)) for example in examples):
            why = not_finite(self._file(examples[0]), examples[0], self._file.weights())
            why = why or "the outputs are too near zero"
            raise ValueError(f"A match would prove nothing, as {why}.")
        if stuck := unvaried_axes(self.summary, examples):
            raise ValueError(
                f"The free axis {stuck[0][0]!r} ran only at size {stuck[0][1]}. "
                "Pass examples in which it varies, or fix it with sizes."
            )
        if any(is_random(self._file, example) for example in examples):
            raise ValueError("The model is random: two runs on one input differ.")

    def largest_error(
        self, candidate: Subject, judge: Close, advice: Mapping[Any, str] | None = None
    ) -> float:
        """As a share of its output's scale. Raises `Mismatch` for the first probe that fails.

        `advice` is what to add to the message, by the probe's kind of values.
        """
        verification = verify(self._file, candidate, self.probes, judge)
        for failure in verification.failures:
            values = f" with values {failure.probe.values}" if failure.probe.kind else ""
            message = f"at {_sizes(failure.probe)}{values}, {failure.judgement.note}"
            message += advice.get(failure.probe.kind, "") if advice else ""
            raise Mismatch(str(failure.judgement.fault), message)
        return max((output.max_rel for output in verification.outputs()), default=0.0)
