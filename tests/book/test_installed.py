"""The book, installed outside the checkout from a wheel and from a git URL."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from support import ROOT, lab_server, python
from torchbook.content.catalogue import pages
from torchbook.content.recipe_bundle import bundle, recipes

pytestmark = pytest.mark.program("git")


def run(*words, cwd):
    result = subprocess.run(words, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("source") / "torchbook"
    hidden = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "drafts")
    shutil.copytree(ROOT, folder, ignore=hidden)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run("git", *identity, *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    result = python("-m", "build", "--no-isolation", cwd=repository)  # by way of the sdist
    assert result.returncode == 0, result.stdout + result.stderr
    return next((repository / "dist").glob("*.whl"))


def test_the_wheel_has_one_top_level_package_and_all_of_the_content(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name.partition("/")[0] for name in names if ".dist-info/" not in name} == {"torchbook"}
    origins = {file.origin for recipe in recipes().values() for file in bundle(recipe, True)}
    wanted = {f"torchbook/{o.replace('tests/recipes', 'recipe_tests')}" for o in origins}
    wanted |= {f"torchbook/notebooks/{page.chapter}/{page.topic}.ipynb" for page in pages()}
    wanted |= {path.relative_to(ROOT).as_posix() for path in ROOT.glob("torchbook/**/*.py")}
    wanted |= {f"torchbook/{path.relative_to(ROOT)}" for path in ROOT.glob("causes/*/*.toml")}
    assert wanted <= names


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_lab_run_and_copy_work(source, wheel, repository, tmp_path):
    # The dependencies come from this environment by path, which leaves out its editable Torchbook.
    venv.create(tmp_path / "env", symlinks=os.name != "nt")
    interpreter, command = (tmp_path / "env" / "bin" / name for name in ("python", "torchbook"))
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    (tmp_path / "env" / "share").symlink_to(Path(sys.prefix) / "share")
    (tmp_path / "env" / "etc").symlink_to(Path(sys.prefix) / "etc")
    what = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run(interpreter, "-m", "pip", "install", *flags, what, cwd=tmp_path)

    project = tmp_path / "my 项目"
    (project / "recipes").mkdir(parents=True)
    (project / "recipes" / "__init__.py").write_text("OWNER = 'mine'")
    probe = "import recipes, torchbook.recipes as ours; print(recipes.OWNER, ours.__file__)"
    assert run(interpreter, "-c", probe, cwd=project).startswith(f"mine {packages}")

    assert json.loads(run(command, "list", "--json", cwd=project)) == [
        p.describe() for p in pages()
    ]
    assert "target-out-of-range" in run(command, "why", "Target 3 is out of bounds", cwd=project)
    run(command, "run", "pixel_unshuffle", "-p", "factor", "3", "--html", cwd=project)
    assert "for 45 channels" in (project / "pixel_unshuffle.out.html").read_text("utf-8")
    run(command, "copy", "masked_select", "lib", "--with-tests", cwd=project)
    assert {p.name for p in (project / "lib").iterdir()} == {
        "masked_select.py",
        "test_masked_select.py",
    }
    with lab_server([command], tmp_path, cwd=project) as server:
        assert server.get("api/contents/tensors/masked_select.ipynb")["type"] == "notebook"
    assert (project / "torchbook-pages" / "index.ipynb").exists()
