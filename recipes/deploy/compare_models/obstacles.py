"""What keeps a model or its examples from proving anything, in words that name the cause."""

import itertools
from collections.abc import Callable, Sequence

from torch import nn

from .judge import Close
from .signature import Tensors
from .trees import Example, tensors_in


def require_values(model: nn.Module | None, examples: Sequence[Example]) -> None:
    """Raise ValueError for a model or example on the meta device, or an empty first example."""
    weights = (
        itertools.chain(model.named_parameters(), model.named_buffers())
        if model is not None
        else ()
    )
    if name := next((name for name, weight in weights if weight.is_meta), None):
        raise ValueError(
            f"{name} is on the meta device, where a tensor has a shape and no values; build the "
            "model on the CPU, or load its weights with load_state_dict(..., assign=True)"
        )
    if any(tensor.is_meta for tensor in tensors_in(list(examples))):
        raise ValueError("an example is on the meta device, so it has no values to run on")
    tensors = tensors_in(list(examples[:1]))
    # A state or a setting may be empty or not, whatever the batch is.
    batched = [tensor for tensor in tensors if tensor.dim() > 1] or tensors
    if batched and not any(tensor.numel() for tensor in batched):
        shape = tuple(batched[0].shape)
        raise ValueError(f"the example is empty, with the shape {shape}; give at least one row")


def not_finite(outputs: Tensors, inputs: Tensors, weights: Tensors) -> str | None:
    """If an output is NaN or infinite, say so, and name a weight or input that holds NaN."""
    if all(output.isfinite().all() for output in outputs.values()):
        return None
    suspects = [("the weight", weights), ("the example's", inputs)]
    sources = (
        f", and {words} {name} holds NaN"
        for words, tensors in suspects
        for name, tensor in tensors.items()
        if hasattr(tensor, "isnan") and tensor.isnan().any()
    )
    return f"the outputs are NaN or infinite{next(sources, '')}"


def differ(first: Tensors, second: Tensors) -> bool:
    """Whether two runs differ by more than the alignment of memory explains."""
    return bool(Close(1e-5)(first, second, ()).fault)


def is_random(subject: Callable[[Tensors], Tensors], inputs: Tensors) -> bool:
    """Whether three runs on the same inputs differ."""
    first = subject(inputs)
    return any(differ(first, subject(inputs)) for _ in range(2))
