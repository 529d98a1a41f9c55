"""Choose inputs that are likely to show a difference: other sizes, and other values."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from .judge import scale_of
from .reach import OPERATOR_WORK, is_within_reach
from .signature import Axes, Sizes, Tensors, sizes_of
from .usage import Usage
from .values import Change, Kind, Role, Values

ACTIVATION_BYTES = 250_000_000
"""A probe may be as large as this allows, and always four times the example."""
LONGEST_AXIS, LARGEST_CONSTANT = 4100, 1e7
SPARE_WORK, MOST_SPARE_PROBES = 100_000_000, 96
"""Beyond the essential probes, a model gets as many as this work pays for. Work is counted in
bytes of activations and in operators, never in seconds, so a busy machine gets the same probes."""
_ROWS_ALONE, _MOST_GROUPS = 4, 15
_WITH_NUMBERS = (Kind.AT_CONSTANTS, Kind.MULTIPLES, Kind.ABOVE, Kind.BELOW, Kind.SCALED)
_SPARE = (Kind.HALVES, Kind.HOLES, Kind.BRIGHT)

Ranges = Mapping[str, tuple[int, int]]
"""{axis: (smallest, largest)}"""


@dataclass(frozen=True, eq=False)
class Probe:
    """One input. `make()` gives its tensors, the same ones each time."""

    sizes: Sizes
    values: str
    make: Callable[[], Tensors] = field(repr=False)
    kind: Kind | None = None
    """None for one of the user's own examples."""
    usual: Mapping[str, float] = field(default_factory=dict, repr=False)
    """The size of each output on the examples, and on values like theirs."""

    @classmethod
    def given(cls, inputs: Tensors, axes: Axes | None = None, name: str = "the example") -> "Probe":
        """One of the user's examples. The reference may not reject it."""
        return cls(sizes_of(inputs, axes or {}), name, lambda: inputs)

    @property
    def foreign(self) -> bool:
        """Whether its values lie outside what the examples show."""
        return bool(self.kind and self.kind.foreign)

    @property
    def volume(self) -> int:
        """The product of its free axes' sizes, as a measure of its cost."""
        return math.prod(self.sizes.values())

    def __str__(self) -> str:
        sizes = [f"{name} {size}" for name, size in self.sizes.items()]
        plain = self.kind in (Kind.LIKE, Kind.STRETCHED) and sizes
        return ", ".join(sizes if plain else [*sizes, "values " * bool(self.kind) + self.values])


def _telling_sizes(size: int) -> list[int]:
    """Tiny, odd, prime, just beside the example, and far from it."""
    start = max(size * 5 // 4 + 2, 3)
    prime = next(
        n for n in itertools.count(start) if all(n % k for k in range(2, math.isqrt(n) + 1))
    )
    near = [size - 1, size + 1, size + 2, size // 2, size // 4 + 1, prime]
    return sorted({1, 2, 3, *near, 2 * size, 3 * size + 2} - {0, size})


def _in_turn(*sources: Iterable[Change]) -> Iterator[Change]:
    return filter(None, itertools.chain(*itertools.zip_longest(*sources)))


class ProbeMaker:
    """Collects probes for `examples`, whose free `axes` stay inside `ranges`.

    It runs `reference` on each new probe, to look for other sizes where one is rejected. The same
    calls with the same seed give the same probes. Call the `add` methods, and then hand the probes
    to `verify`.
    """

    def __init__(
        self,
        reference: Callable[[Tensors], Tensors],
        examples: Sequence[Tensors],
        axes: Axes,
        usage: Usage,
        *,
        ranges: Ranges | None = None,
        seed: int = 0,
    ) -> None:
        self._reference, self._axes, self._usage = reference, axes, usage
        self._values = Values(examples[0], axes, usage, seed)
        self._random, self.ranges = random.Random(seed), ranges or {}
        self._usual: dict[str, float] = {}
        self._probes: dict[object, Probe] = {
            n: self._given(f"example {n}" if n > 1 else "the example", inputs)
            for n, inputs in enumerate(examples, 1)
        }
        self.example = self._probes[1]
        self.rejected: dict[Probe, str] = {}
        """The type of error that the reference raised."""
        self.output_shapes: dict[Probe, list[Sequence[int]]] = {}
        for probe in self.probes:
            self._run(probe, probe.make())
        self._growth = max(4, ACTIVATION_BYTES / max(usage.activation_bytes, 1))
        work = usage.activation_bytes + OPERATOR_WORK * (usage.operators + 10)
        self._spare = min(SPARE_WORK // work, MOST_SPARE_PROBES)
        self._beyond_reach: set[float] = set()
        self._ends_not_run, self._draws = list[str](), itertools.count(1)

    @property
    def probes(self) -> tuple[Probe, ...]:
        """All that were made so far, the examples first."""
        return tuple(self._probes.values())

    @property
    def accepted(self) -> tuple[Probe, ...]:
        """The probes that the reference runs on."""
        return tuple(probe for probe in self.probes if probe not in self.rejected)

    def in_range(self, axis: str, size: int) -> bool:
        """Whether `ranges` allows `size` for `axis`."""
        low, high = self.ranges.get(axis, (1, math.inf))
        return low <= size <= high

    def affordable(self, changes: Sizes) -> bool:
        """Whether a probe at the example's sizes but for `changes` is small enough to run."""
        sizes = {**self.example.sizes, **changes}
        growth = {name: size / max(self.example.sizes[name], 1) for name, size in sizes.items()}
        per_input = [math.prod(growth[n] for n in axes.values()) for axes in self._axes.values()]
        too_long = any(size > LONGEST_AXIS and growth[n] > 4 for n, size in sizes.items())
        return max(per_input, default=1) <= self._growth and not too_long

    def _given(self, name: str, inputs: Tensors) -> Probe:
        return replace(Probe.given(inputs, self._axes, name), usual=self._usual)

    def _run(self, probe: Probe, inputs: Tensors) -> None:
        outputs = self._reference(inputs)
        self.output_shapes[probe] = [output.shape for output in outputs.values()]
        if probe.kind is None or (probe.kind is Kind.LIKE and probe.sizes == self.example.sizes):
            for name, output in outputs.items():
                if output.is_floating_point():
                    self._usual[name] = max(scale_of(output), self._usual.get(name, 0))

    def _tried(self, sizes: Sizes, change: Change) -> Probe:
        make = partial(self._values.make, sizes, change)
        probe = Probe(sizes, str(change), make, change.kind, self._usual)
        inputs = probe.make()
        try:
            self._run(probe, inputs)
        except Exception as error:  # whatever the model raises, this input is not its kind
            self.rejected[probe] = type(error).__name__
        return probe

    def add(self, changes: Sizes, change: Change = Change()) -> Probe | None:  # noqa: B008
        """A probe at the example's sizes but for `changes`, if the reference accepts one."""
        sizes = {**self.example.sizes, **{name: int(size) for name, size in changes.items()}}
        if not all(itertools.starmap(self.in_range, sizes.items())) or not self.affordable(sizes):
            return None
        return self._add(sizes, change)

    def _add(self, sizes: Sizes, change: Change) -> Probe | None:
        key = (*sizes.values(), change)
        if key not in self._probes:
            self._probes[key] = self._tried(sizes, change)
            # Noise may break a structure, such as an order, that the model depends on.
            if self._probes[key] in self.rejected and change.kind is Kind.LIKE:
                faithful = self._tried(sizes, Change(Kind.STRETCHED))
                self._probes[key] = self._probes[key] if faithful in self.rejected else faithful
        return None if self._probes[key] in self.rejected else self._probes[key]

    def add_given(self, name: str, inputs: Tensors) -> None:
        """A probe of your own making, which the reference must accept."""
        self._probes[name] = self._given(name, inputs)
        self._run(self._probes[name], inputs)

    def add_thrifty(self, changes: Sizes) -> Probe | None:
        """As `add`, but the other axes may shrink to make room."""
        if self.affordable(changes):
            return self.add(changes)
        for divisor in (2, 4, 16):
            smaller = {
                name: max(size // divisor, self.ranges.get(name, (1,))[0])
                for name, size in self.example.sizes.items()
            }
            if probe := self.add(smaller | dict(changes)):
                return probe
        return None

    def add_values(self, skip: Iterable[Kind] = ()) -> None:
        """Every kind of values that the inputs take, at the example's sizes."""
        changes, spare = self._values.changes, list[Change]()
        self.add({})
        kinds = [kind for kind in Kind if kind.role and kind not in (*_WITH_NUMBERS, *skip)]
        for kind in kinds:
            for change in changes(kind):
                singly = change.only and kind.role is Role.FLOAT
                (spare.append if singly or kind in _SPARE else partial(self.add, {}))(change)
        # A second draw turns a mask round, as True may mean either, and has more NaN.
        again = [kind for kind in kinds if kind.role in (Role.MASK, Role.COUNT) or kind is Kind.NAN]
        for change in (change for kind in again for change in changes(kind, draw=1)):
            (spare.append if change.kind.role is Role.MASK else partial(self.add, {}))(change)
        scales = [c for e in (-4, 4, 0, -1, 2, 0.5, -6) for c in changes(Kind.SCALED, 10**e)]
        signs = [change for kind in (Kind.ABOVE, Kind.BELOW) for change in changes(kind, 0)]
        more = [c for draw in (1, 2) for kind in kinds for c in changes(kind, draw=draw)]
        choices = _in_turn(spare, signs + scales, self._covering(Kind.UNSORTED), more)
        for change in itertools.islice(dict.fromkeys(choices), self._spare // 2):
            self.add({}, change)
        self.add_constants(self._usage, sizes=False)

    def _covering(self, kind: Kind, *numbers: float) -> Iterator[Change]:
        for draw in range(min(self._values.draws_to_cover(kind, *numbers), MOST_SPARE_PROBES)):
            yield from self._values.changes(kind, *numbers, draw=draw)

    def add_constants(self, usage: Usage, *, sizes: bool = True) -> None:
        """Values, and `sizes` too, on each side of the constants that `usage` found."""
        finite = [c for c in [*usage.constants, *usage.whole_constants] if math.isfinite(c) and c]
        self._beyond_reach |= {c for c in finite if abs(c) > LARGEST_CONSTANT}
        found = [c for c in dict.fromkeys(finite) if abs(c) <= LARGEST_CONSTANT]
        floats = found if self._spare > 8 else [c for c in found if c in usage.constants]
        whole = [c for c in dict.fromkeys(usage.whole_constants) if 0 < abs(c) < 2**40]
        each = [
            change
            for c in floats
            for kind, number in ((Kind.ABOVE, c), (Kind.SCALED, abs(c) * 4), (Kind.BELOW, c))
            for change in self._values.changes(kind, number)
        ]
        marks = self._covering(Kind.AT_CONSTANTS, *floats) if floats else []
        choices = _in_turn(marks, self._covering(Kind.MULTIPLES, *whole), each)
        for change in itertools.islice(choices, max(self._spare, 6)):
            self.add({}, change)
        # A size may be counted in floats, as by the sum of a mask.
        counts = dict.fromkeys([*whole, *(int(c) for c in found if c == int(c))])
        near = [size for c in counts if sizes and c > 3 for size in (c, c + 1, c - 1)]
        for size, axis in itertools.product(near[: max(self._spare // 4, 3)], self.example.sizes):
            self.add_thrifty({axis: size})

    def add_rows(self, rows: Sequence[int]) -> None:
        """Probes that may read these `rows` of a table, by an index or by a position."""
        fewest = min(
            (self.example.make()[name].numel() for name in self._values.takers(Kind.ROWS)),
            default=len(rows),
        )
        alone = [[row] for row in rows[:_ROWS_ALONE]]
        starts = range(_ROWS_ALONE, min(len(rows), fewest * MOST_SPARE_PROBES), fewest)
        for some in (*alone, *(rows[start : start + fewest] for start in starts)):
            for change in self._values.changes(Kind.ROWS, *some):
                self.add({}, change)
        # Some tables of positions begin with a row or two for padding.
        for (axis, size), shift in itertools.product(self.example.sizes.items(), (1, 0, -1)):
            if rows[0] + shift > size:
                self.add_thrifty({axis: rows[0] + shift})

    def add_sizes(self) -> None:
        """Telling sizes of each free axis; for a cheap model, every small size too."""
        example = self.example.sizes
        wanted = {name: _telling_sizes(size) for name, size in example.items()}
        for name, ends in self.ranges.items():
            wanted[name] = [size for size in {*wanted[name], *ends} if self.in_range(name, size)]
        sweep = {n: [s for s in range(1, self._spare // 3) if s not in wanted[n]] for n in example}
        for table in (wanted, sweep):
            for sizes in table.values():
                self._random.shuffle(sizes)
            # Several axes change at once, which costs fewer runs and meets more combinations.
            for row in itertools.zip_longest(*table.values()):
                changes = {name: size for name, size in zip(table, row, strict=True) if size}
                if not self.add(changes):
                    for name, size in changes.items():
                        self.add_thrifty({name: size})
        self.add({name: max(size // 2, 1) for name, size in example.items()})
        # Some models take only multiples of a stride, or only square inputs.
        for name, size in example.items():
            twins = [other for other in example if example[other] == size]
            for group, step in itertools.product(([name], twins), (4, 7, 8, 14, 16, 32, 64, size)):
                met = {probe.sizes[name] for probe in self.accepted}
                if len(met) < 5 and not met.issuperset(wanted[name]):
                    self.add_thrifty(dict.fromkeys(group, size - step))
                    self.add_thrifty(dict.fromkeys(group, size + step))
        self._add_values_with_room()
        self.add_constants(self._usage)
        self._add_largest()

    def _fits(self, sizes: Sizes) -> bool:
        def run(between: Sizes) -> None:
            # A draw of its own, as a reference may remember its answer to an earlier probe.
            self._reference(self._values.make(between, Change(draw=next(self._draws))))

        start = {axis: min(size, self.example.sizes[axis]) for axis, size in sizes.items()}
        return self.affordable(sizes) or is_within_reach(run, start, sizes)

    def _add_largest(self) -> None:
        """Long sums drift most on flat values, with every axis at the end of its range."""
        example, ends = self.example.sizes, {axis: high for axis, (_, high) in self.ranges.items()}
        least = {axis: self.ranges.get(axis, (1,))[0] for axis in example}
        flat = [next(self._values.changes(kind), None) for kind in (Kind.FLAT, Kind.BRIGHT)]
        if not any(flat) and any(ends.items() <= probe.sizes.items() for probe in self.accepted):
            return
        missing, names = set(ends), list(ends)[::-1]  # a batch comes first, and matters least
        groups = [
            group for n in range(len(ends), 0, -1) for group in itertools.combinations(names, n)
        ]
        for group in groups[:_MOST_GROUPS]:
            at_ends = {axis: ends[axis] for axis in group}
            for sizes in ({**example, **at_ends}, least | at_ends):
                if missing & {*group} and self._fits(sizes) and self._add(sizes, Change()):
                    missing -= {*group}
                    for change in filter(None, flat):
                        self._add(sizes, change)
            if missing and group is groups[0]:
                self._ends_not_run = [" with ".join(f"{axis} {ends[axis]}" for axis in ends)]
        if missing:
            self._ends_not_run = [f"{axis} {ends[axis]}" for axis in ends if axis in missing]

    def _add_values_with_room(self) -> None:
        """An example of one row or one token has no room for padding, repeats or a rare value."""
        roomy = {
            name: max(size, 3 + i) for i, (name, size) in enumerate(self.example.sizes.items())
        }
        kinds = [k for k in Kind if k.role and k not in _WITH_NUMBERS and not k.foreign]
        kinds = [k for k in kinds if self._spare > 8 or k.role is Role.MASK or k is Kind.REPEATED]
        for change in (change for kind in kinds for change in self._values.changes(kind)):
            self.add(roomy, change)

    def kinds(self) -> tuple[list[str], list[str]]:
        """The kinds of values that were tried, and those that were not, each with the reason."""
        tried, made = ({probe.kind for probe in some} for some in (self.accepted, self.probes))
        roles = set().union(*self._values.roles.values())
        untried = [f"{role.value} (no such input)" for role in Role if role not in roles]
        is_small = self._spare == MOST_SPARE_PROBES
        no_room = "the limit on probes was reached" if is_small else "the model is too large"
        for kind in (kind for kind in Kind if kind.role in roles and kind not in tried):
            why = no_room if kind in _SPARE else "the model has no use for them"
            untried.append(f"{_plain(kind)} ({'the model rejects them' if kind in made else why})")
        untried += [f"values beside {c:g} (too large)" for c in sorted(self._beyond_reach)[:3]]
        untried += [f"{end} (too large to run, or rejected)" for end in self._ends_not_run]
        return [_plain(kind) for kind in Kind if kind in tried], untried


def _plain(kind: Kind) -> str:
    return f"{kind.words} a constant" if kind in _WITH_NUMBERS[2:] else str(kind.words)
