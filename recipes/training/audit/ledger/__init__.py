"""What has happened in a run. It holds no tensor, and nothing in it grows with the steps."""

import traceback
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from .data import Epoch, Loader
from .gradients import Gradients
from .models import Layer, Model, Optimizer, Schedule, Site, Weight

__all__ = ["Epoch", "Layer", "Ledger", "Loader", "Model", "Optimizer", "Schedule", "Site", "Weight"]
Fact = TypeVar("Fact")
MOST = 64
"""Models, optimisers and loaders beyond this number are not kept."""


class Ledger:
    def __init__(self) -> None:
        self.steps = self.passes = 0
        self.finished = False
        """The run has come to its natural end, so what has not happened never will."""
        self.models: list[Model] = []
        self.optimizers: list[Optimizer] = []
        self.loaders: list[Loader] = []
        self.strays: dict[Weight, None] = {}
        """The weights that got a gradient while no optimiser held them."""
        self.gradients = Gradients()
        self.seen: set[str] = set()
        """Which things the run has used, such as "clipping"."""
        self.faults: dict[str, str] = {}
        self.obstacles: dict[str, str] = {}
        """Why an experiment could not be made."""
        self._facts: dict[tuple[type, object], Any] = {}
        self._times: Counter[tuple[type, object]] = Counter()

    def enter(self, fact: Any) -> None:
        """Count one of `facts`. For each kind and line, the first is kept."""
        key = type(fact), fact.place
        self._facts.setdefault(key, fact)
        self._times[key] += 1

    def strike(self, fact: Any) -> None:
        self._facts.pop((type(fact), fact.place), None)

    def facts(self, kind: type[Fact], times: int = 1) -> Iterator[Fact]:
        for key, fact in list(self._facts.items()):
            if key[0] is kind and self._times[key] >= times:
                yield fact

    def sites(self) -> Iterator[tuple[Model, Site]]:
        return ((model, site) for model in self.models for site in model.sites.values())

    def fail(self, source: str, error: Exception) -> None:
        last = traceback.extract_tb(error.__traceback__)[-1]
        said = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        where = f"{Path(last.filename).name}:{last.lineno}"
        self.faults.setdefault(source, f"A fault in the audit at {where}: {said}")
