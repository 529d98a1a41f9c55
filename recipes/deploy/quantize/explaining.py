"""Say which layers were repaired or kept in float, and why."""

import contextlib
from collections.abc import Callable, Iterator

import onnx

from ..compare_models import OnnxFile, Place
from ..onnx_inspect import operator_of, read_structure, walk_nodes
from .damage import only
from .forms import DYNAMIC, STATIC, Form
from .layers import Kind
from .repairs import Repairs
from .report import KeptLayer
from .samples import first_rows
from .search import Candidate, Search, kept_units
from .workshop import OutOfTime

Locate = Callable[[str], Place | None]
_RUINOUS, _CULPRIT_WORK = 1e-3, 2e11
_WEIGHTS = {Form.STORED_INT8: "int8", Form.STORED_FLOAT16: "float16"}


class Explaining:
    def __init__(self, search: Search, locate: Locate | None) -> None:
        self._search, self._shop, self._locate = search, search.shop, locate
        self._repairs = repairs = search.shop.repairs
        self._plain = Repairs(
            repairs.models, repairs.units, repairs.survey, repairs.portable, plain=True
        )
        self._places = [OnnxFile(file).places() for file in search.shop.files]

    def _places_of(self, number: int) -> Iterator[tuple[str, Place]]:
        for part, node, _ in (layer.key for layer in self._repairs.units[number]):
            place = self._places[part][node]
            yield node, (self._locate and self._locate(place.module)) or place

    def _layers(self, number: int, why: str) -> list[KeptLayer]:
        layers = []
        for node, place in self._places_of(number):
            file, line = place.line or (None, None)
            layers.append(KeptLayer(place.module, node, file, line, why))
        return layers

    def _outlier(self, number: int) -> str:
        return sketch.outlier() if (sketch := self._repairs.sketches.get(number)) else ""

    def kept(self, candidate: Candidate) -> list[KeptLayer]:
        """The worst first."""
        damage, layers = self._search.damage.get(candidate.method.name, {}), []
        numbers = kept_units(self._search.first_plan(candidate.method), candidate.plan)
        for number in sorted(numbers, key=lambda number: -damage[number]):
            stored = _WEIGHTS.get(candidate.plan[number])
            whys = [self._outlier(number), f"it causes about {damage[number]:.0%} of the error"]
            whys.append((stored and f"its weights are stored as {stored}") or "")
            layers += self._layers(number, "; ".join(filter(None, whys)))
        for number in sorted(self._repairs.survey.unreached):
            layers += self._layers(number, "no sample of the search reaches its branch")
        return layers

    def _cured(self) -> list[tuple[float, int]]:
        """The units with an outlier, and the error of ordinary int8, if smoothing halves that."""
        errors = {
            number: self._plain.smoothing(number, Form.INT8).error
            for number in self._repairs.sketches
            if self._outlier(number)
        }
        cured = (n for n in errors if self._repairs.smoothing(n, Form.INT8).error < errors[n] / 2)
        return sorted(((errors[number], number) for number in cured), reverse=True)

    def smoothed(self, candidate: Candidate) -> list[KeptLayer]:
        """The worst first."""
        numbers = (number for _, number in self._cured() if candidate.plan[number].is_integer)
        return [layer for n in numbers for layer in self._layers(n, self._outlier(n))]

    def culprit(self) -> tuple[str, Place] | None:
        """The layer with an outlier that, alone in ordinary int8, is shown to miss the budget."""
        shop, bench = self._shop, self._shop.bench
        for _, number in [one for one in self._cured() if one[0] > _RUINOUS][:1]:
            is_dense = self._repairs.units[number][0].kind is Kind.DENSE
            plan = only(self._search.first_plan(DYNAMIC if is_dense else STATIC), {number})
            batches = first_rows(shop.steering, max(shop.affordable(_CULPRIT_WORK), 16))
            with contextlib.suppress(OutOfTime, RuntimeError):
                if bench.budget.is_missed(bench.scores(shop.sketch(plan, self._plain), batches)):
                    cause = f"One layer ruins ordinary int8: {self._outlier(number)}"
                    return cause, next(self._places_of(number))[1]
        return None


def runtime_notes(candidate: Candidate) -> list[str]:
    """What another runtime must have, to run its files."""
    foreign = set()
    for model in map(read_structure, candidate.graphs):
        opsets = {one.domain: one.version for one in model.opset_import}
        functions = {(one.domain, one.name) for one in model.functions}
        foreign |= {
            operator_of(node)
            for _, node in walk_nodes(model)
            if (node.domain, node.op_type) not in functions
            and not onnx.defs.has(node.op_type, opsets.get(node.domain, 1), node.domain)
        }
    notes = [f"The file runs only in ONNX Runtime, as it has {', '.join(sorted(foreign))}."] * bool(
        foreign
    )
    return notes + ["Its int4 weights need a runtime with opset 21."] * (
        Form.INT4 in candidate.plan
    )
