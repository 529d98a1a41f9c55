"""The loop that every rank runs."""

import contextlib
import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Subset

from . import checkpoint

__all__ = ["Epoch", "Result", "Settings", "evaluate", "train"]

Samples = Any
"""A data set with a length, whose items are (input, class)."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How `train` runs. Raises ValueError for a number that is not positive, or a bad `seed`.

    Each rank adds up `accumulate` batches of `batch_size` samples for one step. The `checkpoint` is
    written every `save_every` steps, and after each epoch.
    """

    checkpoint: Path = Path("checkpoint.pt")
    epochs: int = 10
    batch_size: int = 32
    accumulate: int = 1
    lr: float = 0.002
    seed: int = 0
    save_every: int = 100

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "accumulate", "lr", "save_every"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be positive, not {getattr(self, name)}")
        if not 0 <= self.seed < 2**32:
            raise ValueError(f"seed must be from 0 to 2**32 - 1, not {self.seed}")


@dataclass(frozen=True)
class Epoch:
    """The scores on held-out samples after epoch `number`, counted from 1."""

    number: int
    loss: float
    accuracy: float
    samples: int


@dataclass(frozen=True)
class Result:
    """What `train` returns: the final weights on the CPU, and the scores of every epoch so far.

    `first_step` and `last_step` count the steps done before and after this call. The first is 0
    unless the run was resumed.
    """

    weights: dict[str, Tensor]
    history: list[Epoch]
    first_step: int
    last_step: int


def _device() -> torch.device:
    # get_backend() is "undefined" if none was named, and may also be a list of several.
    if "nccl" not in dist.get_backend_config():
        return torch.device("cpu")
    if not torch.cuda.is_initialized():  # no GPU was chosen, so all ranks would take the first
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


@torch.no_grad()
def evaluate(model: nn.Module, samples: Samples, batch_size: int) -> tuple[float, float, int]:
    """The mean loss, the accuracy and the number of samples, with each scored exactly once.

    Call it on every rank, and pass `model` without its DDP wrapper; it is left in eval mode. A
    sample is a pair of an input and a class.
    """
    model.eval()
    device = _device()
    for buffer in model.buffers():  # score with the statistics that the checkpoint holds
        dist.broadcast(buffer, src=0)
    mine = Subset(samples, range(dist.get_rank(), len(samples), dist.get_world_size()))
    totals = torch.zeros(3, dtype=torch.float64, device=device)
    for inputs, labels in DataLoader(mine, batch_size):
        logits, labels = model(inputs.to(device)), labels.to(device)
        totals[0] += F.cross_entropy(logits, labels, reduction="sum")
        totals[1] += (logits.argmax(1) == labels).sum()
        totals[2] += len(labels)
    dist.all_reduce(totals)
    loss, accuracy = (totals[:2] / totals[2]).tolist()
    return loss, accuracy, int(totals[2])


def _backward(model: DistributedDataParallel, inputs: Tensor, labels: Tensor, size: int) -> None:
    """Add up the batch's gradient `size` samples at a time, with one exchange at the end."""
    model.train()
    device = _device()
    pieces = list(zip(inputs.split(size), labels.split(size), strict=True))
    for number, (x, y) in enumerate(pieces, 1):
        with contextlib.nullcontext() if number == len(pieces) else model.no_sync():
            loss = F.cross_entropy(model(x.to(device)), y.to(device), reduction="sum")
            (loss / len(labels)).backward()


def _wrap(model: nn.Module, samples: Samples, size: int) -> DistributedDataParallel:
    # DDP regroups its gradients after the first backward pass, and with three ranks or more the
    # grouping decides the rounding. A pass that is thrown away puts a resumed run in step.
    wrapped = DistributedDataParallel(model)
    buffers = [buffer.clone() for buffer in model.buffers()]
    inputs, labels = next(iter(DataLoader(samples, size)))
    _backward(wrapped, inputs, labels, size)
    model.zero_grad()
    for buffer, before in zip(model.buffers(), buffers, strict=True):
        buffer.copy_(before)
    return wrapped


def train(
    model: nn.Module,
    training: Samples,
    held_out: Samples,
    settings: Settings,
    *,
    data_id: str = "",
    on_step: Callable[[int], object] | None = None,
    on_epoch: Callable[[Epoch], object] | None = None,
) -> Result:
    """Train a classifier in the current process group, going on from the checkpoint if any.

    `data_id` names the data, so that ranks or a checkpoint with other data are refused.

    Every rank passes the same model, settings and sets of (input, class) pairs. `on_step` gets the
    number of each step, and `on_epoch` the scores of each epoch. Raises ValueError for an empty
    set, and CheckpointError if the checkpoint cannot be used or another run is using it.
    """
    if not len(training) or not len(held_out):
        raise ValueError("the training and the held-out set each need at least one sample")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    run = {name: getattr(settings, name) for name in ("batch_size", "accumulate", "lr", "seed")}
    run |= {"ranks": ranks, "data": data_id, "samples": len(training)}
    model.to(_device())
    checkpoint.check_agreement(run | {"epochs": settings.epochs})

    wrapped = _wrap(model, training, settings.batch_size)
    optimizer = torch.optim.AdamW(model.parameters(), settings.lr)
    parts: dict[str, checkpoint.Stateful] = {"model": model, "optimizer": optimizer}
    sampler: DistributedSampler[Any] = DistributedSampler(training, seed=settings.seed)
    batches = BatchSampler(sampler, settings.batch_size * settings.accumulate, drop_last=False)

    with checkpoint.sole_run(settings.checkpoint):
        first_step, scores = checkpoint.resume(settings.checkpoint, run, parts)
        step, history = first_step, [Epoch(**one) for one in scores]
        for epoch in range(step // len(batches), settings.epochs):
            sampler.set_epoch(epoch)
            remaining = list(batches)[step % len(batches) :]
            for inputs, labels in DataLoader(training, batch_sampler=remaining):
                # Dropout differs between ranks, and follows from the step: no generator to save.
                torch.manual_seed(hash((settings.seed, step, rank)))
                _backward(wrapped, inputs, labels, settings.batch_size)
                optimizer.step()
                optimizer.zero_grad()
                step += 1
                if ends_epoch := step % len(batches) == 0:
                    score = evaluate(model, held_out, settings.batch_size)
                    history.append(Epoch(epoch + 1, *score))
                if rank == 0 and (ends_epoch or step % settings.save_every == 0):
                    scores = list(map(asdict, history))
                    checkpoint.save(settings.checkpoint, run, parts, step, scores)
                if on_step:
                    on_step(step)
            if on_epoch:
                on_epoch(history[-1])
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    return Result(weights, history, first_step, step)
