"""Test the checker as a compiler is tested: on generated models.

A `Case` is made of layers, and half have a planted fault. A `Program` decides or remembers.

case = generate(seed)
if (outcome := outcome_of(case)) in MISTAKES:
    print(shrink(case, outcome))  # paste it into tests/book/test_generated_models.py
"""

from tools.generated.cases import Case, generate
from tools.generated.fates import FAILINGS, Fate, fate_of, shrink_program
from tools.generated.outcomes import MISTAKES, Outcome, outcome_of, shrink
from tools.generated.programs import Program, generate_program

__all__ = [
    "FAILINGS",
    "MISTAKES",
    "Case",
    "Fate",
    "Outcome",
    "Program",
    "fate_of",
    "generate",
    "generate_program",
    "outcome_of",
    "shrink",
    "shrink_program",
]
