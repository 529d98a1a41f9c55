"""Test the checker as a compiler is tested: on generated models, half with a planted fault.

case = generate(seed)
if (outcome := outcome_of(case)) in MISTAKES:
    print(shrink(case, outcome))  # paste it into tests/book/test_generated_models.py
"""

from tools.generated.cases import Case, generate
from tools.generated.outcomes import MISTAKES, Outcome, outcome_of, shrink

__all__ = ["MISTAKES", "Case", "Outcome", "generate", "outcome_of", "shrink"]
