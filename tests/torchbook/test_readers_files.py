"""A page finds the reader's files, sees edits to them, and names the one that fails."""

import os
import sys
from pathlib import Path

import pytest

from torchbook import page
from torchbook.inputs import model_spec
from torchbook.inputs.reloading import UserModules
from torchbook.page.parameters import ParameterError


@pytest.fixture
def pages(tmp_path, monkeypatch):
    """A folder of pages, with the current folder where a page's kernel starts."""
    (tmp_path / "pages/modules").mkdir(parents=True)
    (tmp_path / "pages/index.ipynb").touch()
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "pages/modules")
    monkeypatch.setenv("TORCHBOOK_PATH", str(tmp_path / "project"))
    return tmp_path / "pages"


def checked(value, rule):
    namespace = {"page": page, "rule": rule, "given": value}
    exec("page.check_parameters(given=rule)", namespace)
    return namespace["given"]


@pytest.mark.parametrize(
    ("rule", "suffix"),
    [
        (page.model(), ":build"),
        (page.file(), ""),
        (page.model_or_path(), ":build"),
        (page.model_or_path(), ""),
    ],
)
def test_the_nearest_file_wins_and_a_refusal_names_each_place(rule, suffix, pages):
    name = "net.py" if suffix else "net.onnx"
    places = [pages / "modules" / name, pages / name, pages.parent / "project" / name]
    with pytest.raises(ParameterError) as refusal:
        checked(name + suffix, rule)
    assert " and ".join(map(str, places)) in str(refusal.value)
    for place, meant in zip(places[::-1], [places[2], places[1], name], strict=True):
        place.touch()
        assert checked(name + suffix, rule) == f"{meant}{suffix}"


def test_a_models_folder_is_looked_for_and_a_name_on_the_hub_is_kept(pages):
    (pages / "tuned").mkdir()
    assert checked("hf:tuned", page.model()) == f"hf:{pages / 'tuned'}"
    assert checked("hf:owner/name", page.model()) == "hf:owner/name"


@pytest.fixture
def value_in(monkeypatch):
    monkeypatch.setattr(model_spec, "_USER_MODULES", UserModules())
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield lambda folder: model_spec.call_function(f"{folder}/own_net.py:build")
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


def write_project(folder, value, net="from own_parts import VALUE\ndef build(): return VALUE"):
    (folder / "own_parts").mkdir(parents=True)
    (folder / "own_net.py").write_text(net)
    (folder / "own_parts/__init__.py").write_text("from .deep import VALUE")
    (folder / "own_parts/deep.py").write_text(f"VALUE = {value}")
    return folder / "own_parts/deep.py"


def test_an_edit_of_the_same_size_in_the_same_second_is_seen(value_in, tmp_path):
    file = write_project(tmp_path, 1)
    os.utime(file, (1000.1, 1000.1))
    assert value_in(tmp_path) == 1
    file.write_text("VALUE = 2")
    os.utime(file, (1000.6, 1000.6))
    assert value_in(tmp_path) == 2


def test_a_module_that_is_imported_only_in_a_call_is_renewed_too(value_in, tmp_path):
    file = write_project(tmp_path, 1, "def build():\n import own_parts\n return own_parts.VALUE")
    assert value_in(tmp_path) == 1
    file.write_text("VALUE = 22")
    later = file.stat().st_mtime + 1  # a file's clock is coarser than the process's
    os.utime(file, (later, later))
    assert value_in(tmp_path) == 22


def test_unedited_code_is_imported_once_and_another_project_gets_its_own(value_in, tmp_path):
    write_project(tmp_path / "a", "object()")
    write_project(tmp_path / "b", 2)
    assert value_in(tmp_path / "a") is value_in(tmp_path / "a")
    assert value_in(tmp_path / "b") == 2


LOADS = "def build():\n    return open('weights.txt').read()"


@pytest.mark.parametrize(
    ("file", "weights"),
    [
        ("own_net.py", "weights.txt"),
        ("sub/own_net.py", "weights.txt"),
        ("sub/own_net.py", "sub/weights.txt"),
        ("../elsewhere/own_net.py", "../elsewhere/weights.txt"),
    ],
)
def test_a_build_reads_its_files_from_the_readers_folder(file, weights, pages, value_in):
    (pages / file).parent.mkdir(exist_ok=True)
    (pages / file).write_text(LOADS)
    (pages / weights).write_text("trained")
    assert value_in((pages / file).parent) == "trained"
    assert Path.cwd() == pages / "modules"


def test_a_command_keeps_its_own_folder(tmp_path, monkeypatch, value_in):
    write_project(tmp_path / "sub", 1, LOADS)
    (tmp_path / "sub/weights.txt").write_text("beside")
    (tmp_path / "weights.txt").write_text("here")
    monkeypatch.chdir(tmp_path)
    assert value_in("sub") == "here"


@pytest.mark.parametrize(
    ("value", "kind"),
    [("1 / 0", "ZeroDivisionError"), ("__import__('json').loads('')", "JSON"), ("(", "Syntax")],
)
def test_an_error_in_an_imported_file_names_that_file(value, kind, value_in, tmp_path):
    write_project(tmp_path, value)
    with pytest.raises(page.InputError, match=f"^own_parts/deep.py, line 1, raised {kind}"):
        value_in(tmp_path)


def test_a_table_is_found_and_keeps_its_columns(pages):
    (pages / "reviews.csv").touch()
    assert checked("reviews.csv:a,b", page.model_or_path()) == f"{pages / 'reviews.csv'}:a,b"
