"""What the site's build does to its output folder, and what it refuses."""

import re

import pytest

from support import ROOT, python
from tools.site.builder import build
from tools.site.document import Document
from tools.site.output_folder import install
from tools.site.regex import to_javascript
from torchbook.errors import TorchbookError, UsageError


def lay(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def held(folder):
    files = (f for f in folder.rglob("*") if f.is_file() and f.name != ".torchbook-site")
    return {file.relative_to(folder).as_posix(): file.read_text() for file in files}


@pytest.fixture
def folder(tmp_path):
    install(lay(tmp_path / "first", {"index.html": "1", "gone/page.html": "1"}), tmp_path / "site")
    return tmp_path / "site"


def test_a_new_build_replaces_the_last_and_keeps_what_the_user_added(folder, tmp_path):
    mine = {"CNAME": "mine", ".git/HEAD": "mine"}
    install(lay(tmp_path / "second", {"index.html": "2"}), lay(folder, mine))
    assert held(folder) == mine | {"index.html": "2"}
    assert not (folder / "gone").exists()


@pytest.mark.parametrize("name", ["index.html", "new.html", "new"])
def test_a_file_of_the_user_in_the_way_stops_the_build(name, folder, tmp_path):
    before = held(lay(folder, {name: "mine"}))
    second = lay(tmp_path / "second", {"index.html": "2", "new.html": "2", "new/page.html": "2"})
    with pytest.raises(UsageError, match=f"{name} is not as a build left it"):
        install(second, folder)
    assert held(folder) == before


@pytest.mark.parametrize(
    ("files", "target", "message"),
    [
        ({"thesis.txt": "mine"}, ".", "holds other files"),
        ({"thesis.txt": "mine"}, "thesis.txt", "is a file"),
        ({"thesis.txt": "mine", ".torchbook-site": "[1"}, ".", "is damaged"),
    ],
)
def test_the_command_refuses_a_folder_that_is_no_site(files, target, message, tmp_path):
    result = python("-m", "tools.site", lay(tmp_path, files) / target, cwd=ROOT)
    assert result.returncode == 2 and message in result.stderr
    assert held(tmp_path) == {"thesis.txt": "mine"}


def test_a_warning_of_sphinx_leaves_the_last_site_in_place(folder):
    before = held(folder)
    with pytest.raises(TorchbookError, match=r"absent\.png"):
        build(folder, [Document("index", "# Home\n\n![A figure](absent.png)")])
    assert held(folder) == before


@pytest.mark.parametrize("pattern", [r"(a)?(?(1)b|c)", r"(?a)\w", r"(a)?\1", r"(?i)(a)\1"])
def test_a_pattern_that_a_browser_would_read_otherwise_is_named(pattern):
    with pytest.raises(ValueError, match=re.escape(repr(pattern))):
        to_javascript(pattern)
