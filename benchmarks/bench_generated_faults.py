"""How many planted faults `verified_export` catches in generated models, and how many it imagines.

It also exports generated programs that decide and remember, and counts the files that are wrong.
Each run draws a fresh seed. Set SEED to repeat one, and COUNT or PROGRAMS for other numbers.
"""

import os
import secrets
from collections import Counter
from collections.abc import Iterator

from benchmarks.measure import Target
from tools.generated import (
    FAILINGS,
    MISTAKES,
    Fate,
    Outcome,
    fate_of,
    generate,
    generate_program,
    outcome_of,
    shrink,
    shrink_program,
)


def run() -> Iterator[Target]:
    seed = int(os.environ.get("SEED", secrets.randbelow(10**9)))
    print(f"SEED={seed}", flush=True)
    if count := int(os.environ.get("COUNT", 500)):
        yield from _faults(range(seed, seed + count))
    if count := int(os.environ.get("PROGRAMS", 200)):
        yield from _programs(range(seed, seed + count))


def _programs(seeds: range) -> Iterator[Target]:
    counts = Counter[Fate]()
    for program in map(generate_program, seeds):
        counts[fate := fate_of(program)] += 1
        if fate in FAILINGS:
            print(f"{fate}: {shrink_program(program, fate)}", flush=True)
    for fate in Fate:
        limit = 0 if fate in FAILINGS else None
        yield Target(fate.capitalize(), counts[fate], "programs", at_most=limit)


def _faults(seeds: range) -> Iterator[Target]:
    counts = Counter[Outcome]()
    for case in map(generate, seeds):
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
