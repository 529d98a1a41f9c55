"""A page finds the reader's files, sees edits to them, and stops at what it refuses."""

import os
import sys

import pytest
from jupyter_client.manager import start_new_kernel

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


def test_cells_that_arrive_after_a_refusal_do_not_run_until_it_is_mended():
    manager, client = start_new_kernel()

    def run(code):
        reply = client.execute(code, stop_on_error=False, reply=True, timeout=120)["content"]
        return f"{reply['ename']}: {reply['evalue']}" if reply["status"] == "error" else "ok"

    check = "from torchbook import page\npage.check_parameters(rows=page.integer(1))"
    try:
        assert [run(cell) for cell in ("rows = 1", check, "ran = 1", "rows = 0")] == ["ok"] * 4
        assert run(check).startswith("ParameterError: rows must be")
        held = run("ran = 2")
        assert held.startswith("NotRun") and "rows must be" in held
        mended = "import math\ntwo = math.ceil(1.5)\nrows = two"
        assert [run(cell) for cell in (mended, check, "assert ran == 1")] == ["ok"] * 3
        assert [run("1 / 0")[:4], run("ran = 3")] == ["Zero", "ok"], "other errors hold nothing"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_table_is_found_and_keeps_its_columns(pages):
    (pages / "reviews.csv").touch()
    assert checked("reviews.csv:a,b", page.model_or_path()) == f"{pages / 'reviews.csv'}:a,b"
