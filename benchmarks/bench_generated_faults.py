"""How many planted faults `verified_export` catches in generated models, and how many it imagines.

Each run draws a fresh seed. Set SEED to repeat one, and COUNT for another number of models.
"""

import os
import secrets
from collections import Counter
from collections.abc import Iterator

from benchmarks.measure import Target
from tools.generated import MISTAKES, Outcome, generate, outcome_of, shrink


def run() -> Iterator[Target]:
    seed = int(os.environ.get("SEED", secrets.randbelow(10**9)))
    counts = Counter[Outcome]()
    print(f"SEED={seed}", flush=True)
    for case in map(generate, range(seed, seed + int(os.environ.get("COUNT", 500)))):
        counts[outcome := outcome_of(case)] += 1
        if outcome in MISTAKES:
            print(f"{outcome}: {shrink(case, outcome)}", flush=True)
        if counts.total() % 50 == 0:
            print(", ".join(f"{count} {name}" for name, count in counts.items()), flush=True)
    for outcome in (Outcome.PASSED, Outcome.CAUGHT, Outcome.MISSED, Outcome.INERT):
        yield Target(outcome.capitalize(), counts[outcome], "models")
    live = counts[Outcome.CAUGHT] + counts[Outcome.MISSED]
    yield Target("Faults caught", 100 * counts[Outcome.CAUGHT] / live, "%", at_least=98)
    yield Target("False alarms", counts[Outcome.FALSE_ALARM], "models", at_most=0)
