import json

import pytest

from support import python, torchbook
from torchbook.cli import main
from torchbook.content.catalogue import pages


def test_list_json_describes_each_page(tmp_path):
    listed = {
        one["topic"]: one for one in json.loads(torchbook("list", "--json", cwd=tmp_path).stdout)
    }
    assert list(listed) == [page.topic for page in pages()]
    entry = listed["pixel_unshuffle"]
    assert entry.pop("summary").startswith("Where each pixel goes")
    assert entry == {
        "topic": "pixel_unshuffle",
        "chapter": "tensors",
        "title": "PixelUnshuffle: where each pixel goes",
        "recipes": ["pixel_unshuffle"],
        "needs": ["python:onnxruntime"],
    }


def test_list_names_each_topic_and_recipe(capsys):
    assert main(["list"]) == 0
    shown = capsys.readouterr().out
    assert all(name in shown for page in pages() for name in [page.topic, *page.recipes])


@pytest.mark.parametrize("words", [["list"], ["--help"], ["copy", "masked_select", "."]])
def test_quick_commands_import_nothing_heavy(words, tmp_path):
    result = python("-X", "importtime", "-m", "torchbook", *words, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "torchbook.cli" in imported
    assert not imported & {"torch", "numpy", "nbformat", "IPython", "papermill", "matplotlib"}


@pytest.mark.parametrize(
    ("words", "suggestion"),
    [
        (["run", "maskd_selct"], "Nearest: masked_select"),
        (["run", "Cross-Entropy"], "Nearest: cross_entropy"),
        (["copy", "unshuffle", "."], "Nearest: pixel_unshuffle"),
        (["copy", "../../pyproject.toml", "."], "no recipe is named"),
        (["copy", "cuda_extension", "."], "Its recipe is trilinear"),
        (["lsit"], "Try: list"),
    ],
)
def test_an_unknown_name_gets_the_nearest(words, suggestion, capsys):
    assert main(words) == 2
    out, error = capsys.readouterr()
    assert (out, suggestion in error, error.count("\n")) == ("", True, 1)
