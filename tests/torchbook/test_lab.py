import hashlib
import json
import shutil
import sys
import urllib.error

import nbformat
import psutil
import pytest

from support import lab_server, read_notebook, torchbook
from torchbook.errors import UsageError
from torchbook.files import NOTEBOOKS
from torchbook.lab import folder as lab
from torchbook.lab.paste import look_up
from torchbook.lab.stored import PASTE_SOURCE, as_stored

COMMAND = [sys.executable, "-m", "torchbook"]
PAGE = "tensors/masked_select.ipynb"


def test_an_upgrade_replaces_untouched_pages_and_keeps_edited_ones(tmp_path, monkeypatch):
    mine = tmp_path / "mine"
    assert lab.lay_pages(mine) == []
    assert (mine / PAGE).read_bytes() == (NOTEBOOKS / PAGE).read_bytes()
    (mine / PAGE).write_text("my notes")

    newer = shutil.copytree(NOTEBOOKS, tmp_path / "newer")
    for name in ("index.ipynb", PAGE):
        (newer / name).write_text("a newer page")
    monkeypatch.setattr(lab, "NOTEBOOKS", newer)
    monkeypatch.setattr("torchbook.content.catalogue.NOTEBOOKS", newer)
    for _ in range(2):
        assert lab.lay_pages(mine) == [PAGE]
        assert (mine / PAGE).read_text() == "my notes"
        assert (mine / "index.ipynb").read_text() == "a newer page"


def test_without_a_readable_manifest_nothing_is_overwritten(tmp_path):
    (tmp_path / "index.ipynb").write_text("someone else's")
    (tmp_path / lab.MANIFEST).write_text("[1,")
    assert lab.lay_pages(tmp_path) == ["index.ipynb"]
    assert (tmp_path / "index.ipynb").read_text() == "someone else's"


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "file").touch()
    result = torchbook("lab", tmp_path / "file")
    assert (result.returncode, "must be a folder" in result.stderr) == (2, True)


def test_loopback_and_token_hold_against_the_users_configuration(tmp_path):
    (tmp_path / "jupyter_config").mkdir()
    for application in ("server", "lab"):
        (tmp_path / "jupyter_config" / f"jupyter_{application}_config.py").write_text(
            "c.ServerApp.ip = '127.0.0.2'\nc.ServerApp.token = ''\nc.IdentityProvider.token = ''\n"
        )
    with lab_server(COMMAND, tmp_path, cwd=tmp_path) as server:
        sockets = psutil.Process(server.pid).net_connections()
        assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}
        assert server.get("api/contents/notebooks/index.ipynb")["type"] == "notebook"
        with pytest.raises(urllib.error.HTTPError, match="403"):
            server.get("api/contents", token=False)


def test_a_page_of_an_earlier_version_that_jupyter_only_saved_is_renewed(tmp_path):
    earlier = nbformat.read(NOTEBOOKS / PAGE, 4)
    earlier.cells[0].source += "\n\nAs it was."
    laid = f"{nbformat.writes(earlier)}\n".encode()
    earlier.metadata.kernelspec.display_name = "Python 3 (ipykernel)"
    earlier.metadata.language_info.version = "3.11.0"
    manifest = {"format": 1, "sha256": {PAGE: hashlib.sha256(laid).hexdigest()}}
    (tmp_path / "tensors").mkdir()
    for note, kept in [(" Mine.", [PAGE]), ("", [])]:
        saved = nbformat.from_dict(json.loads(json.dumps(earlier)))
        saved.cells[0].source += note
        nbformat.write(saved, tmp_path / PAGE)
        (tmp_path / lab.MANIFEST).write_text(json.dumps(manifest))
        assert lab.lay_pages(tmp_path) == kept
        assert ("As it was." in (tmp_path / PAGE).read_text("utf-8")) == bool(kept)


def test_only_a_pasted_log_is_left_out_of_a_saved_index():
    index = read_notebook(NOTEBOOKS / "index.ipynb")

    def saved(source):
        cell = index["cells"][1] | {"source": source}
        return as_stored(index | {"cells": [cell]})["cells"][0]["source"]

    assert saved(PASTE_SOURCE.replace("CUDA", "my log")) == PASTE_SOURCE
    for over_the_cell in (
        "Traceback (most recent call last):\n  File 'a.py'",
        "KeyError: 'secret'",
        "Killed",
        "",
        PASTE_SOURCE.replace("CUDA", "a ''' in my log"),
        f"{PASTE_SOURCE}RuntimeError: pasted after it",
    ):
        assert saved(over_the_cell) == PASTE_SOURCE
    for mine in (f"{PASTE_SOURCE}\nx = 1", f"{PASTE_SOURCE}\nf('''a''')", "x = 1"):
        assert saved(mine) == mine


def test_a_notebook_of_the_readers_own_is_saved_as_it_is():
    mine = {"cells": [], "metadata": {"kernelspec": {"name": "python3", "display_name": "Mine"}}}
    assert as_stored(mine) == mine


def test_the_index_says_when_it_has_no_answer(monkeypatch):
    shown = []
    monkeypatch.setattr("IPython.display.display", lambda data, **_: shown.append(data))
    look_up("my cat sat on the keyboard")
    assert "No known cause" in shown[0]["text/html"]
    with pytest.raises(UsageError, match="nothing to look up"):
        look_up("\n")


def test_the_index_leads_from_a_symptom_to_its_page_and_says_when_the_match_is_weak(monkeypatch):
    shown = []
    monkeypatch.setattr("IPython.display.display", lambda data, **_: shown.append(data))
    look_up("my loss is not going down")
    look_up("how to install Java")
    good, weak = (one["text/html"] for one in shown)
    assert '<ul><li><a href="training/stuck_loss.ipynb">' in good
    assert "<code>torchbook audit train.py</code>" in good
    assert "match is weak" in weak and "match is weak" not in good
