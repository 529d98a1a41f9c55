"""A quick slice of the generated models, and every case on which the checker has been wrong."""

import pytest

from tools.generated import MISTAKES, Case, Outcome, generate, outcome_of, shrink
from tools.generated.faults import FAULTS
from torchbook.recipes.deploy.compare_models import Close, Judgement

SLICE = range(16)
SHRUNK = [
    Case(51, (("masked mean", 406),), "legacy", ("attribute", 0)),
    Case(994837265, (("standardise", 180),), "legacy", ("one size", 0)),
    Case(994837292, (("log softmax", 390),), "legacy"),
    Case(482244138, (("softmax", 369),), "legacy"),
]


@pytest.mark.parametrize("case", [*map(generate, SLICE), *SHRUNK], ids=lambda case: case.seed)
def test_the_verdict_is_right(case):
    assert outcome_of(case) not in MISTAKES


def test_half_the_models_have_a_fault_and_every_kind_occurs():
    faults = [case.fault[0] for case in map(generate, range(200)) if case.fault]
    assert len(faults) == 100 and set(faults) == set(FAULTS)
    assert generate(7) == generate(7)


def test_a_blind_judge_is_found_out_and_the_case_is_shrunk(monkeypatch):
    case = Case(1, (("tanh", 1), ("linear", 2), ("silu", 3)), "legacy", ("weight", 1))
    assert outcome_of(case) is Outcome.CAUGHT
    monkeypatch.setattr(Close, "__call__", lambda *arguments: Judgement())
    assert outcome_of(case) is Outcome.MISSED
    assert shrink(case, Outcome.MISSED) == Case(1, (("linear", 2),), "legacy", ("weight", 0))


def test_a_judge_that_passes_nothing_is_found_out(monkeypatch):
    monkeypatch.setattr(Close, "__call__", lambda *arguments: Judgement(fault="values"))
    assert outcome_of(Case(0, (("linear", 2),), "legacy")) is Outcome.FALSE_ALARM
