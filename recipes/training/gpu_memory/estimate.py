"""Run a step on tensors that have a shape and no memory, and add up what would be alive."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .step import Loss, MakeOptimizer, Step, tensors_in

_KINDS = ("weights", "optimizer state", "inputs", "gradients", "activations", "temporaries")
_NEEDS_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)


class NeedsRealStep(ValueError):
    """The step can be measured, but shapes alone do not tell its memory."""


@dataclass(frozen=True)
class MemoryEstimate:
    """What `estimate_step` returns: the peak of a training step, and what it is made of."""

    peak: int
    """Bytes of tensor memory."""
    at_peak: dict[str, int]
    """The peak by kind: weights, optimizer state, inputs, gradients, activations, temporaries."""
    timeline: dict[str, NDArray[np.int64]] = field(repr=False, compare=False)
    """The same kinds, after each operator of the step."""
    phases: list[tuple[str, int]] = field(repr=False)
    """Where in the timeline forward, backward and optimizer begin."""


@dataclass
class _Block:
    size: int
    kind: str
    born: int
    freed: int | None = None


class _Ledger(TorchDispatchMode):
    """Notes when each storage appears as an operator's output, and when Python frees it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.clock, self.kind = 0, "weights"
        self.blocks: list[_Block] = []
        self._alive: dict[int, _Block] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if outputs := tensors_in(result):
            for output in outputs:
                self._block(output)
            self.clock += 1
        return result

    def relabel(self, tree: Any, kind: str) -> None:
        for tensor in tensors_in(tree):
            self._block(tensor).kind = kind

    def timeline(self, start: int) -> dict[str, NDArray[np.int64]]:
        changes = {kind: np.zeros(self.clock + 1, np.int64) for kind in _KINDS}
        for block in self.blocks:
            changes[block.kind][block.born] += block.size
            changes[block.kind][self.clock if block.freed is None else block.freed] -= block.size
        return {kind: change.cumsum()[start:-1] for kind, change in changes.items()}

    def _block(self, tensor: Tensor) -> _Block:
        storage = (tensor._values() if tensor.is_sparse else tensor).untyped_storage()
        if id(storage) not in self._alive:
            self._alive[id(storage)] = _Block(storage.nbytes(), self.kind, self.clock)
            self.blocks.append(self._alive[id(storage)])
            weakref.finalize(storage, self._free, id(storage))
        return self._alive[id(storage)]

    def _free(self, key: int) -> None:
        self._alive.pop(key).freed = self.clock


def estimate_step(
    model: nn.Module,
    example: Any,
    *,
    batch_size: int | None = None,
    loss: Loss | None = None,
    optimizer: MakeOptimizer = torch.optim.AdamW,
    accumulate: int = 1,
) -> MemoryEstimate:
    """The tensor memory of a training step, without allocating it. `model` may be on "meta".

    `example` is a tensor, a tuple of arguments or a dict of them; `batch_size` replaces the length
    of its first axis. `loss(model, *example)` runs the forward pass, and is the place for autocast.
    `accumulate` is the number of such batches between updates. `optimizer` makes the optimizer from
    a list of parameters. Raises NeedsRealStep if the step needs real values, and not only shapes,
    or has a fused recurrent layer.
    """
    step = Step(model, example, batch_size, loss, optimizer, accumulate)
    fused = nn.LSTM if step.device.type == "cpu" else nn.RNNBase
    if any(isinstance(module, fused) for module in model.modules()):
        raise NeedsRealStep(
            "a fused recurrent kernel hides its activations, so an estimate would be several times "
            "too low; use measure_step or measure_up_to"
        )
    try:
        with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True), _Ledger() as ledger:
            phases = _train(step, ledger)
    except _NEEDS_VALUES as error:
        raise NeedsRealStep(
            f"the step cannot run on shapes alone, because of {error.func}; "
            "use measure_step or measure_up_to"
        ) from error
    start = phases[0][1]
    timeline = ledger.timeline(start)
    moment = int(np.sum(list(timeline.values()), axis=0).argmax())
    at_peak = {kind: int(sizes[moment]) for kind, sizes in timeline.items()}
    phases = [(name, clock - start) for name, clock in phases]
    return MemoryEstimate(sum(at_peak.values()), at_peak, timeline, phases)


def _train(step: Step, ledger: _Ledger) -> list[tuple[str, int]]:
    """Two steps, since an optimizer makes its state in the first. Returns the second's phases."""

    def fake(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=tensor.dtype, device=step.device)

    model = step.copied_model(fake)
    ledger.kind = "inputs"
    example = step.copied_example(fake)
    optimizer = step.new_optimizer(model)
    for group in optimizer.param_groups:  # CUDA's default, which PyTorch drops for fake tensors
        if step.device.type == "cuda" and group.get("foreach", 0) is None:
            group["foreach"] = not group.get("fused")
    for _ in range(2):
        phases = []
        for phase in step.phases(model, example, optimizer):
            ledger.relabel([one.grad for one in model.parameters()], "gradients")
            ledger.kind = "activations" if phase == "forward" else "temporaries"
            phases.append((phase, ledger.clock))
        ledger.relabel(list(optimizer.state.values()), "optimizer state")
    return phases
