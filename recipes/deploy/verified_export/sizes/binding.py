"""Which of the user's own branches on a size a trace is bound to.

Probes on the other side of such a branch show little: a further threshold may lie there. So a
trace serves that side only if the model merely skips steps there, none of which compares values.
"""

import dis
from collections.abc import Sequence

import numpy as np

from ...compare_models import Probe
from ..decisions.rehearsals import Rehearsals
from ..diagnosis.eager_runs import instructions_run
from ..trials import Candidate, Trials
from .conditions import ALL_SIZES, Condition

_ACTS = ("CALL", "PRECALL", "BINARY", "COMPARE", "CONTAINS", "UNARY", "STORE", "POP_JUMP", "FOR")
_SAMPLED_SIZES = 50_000


def _acts(trials: Trials, probe: Probe) -> set[object]:
    run = instructions_run(trials.eager, probe)
    return {(code, at) for code, at in run if dis.opname[code.co_code[at]].startswith(_ACTS)}


def binding_conditions(
    trials: Trials, eager: Rehearsals, candidate: Candidate, has_paths: bool
) -> list[Condition]:
    """With `has_paths`, a branch may lie on a path that no probe takes, and so all bind."""
    own, at = [one for one in candidate.assumed if one.is_own], candidate.traced_at
    if has_paths or not own:
        return own
    traced, binding = _acts(trials, at), []
    for condition in own:
        beyond = [probe for probe in trials.probes if not condition.holds(probe.sizes)]
        beyond.sort(
            key=lambda probe: (sum(not one.holds(probe.sizes) for one in own), probe.volume)
        )
        only_skips = (
            _acts(trials, probe) <= traced
            and eager.run(probe).comparisons.keys() == eager.run(at).comparisons.keys()
            for probe in beyond[:3]
        )
        if condition.is_pin or not beyond or not all(only_skips):
            binding.append(condition)
    return binding


def unless_implied(
    trials: Trials, route: Sequence[Condition], condition: Condition
) -> Condition | None:
    """The condition that `condition` holds wherever `route` does; None if that is always so."""
    parts = [f"({one.source})" if one.truth else f"~({one.source})" for one in [*route, condition]]
    source = f"~({' & '.join(parts[:-1])}) | {parts[-1]}"
    whole = Condition(source, True, condition.place, condition.is_own)
    generator, sizes = np.random.default_rng(0), {}
    for axis in trials.example.sizes:
        low, high = trials.maker.ranges.get(axis, (1, np.inf))
        probed = np.unique([probe.sizes[axis] for probe in trials.probes])
        pool = np.r_[whole.telling_sizes, np.resize(probed, 3 * len(ALL_SIZES))]
        sizes[axis] = generator.choice(pool[(low <= pool) & (pool <= high)], _SAMPLED_SIZES)
    return None if np.all(whole.holds(sizes)) else whole
