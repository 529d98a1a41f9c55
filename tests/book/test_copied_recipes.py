"""Every recipe, copied to an empty folder, passes its own tests without Torchbook."""

import os
import re

import pytest

from support import ROOT, python, torchbook
from torchbook.content.recipe_bundle import files_testing, recipes
from torchbook.files import RECIPE_TESTS


def test_every_recipe_test_goes_with_a_copy():
    """`make test` runs them nowhere else."""
    copied = {file for recipe in recipes().values() for file in files_testing(recipe)}
    assert set(RECIPE_TESTS.rglob("test_*.py")) - copied == set()


@pytest.mark.parametrize("name", recipes())
def test_passes_its_tests_with_torchbook_unimportable(name, tmp_path, record_property):
    project, blocker = tmp_path / "my 项目", tmp_path / "blocker"
    assert torchbook("copy", name, project, "--with-tests").returncode == 0
    blocker.mkdir()
    (blocker / "torchbook.py").write_text("raise ImportError('Torchbook is not installed')")
    env = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    path = os.pathsep.join([str(blocker), str(ROOT / "tests" / "startup")])
    env |= {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert "not installed" in python("-c", "import torchbook", cwd=project, env=env).stderr

    result = python("-m", "pytest", "-q", "-rs", "--strict-markers", cwd=project, env=env)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr
    assert re.search(r"\d+ passed", result.stdout)
    # GPU tests are listed once, where they run in place.
    for why in re.findall(r"^SKIPPED \[\d+\] \S+ (?!needs a GPU)(.+)", result.stdout, re.M):
        record_property("not_run", {"what": f"tests of the copied {name}", "why": why})
