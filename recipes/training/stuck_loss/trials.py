"""Short training runs on a copy."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .copies import Copy, Loss, backward, batches_of, on_a_copy, optimizer_of


def _train(twin: Copy, optimizer: Optimizer, stream: Iterable[Any]) -> list[float]:
    losses = []
    for batch in stream:
        losses.append(backward(twin, optimizer, batch))
        if not math.isfinite(losses[-1]):
            break
        optimizer.step()
    return losses


def overfit_batch(
    model: nn.Module,
    loss_fn: Loss,
    data: Any,
    *,
    optimizer: Optimizer | None = None,
    steps: int = 200,
) -> list[float]:
    """Train a copy of the model on the first batch alone, and return the loss before each step.

    It uses a copy of `optimizer`, with its present rate and state, or else a new Adam with a rate
    of 0.001. It ends early, with the first loss that is not finite. Dropout and label smoothing
    stay on, and can keep the loss of a sound model above zero. Raises ValueError if there is
    nothing to train.
    """
    if steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}")
    with on_a_copy(model, loss_fn, data, optimizer=optimizer) as twin:
        return _train(twin, optimizer_of(twin), [next(batches_of(data, 1))] * steps)


def sweep_rates(
    model: nn.Module,
    loss_fn: Loss,
    data: Any,
    *,
    optimizer: Optimizer | None = None,
    rates: Iterable[float] = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0),
    steps: int = 100,
) -> dict[float, float]:
    """Train a copy of the model at each rate, and give the mean loss of the last fifth of the run.

    Each run starts from the same weights and random state, and reads `data` anew. One whose loss
    stops being finite gives infinity. It uses a copy of `optimizer`, or else Adam. The group with
    the highest rate gets the rate that is tried, and the other groups keep their ratio to it.
    Raises ValueError unless there are rates and all are positive.
    """
    rates = list(rates)
    if not rates or not all(0 < rate < math.inf for rate in rates):
        raise ValueError(f"rates must be one or more positive numbers, not {rates}")
    data = list(batches_of(data, steps)) if isinstance(data, Iterator) else data
    reached = {}
    for rate in rates:
        with on_a_copy(model, loss_fn, data, optimizer=optimizer) as twin:
            stepper = optimizer_of(twin)
            highest = max(float(group["lr"]) for group in stepper.param_groups)
            for group in stepper.param_groups:
                group["lr"] = rate * (float(group["lr"]) / highest if highest else 1)
            last = _train(twin, stepper, batches_of(data, steps, repeat=True))[
                -max(steps // 5, 1) :
            ]
        reached[rate] = sum(last) / len(last) if math.isfinite(last[-1]) else math.inf
    return reached
