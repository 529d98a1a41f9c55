import json

import nbformat
import pytest

from torchbook.cli import main
from torchbook.content import catalogue

PAGES = {
    "sound": "open('litter', 'w').close()\nassert 1 + 1 == 2, 'sums hold'",
    "gated": "from torchbook import page\nif page.can_run('a step', 'no-such-program'): 1 / 0",
    "stale": "assert 1 + 1 == 3, 'one and one make three'",
    "moved": "from json.gone import name",
    "lacking": "import no_such_package.part",
    "mismatched": "raise RuntimeError('operator torchvision::nms does not exist')",
}


@pytest.fixture(autouse=True)
def small_book(tmp_path, monkeypatch):
    (tmp_path / "tensors").mkdir()
    for topic, source in PAGES.items():
        cells = [nbformat.v4.new_markdown_cell("# Sums"), nbformat.v4.new_code_cell(source)]
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
        nbformat.write(notebook, tmp_path / "tensors" / f"{topic}.ipynb")
    monkeypatch.setattr(catalogue, "NOTEBOOKS", tmp_path)
    monkeypatch.chdir(tmp_path)


def test_each_page_holds_has_changed_or_was_not_run(tmp_path, capsys):
    assert main(["check", "--json"]) == 1
    shown = capsys.readouterr()
    results = {result["topic"]: result for result in json.loads(shown.out)}
    assert {topic: result["status"] for topic, result in results.items()} == {
        "sound": "holds",
        "gated": "holds",
        "stale": "changed",
        "moved": "changed",
        "lacking": "not run",
        "mismatched": "not run",
    }
    assert results["stale"]["claim"] == "one and one make three"
    assert "json.gone" in results["moved"]["why"]
    assert results["lacking"]["why"] == "needs the package no_such_package"
    assert results["gated"]["not_run"] == [
        {"what": "a step", "why": "needs the program no-such-program"}
    ]
    assert "[6/6] stale 1/1: Sums" in shown.err
    assert [path.name for path in tmp_path.iterdir()] == ["tensors"]


def test_what_was_not_run_is_printed_and_is_no_failure(capsys):
    assert main(["check", "gated", "gated"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "gated: holds",
        "  not run: a step (needs the program no-such-program)",
        "",
        "1 hold, 0 changed, 0 not run.",
    ]


def test_a_misspelt_topic_stops_it_before_any_page_runs(capsys):
    assert main(["check", "sound", "stael"]) == 2
    assert capsys.readouterr().out == ""
