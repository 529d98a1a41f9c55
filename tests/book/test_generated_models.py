"""A quick slice of the generated models, and every case on which the checker has been wrong."""

import sys

import pytest
import torch

from tools.generated import (
    FAILINGS,
    MISTAKES,
    Case,
    Fate,
    Outcome,
    Program,
    fate_of,
    generate,
    generate_program,
    outcome_of,
    shrink,
    shrink_program,
)
from tools.generated.decisions import DECISIONS
from tools.generated.fates import sweep
from tools.generated.faults import FAULTS
from tools.generated.memories import HARMFUL, HARMLESS
from tools.generated.programs import BLOCKS
from torchbook.recipes.deploy.compare_models import Close, Judgement
from torchbook.recipes.deploy.verified_export import pipeline

SLICE = range(16)
SHRUNK = [
    Case(51, (("masked mean", 406),), "legacy", ("attribute", 0)),
    Case(994837265, (("standardise", 180),), "legacy", ("one size", 0)),
    Case(994837292, (("log softmax", 390),), "legacy"),
    Case(482244138, (("softmax", 369),), "legacy"),
]
PROGRAMS = [Program(0, (("nested branch", 0), ("logged counter", 0)), "legacy")]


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


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.layers[0][0])
def test_a_program_gets_the_right_file_or_the_right_refusal(program):
    assert fate_of(program) not in FAILINGS


def test_every_kind_of_block_occurs():
    programs = [generate_program(seed) for seed in range(300)]
    assert {kind for program in programs for kind, _ in program.layers} == set(BLOCKS)
    assert generate_program(7).source() == programs[7].source()


@pytest.mark.parametrize("kind", DECISIONS)
def test_the_oracle_takes_every_side(kind, tmp_path):
    model, seen = Program(0, ((kind, 0),), "legacy").build(tmp_path / "model.py"), set()
    code, previous = model.forward.__code__, sys.gettrace()

    def note(frame, event, _):
        seen.add(frame.f_lineno)
        return note

    sys.settrace(lambda frame, *_: note if frame.f_code is code else None)
    try:
        for x in sweep(0):
            model(x)
    finally:
        sys.settrace(previous)
    assert seen >= {line for *_, line in code.co_lines() if line and line > code.co_firstlineno}


@pytest.mark.parametrize("kind", HARMFUL | HARMLESS)
@torch.no_grad()
def test_state_is_as_harmful_as_it_is_labelled(kind, tmp_path):
    program, x = Program(0, ((kind, 2),), "legacy"), next(sweep(0))
    used, new = (program.build(tmp_path / "model.py") for _ in range(2))
    for _ in range(program.shows_after or 3):
        used(torch.cat([x, x], 1) * 100)
    assert torch.equal(used(x), new(x)) == (kind in HARMLESS)


def test_a_checker_that_overlooks_state_is_found_out_and_the_program_is_shrunk(monkeypatch):
    program = Program(0, (("linear", 0), ("late switch", 2)), "legacy")
    assert fate_of(program) is Fate.NAMED
    monkeypatch.setattr(pipeline, "find_state", lambda *arguments: None)
    assert shrink_program(program, Fate.WRONG) == Program(0, (("late switch", 2),), "legacy")
