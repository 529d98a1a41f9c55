"""The training loop that is estimated and measured."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

Loss = Callable[..., Tensor]
MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]
CopyTensor = Callable[[Tensor, tuple[int, ...]], Tensor]


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _sum_of_outputs(model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    outputs = [one for one in tensors_in(model(*args, **kwargs)) if one.requires_grad]
    if not outputs:
        raise ValueError("no output of the model requires a gradient; pass loss=")
    return torch.stack([output.mean().float() for output in outputs]).sum()


@dataclass(frozen=True)
class Step:
    model: nn.Module
    example: Any
    batch_size: int | None
    loss: Loss | None
    optimizer: MakeOptimizer
    accumulate: int

    def __post_init__(self) -> None:
        for name, count in {"batch_size": self.batch_size, "accumulate": self.accumulate}.items():
            if count is not None and count < 1:
                raise ValueError(f"{name} must be at least 1, not {count}")
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise ValueError("the model has no parameter to train")
        if any(map(nn.parameter.is_lazy, self.model.parameters())):
            raise ValueError("the model has lazy parameters; run it once first")

    @property
    def device(self) -> torch.device:
        device = next(self.model.parameters()).device
        return torch.device("cpu") if device.type == "meta" else device

    def copied_model(self, copy_tensor: CopyTensor) -> nn.Module:
        """A copy in training mode, so that the caller's weights and statistics stay as they are."""
        memo: dict[int, Any] = {id(b): copy_tensor(b, b.shape) for b in self.model.buffers()}
        for one in self.model.parameters():
            memo[id(one)] = nn.Parameter(copy_tensor(one, one.shape), one.requires_grad)
        for module in self.model.modules():  # deepcopy refuses what weight_norm leaves behind
            for kept in tensors_in(vars(module)):
                if id(kept) not in memo and not kept.is_leaf:
                    memo[id(kept)] = copy_tensor(kept, kept.shape)
        return copy.deepcopy(self.model, memo).train()

    def copied_example(self, copy_tensor: CopyTensor) -> Any:
        """The batch is the first axis of the first tensor, and of all that are as long."""
        example = dict(self.example) if isinstance(self.example, Mapping) else self.example
        batch = next((one.shape[:1] for one in tensors_in(example) if one.dim()), None)
        if self.batch_size and batch in (None, (0,)):
            raise ValueError("batch_size needs an example with at least one sample")

        def resized(tensor: Tensor) -> Tensor:
            if self.batch_size and tensor.shape[:1] == batch:
                return copy_tensor(tensor, (self.batch_size, *tensor.shape[1:]))
            return copy_tensor(tensor, tensor.shape)

        return tree_map_only(Tensor, resized, example)

    def new_optimizer(self, model: nn.Module) -> Optimizer:
        return self.optimizer([one for one in model.parameters() if one.requires_grad])

    def phases(self, model: nn.Module, example: Any, optimizer: Optimizer) -> Iterator[str]:
        """Train for one step, and yield the name of each phase just before it."""
        kwargs = example if isinstance(example, dict) else {}
        args = example if isinstance(example, tuple) else () if kwargs else (example,)
        optimizer.zero_grad()
        for _ in range(min(self.accumulate, 2)):  # every later pass repeats the second
            yield "forward"
            with torch.enable_grad():
                value = (self.loss or _sum_of_outputs)(model, *args, **kwargs)
            yield "backward"
            value.backward()
        yield "optimizer"
        optimizer.step()
