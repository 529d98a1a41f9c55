import hashlib
import shutil

import pytest

from support import python
from torchbook.cli import main

BOOK = {
    "tensors/single.py": '"""One file."""\nimport json\nimport numpy\nVALUE = 1\n',
    "deploy/user.py": (
        "# Needs from pip: onnxscript\n# Needs from the system: a compiler\n"
        "from ..tensors.single import VALUE\nfrom .folder.inner import DEEP\n"
        "def show():\n    import PIL.Image\nTOTAL = VALUE + DEEP\n"
    ),
    "deploy/folder/__init__.py": "from .inner import DEEP\n",
    "deploy/folder/inner.py": "from ...tensors.single import (\n    VALUE,\n)\nDEEP = VALUE * 10\n",
    "deploy/folder/csrc/kernel.cpp": "int one() { return 1; }\n",
}


@pytest.fixture
def book(tmp_path, monkeypatch):
    for name, text in BOOK.items():
        (tmp_path / "book" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "book" / name).write_text(text)
    monkeypatch.setattr("torchbook.content.recipe_bundle.RECIPES", tmp_path / "book")
    return tmp_path / "book"


@pytest.fixture
def project(tmp_path):
    return tmp_path / "my 项目"


@pytest.fixture
def copy(book, project, capsys):
    def run(name, *flags, status=0):
        assert main(["copy", name, str(project), *flags]) == status
        return "".join(capsys.readouterr())

    return run


def add(path, line):
    path.write_text(path.read_text() + line + "\n")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_stamp_gives_origin_and_hash(copy, project):
    assert "Install: pip install numpy\n" in copy("single")
    origin, digest, body = (project / "single.py").read_text().split("\n", 2)
    assert origin.endswith("(MIT): recipes/tensors/single.py")
    assert body == BOOK["tensors/single.py"]
    assert digest == f"# sha256:{hashlib.sha256(body.encode()).hexdigest()}"


@pytest.mark.parametrize(
    ("name", "attribute", "value"), [("user", "TOTAL", 11), ("folder", "DEEP", 10)]
)
def test_a_recipe_brings_those_it_needs_inside_one_folder(name, attribute, value, copy, project):
    copy(name)
    assert [path.name for path in project.iterdir()] == [name]
    result = python("-c", f"import {name}; print({name}.{attribute})", cwd=project)
    assert result.stdout == f"{value}\n", result.stderr
    assert next(project.rglob("kernel.cpp")).read_text().startswith("// Copied from Torchbook")


def test_it_says_what_to_install(copy):
    said = copy("user")
    assert "pip install numpy onnxscript\n" in said
    assert "use them: pillow\n" in said and "Also needs: a compiler" in said


@pytest.mark.parametrize(
    ("mine", "theirs", "state", "added"),
    [
        (False, False, "up to date", None),
        (True, False, "edited locally, upstream unchanged", "+MINE = 1"),
        (False, True, "newer upstream, no local edits", "+THEIRS = 1"),
        (True, True, "edited locally, and newer upstream", "-MINE = 1\n+THEIRS = 1"),
    ],
)
def test_local_edits_are_told_from_newer_code(mine, theirs, state, added, copy, book, project):
    copy("single")
    if mine:
        add(project / "single.py", "MINE = 1")
    if theirs:
        add(book / "tensors/single.py", "THEIRS = 1")
    before = snapshot(project)
    diff = copy("single", "--diff")
    assert state in diff and (added in diff if added else "@@" not in diff)
    assert snapshot(project) == before

    if mine:
        assert "--force" in copy("single", status=1)
        assert snapshot(project) == before
        copy("single", "--force")
        assert (project / "single.py.bak").read_bytes() == before[project / "single.py"]
    else:
        copy("single")
    assert (project / "single.py").read_text().endswith((book / "tensors/single.py").read_text())


def test_line_endings_and_a_byte_order_mark_are_no_edit(copy, project):
    copy("single")
    file = project / "single.py"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert "up to date" in copy("single", "--diff")


@pytest.mark.parametrize("change", [lambda b: b"# Mine\n" + b, lambda b: b + "# 图".encode("gbk")])
def test_a_header_or_a_comment_in_another_encoding_is_an_edit(change, copy, project):
    copy("single")
    (project / "single.py").write_bytes(change((project / "single.py").read_bytes()))
    assert "edited locally, upstream unchanged" in copy("single", "--diff")


@pytest.mark.parametrize("name", ["single.py", "single/__init__.py"])
def test_the_users_own_module_is_neither_replaced_nor_hidden(name, copy, project):
    (project / name).parent.mkdir(parents=True)
    (project / name).write_text("mine")
    assert "no stamp" in copy("single", status=1)
    assert snapshot(project) == {project / name: b"mine"}


def test_one_edit_stops_the_whole_copy(copy, book, project):
    copy("folder")
    add(project / "folder/inner.py", "MINE = 1")
    add(book / "deploy/folder/__init__.py", "THEIRS = 1")
    before = snapshot(project)
    copy("folder", status=1)
    assert snapshot(project) == before


def test_files_that_left_the_recipe_go_and_the_users_stay(copy, book, project):
    copy("user")
    (project / "user" / "notes.py").write_text("mine")
    (book / "deploy/user.py").write_text("TOTAL = 0\n")
    copy("user")
    assert set(snapshot(project)) == {project / "user.py", project / "user" / "notes.py"}
    assert python("-c", "import user; print(user.TOTAL)", cwd=project).stdout == "0\n"


@pytest.mark.parametrize("edited", [False, True])
def test_a_file_becomes_a_package_with_a_script_beside_it(edited, copy, book, project):
    copy("single")
    (book / "tensors/single").mkdir()
    (book / "tensors/single.py").rename(book / "tensors/single/__init__.py")
    (book / "tensors/single.py").write_text("import single\nprint(single.VALUE)\n")
    if edited:
        add(project / "single.py", "MINE = 1")
        before = snapshot(project)
        copy("single", status=1)
        assert snapshot(project) == before
    else:
        copy("single")
        assert python("single.py", cwd=project).stdout == "1\n"
        assert "Wrote" not in copy("single")


def test_stamped_files_that_the_user_put_in_the_recipes_folder_stay(copy, book, project):
    (book / "tensors/other.py").write_text("OTHER = 1\n")
    copy("folder")
    assert main(["copy", "other", str(project / "folder")]) == 0
    for name in ("backup.py", "derived.py"):
        shutil.copy(project / "folder/inner.py", project / "folder" / name)
    add(project / "folder/derived.py", "MINE = 1")
    before = snapshot(project)
    copy("folder")
    assert snapshot(project) == before


def test_a_renamed_copy_that_would_hide_the_recipe_is_not_removed(copy, project):
    copy("single")
    (project / "single.py").rename(project / "folder.py")
    before = snapshot(project)
    assert "a copy of another file" in copy("folder", status=1)
    assert snapshot(project) == before


def test_a_second_force_keeps_the_first_backup(copy, project):
    copy("single")
    for edit in ("FIRST", "SECOND"):
        add(project / "single.py", edit)
        copy("single", "--force")
    assert "FIRST" in (project / "single.py.bak").read_text()
    assert "SECOND" in (project / "single.py.bak2").read_text()


def test_the_destination_must_be_a_folder(copy, project):
    project.write_text("a file")
    assert "must be a folder" in copy("single", status=2)


def test_the_size_is_stated_and_a_large_copy_names_the_import(book, copy):
    assert "The copy is 1 file and 4 lines.\nWith " in copy("single")
    assert "The copy is 5 files and 17 lines.\nWith " in copy("user")
    add(book / "tensors/single.py", "pass\n" * 2000)
    assert "import torchbook.recipes.deploy.user instead" in copy("user")
