"""From the module name that an exporter left on a node, to the line that calls that module."""

from collections.abc import Callable
from functools import cache

from torch import nn

from ..compare_models import Eager, Example, Place, Signature, shallow_twin

_WITH_WEIGHTS = ("linear", "conv", "addmm", "matmul", "embedding", "mm", "multi_head")


def source_lines(model: nn.Module, example: Example) -> Callable[[str], Place | None]:
    """The `locate` of `quantize`, for a file that was exported from `model`.

    It runs the model once on `example`, when it is first asked. It gives None for an unknown name.
    """

    @cache
    def places() -> list[Place]:
        signature = Signature(model, example)
        steps = Eager(shallow_twin(model).eval(), signature).steps(signature.inputs)
        return [step.place for step in steps if step.operation.startswith(_WITH_WEIGHTS)]

    def locate(name: str) -> Place | None:
        # An export adds wrappers in front of the name, and may leave containers out of it.
        parts = name.split(".")
        for start in range(len(parts)):
            for place in sorted(places(), key=lambda place: place.module.count(".")):
                remaining = iter(own := place.module.split("."))
                if own[-1] == parts[-1] and all(part in remaining for part in parts[start:]):
                    return place
        return None

    return locate
