"""A loader whose batches depend on their place in the run, and on nothing that came before."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from .generators import seeded

_Ticket = tuple[tuple[int, int, int], list[int]]
"""(seed, epoch, position), and the indices of that batch."""


@dataclass
class _Batches(Dataset[Any]):
    dataset: Any
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, ticket: _Ticket) -> Any:
        keys, indices = ticket
        with seeded(*keys):
            if fetch := getattr(self.dataset, "__getitems__", None):
                return self.collate(fetch(indices))
            return self.collate([self.dataset[index] for index in indices])


def _unchanged(batch: Any) -> Any:
    return batch


class ResumableLoader:
    """A DataLoader that goes on from the middle of an epoch, with the same augmentations.

    Each batch seeds the global generators from (seed, epoch, position) while it is made, so the
    number of workers does not matter, and resuming reads none of the batches before. `epoch` and
    `position` count the epochs and batches handed out. A loop that is left early goes on from
    there. `options`, such as `num_workers` and `pin_memory`, go to the DataLoader. Raises TypeError
    for an IterableDataset or a sampler, and ValueError if the samples make no batch.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] = default_collate,
        **options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset):
            raise TypeError("a stream has no positions to resume from; use a data set with indices")
        if ours := {"sampler", "batch_sampler", "generator", "in_order"} & set(options):
            raise TypeError(f"ResumableLoader decides the order itself, and takes no {min(ours)}")
        if batch_size < 1 or seed < 0:
            raise ValueError("batch_size must be positive, and seed must not be negative")
        self._size, self._batch_size, self._seed = len(dataset), batch_size, seed
        self._shuffle, self._drop_last = shuffle, drop_last
        if not len(self):
            raise ValueError(f"{self._size} samples make no batch of {batch_size}")
        self.epoch = self.position = 0
        self._tickets: list[_Ticket] = []
        self._loader = DataLoader(
            _Batches(dataset, collate_fn),
            batch_size=None,
            sampler=self._tickets,
            collate_fn=_unchanged,
            generator=torch.Generator(),  # or each new iterator would draw from the global one
            **options,
        )

    def __len__(self) -> int:
        whole, rest = divmod(self._size, self._batch_size)
        return whole + bool(rest and not self._drop_last)

    def __iter__(self) -> Iterator[Any]:
        order, size = np.arange(self._size), self._batch_size
        if self._shuffle:
            np.random.default_rng([self._seed, self.epoch]).shuffle(order)
        self._tickets[:] = [
            ((self._seed, self.epoch, place), order[place * size : (place + 1) * size].tolist())
            for place in range(self.position, len(self))
        ]
        for batch in self._loader:
            self.position += 1  # here, since the workers run ahead of the training
            yield batch
        self.epoch, self.position = self.epoch + 1, 0

    def _settings(self) -> dict[str, Any]:
        names = ("size", "batch_size", "seed", "shuffle", "drop_last")
        return {name: getattr(self, f"_{name}") for name in names}

    def state_dict(self) -> dict[str, Any]:
        """The epoch and position reached, with the settings that they depend on."""
        return {"epoch": self.epoch, "position": self.position, **self._settings()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state_dict`. Raises ValueError if it was saved with other settings."""
        for name, value in self._settings().items():
            if state[name] != value:
                raise ValueError(f"the saved loader had {name}={state[name]}, and this has {value}")
        self.epoch, self.position = state["epoch"], state["position"]
