"""Find candidates that the verdict is likely to pass, and choose which one to show it."""

import contextlib
import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from .damage import damage_of
from .forms import DYNAMIC, STATIC, WEIGHTS_INT4, WEIGHTS_INT8, Form, Method, Plan
from .ladder import first_plan, rungs
from .layers import Kind
from .report import Trial
from .running import Runner
from .workshop import Outlook, OutOfTime, Workshop

FASTER, SMALLER = 1.05, 0.9
"""A speed-up and a size ratio that count as a gain."""
PASSES, DOUBTFUL, MISSES = (
    "within the budget",
    "too near the budget to be sure",
    "misses the budget",
)
SAFE, _WORTH_A_LOOK = 0.85, 0.2
"""Chances of passing the verdict."""
_CLEARLY, _MATTERS = 1.04, 0.05


@dataclass(frozen=True)
class Candidate:
    method: Method
    plan: Plan
    files: list[list[Path]]
    """Those of each part, with the graph first."""
    trial: Trial
    work: float = 0
    """Its speed-up in CPU time."""
    cost: float = 0
    """As its rung of the ladder has it."""
    outlook: Outlook | None = None

    @property
    def distance(self) -> float:
        return self.outlook.distance if self.outlook else math.inf

    @property
    def graphs(self) -> list[Path]:
        return [own[0] for own in self.files]


def kept_units(first: Plan, plan: Plan) -> list[int]:
    """Those that left their method's arithmetic for float, or its weights for wider ones."""
    return [n for n, form in enumerate(plan) if form > first[n] and not form.is_integer]


def _name(method: Method, plan: Plan) -> str:
    if min(plan) >= Form.STORED_INT8:
        return WEIGHTS_INT8.name if min(plan) is Form.STORED_INT8 else "weight-only float16"
    return method.name


class Search:
    """The verdict can be given at most `rows` samples."""

    def __init__(self, shop: Workshop, rows: int) -> None:
        self.shop, self.rows = shop, rows
        self.ran_out_of_time = False
        self.built: dict[Plan, Candidate] = {}
        self.damage: dict[str, dict[int, float]] = {}
        """By a method's name: each unit's share of the error of its first plan."""

    @property
    def trials(self) -> list[Trial]:
        return [candidate.trial for candidate in self.built.values()]

    def chance(self, candidate: Candidate) -> float:
        return candidate.outlook.chance(self.rows) if candidate.outlook else 0

    def first_plan(self, method: Method) -> Plan:
        return first_plan(self.shop.repairs, method)

    def _built(self, method: Method, plan: Plan, cost: float = 0) -> Candidate:
        """Written and timed."""
        if plan not in self.built:
            shop, units = self.shop, self.shop.repairs.units
            kept = sum(len(units[number]) for number in kept_units(self.first_plan(method), plan))
            trial = Trial(_name(method, plan), kept, None, None, None, "")
            shop.bench.tell(f"building {trial.name}")
            candidate = Candidate(method, plan, [], trial, cost=cost)
            try:
                candidate = replace(candidate, files=shop.write(plan))
                speed = shop.speed(candidate.graphs, None)
                size = sum(file.stat().st_size for own in candidate.files for file in own)
                size_ratio = size / shop.bench.parts.bytes
                trial = replace(
                    trial, size_ratio=size_ratio, speedup=speed.clock, outcome="not scored"
                )
                candidate = replace(candidate, trial=trial, work=speed.work)
            except OutOfTime:
                raise
            except Exception as error:  # converters and runtimes raise all kinds
                candidate = self._failed(candidate, error)
            self.built[plan] = candidate
        return self.built[plan]

    def _failed(self, candidate: Candidate, error: Exception) -> Candidate:
        self.shop.blame_the_disk(error)
        outcome = f"fails with {' '.join(str(error).split())[:160]}"
        trial = replace(candidate.trial, size_ratio=None, speedup=None, outcome=outcome)
        return replace(candidate, trial=trial, work=0)

    def _scored(self, candidate: Candidate) -> Candidate:
        if not candidate.outlook and candidate.work:
            try:
                outlook = self.shop.outlook(Runner.open(candidate.graphs, self.shop.bench.calls))
            except RuntimeError as error:
                candidate = self._failed(candidate, error)
            else:
                outcome = PASSES if outlook.chance(self.rows) >= SAFE else DOUBTFUL
                if any(one.loss > one.allowed for one in outlook.forecasts):
                    outcome = MISSES
                    shutil.rmtree(candidate.graphs[0].parent)
                trial = replace(candidate.trial, score=outlook.score, outcome=outcome)
                candidate = replace(candidate, trial=trial, outlook=outlook)
            self.built[candidate.plan] = candidate
            self.shop.bench.tell(str(candidate.trial))
        return candidate

    def merit(self, candidate: Candidate, goal: str) -> float:
        """Above 1, it is a gain.

        Within a method, speed follows the ladder's arithmetic, whatever a noisy clock says.
        """
        if not candidate.work or candidate.trial.size_ratio is None:
            return 0
        if goal == "size":
            return SMALLER / candidate.trial.size_ratio
        if candidate.work < FASTER or not any(form < Form.STORED_INT8 for form in candidate.plan):
            return min(candidate.work / FASTER, 1)
        first = self.built[self.first_plan(candidate.method)].work / FASTER
        return 1 + max(first - 1, 1e-3) / (1 + 2 * candidate.cost)

    def _damage(self, method: Method) -> dict[int, float]:
        if method.name not in self.damage:
            self.shop.bench.tell(f"ranking the layers by the damage of {method.name}")
            plan, smoothing = self.first_plan(method), self.shop.repairs.smoothing
            own = {n: smoothing(n, form).error for n, form in enumerate(plan) if form < Form.FLOAT}

            def distance(some: Plan) -> float:
                with contextlib.suppress(RuntimeError):
                    return self.shop.distance(some)
                return math.inf

            self.damage[method.name] = damage_of(plan, own, distance)
        return self.damage[method.name]

    def _climb(self, method: Method, goal: str, is_enough: Callable[[Candidate], bool]) -> None:
        """Find the first rung that `is_enough`, by halving."""
        first = self._scored(self._built(method, self.first_plan(method)))
        if not first.outlook or is_enough(first):
            return
        ladder = rungs(self.shop.repairs, self.shop.costs, method, self._damage(method), goal)
        too_bold, careful = 0, len(ladder)
        while careful - too_bold > 1:
            rung = ladder[middle := (too_bold + careful) // 2]
            candidate = self._built(method, rung.plan, rung.cost)
            if self.merit(candidate, goal) <= 1 or is_enough(self._scored(candidate)):
                careful = middle
            else:
                too_bold = middle

    def _methods(self, goal: str) -> list[Method]:
        """Those that fit the graph, the most promising first."""
        (dense, dense_weights), (convolving, _) = map(
            self.shop.costs.share, (Kind.DENSE, Kind.CONVOLUTION)
        )
        quick = [DYNAMIC] * (dense > _MATTERS) + [STATIC] * (convolving > _MATTERS)
        works = {m.name: self._built(m, self.first_plan(m)).work for m in quick}
        # Integer convolutions round more, so they must be clearly faster to come first.
        quick.sort(key=lambda m: -works[m.name] * (_CLEARLY if m is DYNAMIC else 1))
        if goal == "speed":
            return quick
        quick = [method for method in quick if works[method.name] >= FASTER][:1]
        return [*[WEIGHTS_INT4] * (dense_weights > 0.2), *quick, WEIGHTS_INT8]

    def _gains(self, goal: str, most_distance: float) -> list[Candidate]:
        return [
            one
            for one in self.built.values()
            if one.trial.outcome in (PASSES, DOUBTFUL)
            if one.distance < most_distance and self.merit(one, goal) > 1
        ]

    def _best_safe(self, goal: str, most_distance: float) -> Candidate | None:
        """Of candidates that are about as good, the one that was found first."""
        safe = [one for one in self._gains(goal, most_distance) if self.chance(one) >= SAFE]
        most = max((self.merit(one, goal) for one in safe), default=0)
        near = [one for one in safe if self.merit(one, goal) * _CLEARLY >= most]
        own = [one for one in near if one.method is near[0].method]
        return max(own, key=lambda one: self.merit(one, goal), default=None)

    def next(
        self, goal: str, most_distance: float, may_gamble: bool, is_last_hope: bool
    ) -> Candidate | None:
        """What to show the verdict, among candidates that are closer than `most_distance`.

        If the verdict has a second look to spare, the first `may_gamble` on a bolder candidate.
        """

        def is_enough(one: Candidate) -> bool:
            return one.distance < most_distance and self.chance(one) >= SAFE

        try:
            for method in self._methods(goal):
                safe = self._best_safe(goal, most_distance)
                first = self._built(method, self.first_plan(method))
                if self.merit(first, goal) > (self.merit(safe, goal) * _CLEARLY if safe else 1):
                    self._climb(method, goal, is_enough)
        except OutOfTime:
            self.ran_out_of_time = True
        safe, gains = self._best_safe(goal, most_distance), self._gains(goal, most_distance)

        def worth(one: Candidate) -> float:
            """Its mean merit, with the best that the second look can make of a failure."""
            closer = self._gains(goal, one.distance / 2)
            second = max([0, *(self.chance(c) * (self.merit(c, goal) - 1) for c in closer)]) + 1
            return self.chance(one) * self.merit(one, goal) + (1 - self.chance(one)) * second

        hopeful = (one for one in gains if may_gamble and self.chance(one) >= _WORTH_A_LOOK)
        bold = max(hopeful, key=worth, default=None)
        if bold and (not safe or worth(bold) > self.merit(safe, goal) * _CLEARLY):
            return bold
        return safe or max(gains * is_last_hope, key=self.chance, default=None)
