"""The states of random generators, in a form that `torch.load` accepts with `weights_only`."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random


def seed_everything(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch, on every device.

    Raises ValueError unless `seed` is from 0 to 2**32 - 1.
    """
    if not 0 <= seed < 2**32:
        raise ValueError(f"seed must be from 0 to 2**32 - 1, not {seed}")
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _plain(state: Any) -> Any:
    return tree_map_only(np.ndarray, np.ndarray.tolist, state)


def state_of(generator: Generator) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return _plain(dict(generator.bit_generator.state))
    if isinstance(generator, np.random.RandomState):
        return _plain(generator.get_state(legacy=False))
    return generator.getstate()


def set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def global_states() -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": _plain(np.random.get_state(legacy=False)),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        "mps": torch.mps.get_rng_state() if torch.backends.mps.is_available() else None,
    }


def set_global_states(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if cuda := states["cuda"][: torch.cuda.device_count()]:
        torch.cuda.init()  # or the states would wait for CUDA's start, and an earlier seed win
        torch.cuda.set_rng_state_all(cuda)
    if states.get("mps") is not None and torch.backends.mps.is_available():
        torch.mps.set_rng_state(states["mps"])


@contextlib.contextmanager
def seeded(*keys: int) -> Iterator[None]:
    """Inside, the CPU's global generators depend on `keys` alone. Afterwards they are as before."""
    before = random.getstate(), np.random.get_state(), torch.get_rng_state()
    # Three seeds: all three are Mersenne Twisters, and could otherwise draw the same numbers.
    first, second, third = np.random.SeedSequence(keys).generate_state(3).tolist()
    random.seed(first)
    np.random.seed(second)
    torch.default_generator.manual_seed(third)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
        torch.set_rng_state(before[2])
