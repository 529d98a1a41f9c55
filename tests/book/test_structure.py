"""Rules that hold across the whole book."""

import json
import shutil
import subprocess

import nbformat
import pytest
import yaml

from support import ROOT, python
from tools.index import build_index
from torchbook.content.catalogue import pages
from torchbook.content.recipe_bundle import recipes
from torchbook.content.records import records_of
from torchbook.files import DATA, NOTEBOOKS


def test_the_index_is_current():
    def content(index):  # a thumbnail is named after its figure, and its bytes depend on Pillow
        return [(cell.source, sorted(cell.get("attachments", {}))) for cell in index.cells]

    stored = nbformat.read(NOTEBOOKS / "index.ipynb", 4)
    assert content(stored) == content(build_index()), "run `make record`"


def test_pages_are_valid_uniquely_named_and_all_in_the_catalogue():
    assert {page.path for page in pages()} == set(NOTEBOOKS.glob("[!.]*/*.ipynb"))
    assert len({page.topic for page in pages()}) == len(pages())
    for page in pages():
        nbformat.validate(nbformat.read(page.path, 4))


def test_pages_were_recorded_with_all_but_a_gpu():
    """Outputs are compared only up to the first gate that goes another way than it did then."""
    lacked = {gate["need"] for page in pages() for gate in records_of(page.notebook, "not_run")}
    assert {need.partition(":")[0] for need in lacked} <= {"gpu"}


def test_pages_offer_exactly_the_recipes_that_exist():
    assert {name for page in pages() for name in page.recipes} == set(recipes())


def test_data_is_small_and_credited():
    files = [
        f for f in DATA.iterdir() if f.is_file() and f.name not in ("README.md", "__init__.py")
    ]
    assert sum(file.stat().st_size for file in files) < 10_000_000
    assert all(f"`{file.name}`" in (DATA / "README.md").read_text("utf-8") for file in files)


def test_recipe_tests_need_neither_jupyter_nor_an_installed_book():
    blocked = ["IPython", "ipykernel", "jupyter_client", "nbformat", "nbval", "papermill"]
    script = f"""
import os, sys
sys.modules.update(dict.fromkeys({json.dumps(blocked)}))
sys.meta_path[:] = [finder for finder in sys.meta_path if "Editable" not in repr(finder)]
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
import pytest
sys.exit(pytest.main(["-q", "tests/recipes", "-k", "masked_select"]))
"""
    result = python("-c", script, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.program("actionlint")
def test_actionlint_accepts_the_workflows():
    workflows = sorted((ROOT / ".github" / "workflows").glob("*.yml"))
    words = [shutil.which("actionlint"), "-config-file", ".github/actionlint.yaml", *workflows]
    result = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert workflows and result.returncode == 0, result.stdout + result.stderr


def test_no_pull_request_can_start_a_self_hosted_runner():
    workflows = [yaml.safe_load(f.read_text()) for f in (ROOT / ".github/workflows").glob("*.yml")]
    on_our_machines = [one for one in workflows if "self-hosted" in json.dumps(one["jobs"])]
    assert on_our_machines
    for workflow in on_our_machines:
        assert set(workflow[True]) <= {"push", "workflow_dispatch", "schedule"}  # YAML's `on`
