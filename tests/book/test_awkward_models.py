"""A sample of `python -m tools.awkward_models`, which tries every page on every model."""

import re

import pytest

from support import ROOT, python

EXPECTED = {
    "gpu_memory": {
        "branching": "report.*At batch 64 the peak is measured as",
        "frozen": "refusal.*No parameter requires a gradient",
        "wrong_example": "error.*wrong_example.py:build.*to have 3 channels",
    },
    "conv_weight_layout": {
        "weight_norm": r"report.*ConvTranspose2d +1 +\(4, 4, 3, 3\)",
        "lazy": r"report.*Conv2d +1 +\(4, 3, 3, 3\)",
    },
}


@pytest.mark.parametrize("topic", EXPECTED)
def test_a_page_gives_a_report_or_a_short_message(topic):
    words = [topic, "--reports", "--models", *EXPECTED[topic]]
    run = python("-m", "tools.awkward_models", *words, cwd=ROOT)
    assert run.returncode == 0, run.stdout + run.stderr
    outcomes = run.stdout.split(f"{topic}, ")[1:]
    for outcome, (model, pattern) in zip(outcomes, EXPECTED[topic].items(), strict=True):
        assert re.match(f"{model}: {pattern}", " ".join(outcome.split())), outcome
