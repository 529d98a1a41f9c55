"""The fault planter itself: its faults are real edits, and its verdicts can go either way."""

import ast

import pytest

from tools.mutate import faults
from tools.mutate.trial import Trial
from torchbook.content.recipe_bundle import recipes
from torchbook.errors import TorchbookError

SOURCE = """
def pick(x, mask, n):
    note = "长度"; kept = x.masked_fill(mask, 0)
    if n < 0:
        raise ValueError(n + 1)
    return kept.sum(1)[: n + 1]
"""


def test_the_faults_of_a_small_function(tmp_path):
    (tmp_path / "pick.py").write_text(SOURCE, "utf-8")
    found = list(faults.faults_in(tmp_path / "pick.py"))
    assert {(fault.kind, fault.before, fault.after) for fault in found} == {
        ("dropped mask", "x.masked_fill(mask, 0)", "x"),
        ("skipped branch", "n < 0", "False"),
        ("reversed test", "n < 0", "n >= 0"),
        ("swapped axis", "kept.sum(1)", "kept.sum(0)"),
        ("off by one", "n + 1", "n"),
    }
    assert found[0].source.decode() == SOURCE.replace("x.masked_fill(mask, 0)", "(x)")


def test_no_fault_is_planted_where_it_would_turn_a_signal_on_other_processes(tmp_path):
    source = "def stop(pid, ours):\n    if os.getsid(pid) == ours:\n        {}(pid, 9)\n"
    for call, is_planted in [("print", True), ("os.kill", False), ("os.killpg", False)]:
        (file := tmp_path / "recipe.py").write_text(source.format(call))
        assert bool(list(faults.faults_in(file))) == is_planted


def test_every_recipe_gets_three_faults_that_compile():
    for recipe in recipes().values():
        chosen = faults.choose(recipe, 3)
        assert len(chosen) == 3, recipe.stem
        for fault in chosen:
            assert ast.dump(ast.parse(fault.source)) != ast.dump(ast.parse(fault.file.read_bytes()))


def test_each_harmless_fault_still_exists_and_has_a_reason():
    names = {fault.name for recipe in recipes().values() for fault in faults.all_faults(recipe)}
    assert set(faults.harmless()) <= names
    assert all(faults.harmless().values())


def test_only_a_check_that_fails_because_of_the_fault_counts(tmp_path, monkeypatch, request):
    recipe, trial = recipes()["masked_select"], Trial(tmp_path)
    request.addfinalizer(trial.close)
    monkeypatch.setattr(trial, "failing_pages", lambda topics: [])
    test = tmp_path / "torchbook/recipe_tests/tensors/test_masked_select.py"
    test.write_text(
        "from pathlib import Path\n"
        "def test_it(): assert b'#!' not in Path('torchbook/recipes/tensors/masked_select.py')"
        ".read_bytes()"
    )
    noticed, unnoticed = (faults.Fault(recipe, 1, "", "", "", "", text) for text in (b"#!", b"#"))
    (catcher,) = trial.catchers(recipe, noticed)
    assert catcher.endswith("test_masked_select.py::test_it")
    assert trial.catchers(recipe, unnoticed) == []
    trial.require_sound({catcher})
    test.write_text("def test_it(): assert False")
    with pytest.raises(TorchbookError, match="fails with no fault planted"):
        trial.require_sound({catcher})
