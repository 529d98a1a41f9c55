import json
import os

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


def test_names_that_the_output_cannot_spell_are_escaped_and_json_stays_whole(tmp_path):
    def run(*words):
        result = python("-m", "torchbook", *words, cwd=tmp_path, env=env)
        assert result.returncode == 0, result.stderr
        return result.stdout

    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert r"\u9879\u76ee" in run("copy", "masked_select", "项目")
    assert (tmp_path / "项目" / "masked_select.py").exists()
    (tmp_path / "日志😀.log").write_text("IndexError: Target 3 is out of bounds.")
    assert json.loads(run("why", "--json", "日志😀.log"))[0]["log"] == "日志😀.log"


def test_a_model_may_print_what_the_output_cannot_spell(tmp_path):
    (tmp_path / "模型.py").write_text("def build():\n    print('载入')\n    exit()", "utf-8")
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    words = ["export", "模型.py:build", "-o", "out.onnx"]
    said = python("-m", "torchbook", *words, cwd=tmp_path, env=env).stderr
    assert r"\u8f7d\u5165" in said and "UnicodeEncodeError" not in said
