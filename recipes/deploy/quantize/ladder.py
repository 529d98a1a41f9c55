"""The order in which layers retreat: first where the most error goes for the least time and size.

Time is worked out from the arithmetic, and never read from a clock. So the order is the same on
every run, however busy the machine is.
"""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .forms import Form, Method, Plan
from .layers import Kind
from .repairs import Repairs

_INTEGER_PRODUCT, _PASS = 0.35, 12
"""In float multiplications: the time of an integer one, and of one more pass over a number."""
_FIRST_RISE, _GROWTH = 0.01, 1.5


class Costs:
    """The time and the bytes of each unit in each form, from a survey of so many `rows`."""

    def __init__(self, repairs: Repairs, rows: int) -> None:
        self._repairs = repairs
        self._weights = [sum({a.identity: a.size for a in unit}.values()) for unit in repairs.units]
        seen = repairs.survey.inputs
        self._rows = [seen[n].rows / rows if n in seen else 1 for n in range(len(self._weights))]

    def products(self, number: int) -> float:
        """The multiplications that one sample takes."""
        layer = self._repairs.units[number][0]
        strides = layer.node.attributes.get_ints("strides") or ()
        rows = self._rows[number] * (layer.kind is not Kind.TABLE)
        for stride in strides:
            rows /= stride
        return rows * self._weights[number]

    def share(self, kind: Kind) -> tuple[float, float]:
        """Of all multiplications, and of all weights."""
        own = [n for n, unit in enumerate(self._repairs.units) if unit[0].kind is kind]
        weights = sum(self._weights[n] for n in own) / sum(self._weights)
        return sum(map(self.products, own)) / (self.all_products or 1), weights

    @property
    def all_products(self) -> float:
        return sum(map(self.products, range(len(self._weights))))

    def time(self, number: int, form: Form, method: Method) -> float:
        layer, products = self._repairs.units[number][0], self.products(number)
        if layer.kind not in (Kind.DENSE, Kind.CONVOLUTION):
            return products
        outputs = products / (layer.size // layer.outputs)
        inputs = self._rows[number] * (
            len(seen.low) if (seen := self._repairs.survey.inputs.get(number)) else 1
        )
        if form.is_integer:
            return _INTEGER_PRODUCT * products + (form is Form.ROWS) * _PASS * (
                3 * inputs + 2 * outputs
            )
        # Between integer neighbours, its values are converted and transposed on both sides.
        is_apart = layer.kind is Kind.CONVOLUTION and bool(method.convolution)
        return products + is_apart * 2 * _PASS * (inputs + outputs)

    def bytes(self, number: int, form: Form) -> float:
        return self._weights[number] * form.bytes_per_weight


@dataclass(frozen=True)
class Rung:
    plan: Plan
    cost: float
    """What it adds to the time and the size of the first rung, as a share of those."""


def first_plan(repairs: Repairs, method: Method) -> Plan:
    return tuple(repairs.forms(number, method)[0] for number in range(len(repairs.units)))


def rungs(
    repairs: Repairs, costs: Costs, method: Method, damage: Mapping[int, float], goal: str
) -> Sequence[Rung]:
    """Ever more careful plans. `damage` is each unit's share of the error of the first plan.

    Each costs half as much again as the last, so their number does not grow with the layers.
    """
    plan = list(first_plan(repairs, method))
    time = sum(costs.time(n, form, method) for n, form in enumerate(plan)) or 1
    size = sum(costs.bytes(n, form) for n, form in enumerate(plan))
    for_time, for_size = (1, 0.5) if goal == "speed" else (0.02, 1)
    start = {n: repairs.smoothing(n, plan[n]).error + 1e-30 for n in damage}

    def cost(number: int, form: Form) -> float:
        spent = for_time * costs.time(number, form, method) / time
        return spent + for_size * costs.bytes(number, form) / size

    def error(number: int, form: Form) -> float:
        return (damage[number] + 1e-12) * repairs.smoothing(number, form).error / start[number]

    steps: list[tuple[float, int, Form]] = []

    def offer(number: int) -> None:
        now = plan[number]
        gains = [
            (
                (error(number, now) - error(number, form))
                / max(cost(number, form) - cost(number, now), 1e-6),
                form,
            )
            for form in repairs.forms(number, method)
            if form > now and (form is Form.FLOAT or error(number, form) < 0.7 * error(number, now))
        ]
        if gains:
            heapq.heappush(steps, (-max(gains)[0], number, max(gains)[1]))

    for number in damage:
        offer(number)
    found, spent = [Rung(tuple(plan), 0)], 0.0
    while steps:
        _, number, form = heapq.heappop(steps)
        rise = cost(number, form) - cost(number, plan[number])
        # What came cheaply is a rung of its own before a large step is taken.
        if spent + rise > found[-1].cost * _GROWTH + _FIRST_RISE and tuple(plan) != found[-1].plan:
            found.append(Rung(tuple(plan), spent))
        plan[number], spent = form, spent + rise
        offer(number)
    return found
