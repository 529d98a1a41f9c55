"""The README's examples run, and links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from support import ROOT
from torchbook.cli import _parser
from torchbook.content.catalogue import pages, source_of
from torchbook.recipes.training.audit.rules import RULES

DOCUMENTS = [*ROOT.glob("*.md"), ROOT / "data" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
README = (ROOT / "README.md").read_text("utf-8")
SHELL = "".join(re.findall(r"```sh\n(.*?)```", README, re.DOTALL)).splitlines()
MADE = {
    "run": {"pixel_unshuffle.out.ipynb", "pixel_unshuffle.out.html"},
    "copy": {"my_project"},
}


def shell(line, folder):
    env = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath])}
    return subprocess.run(
        line, shell=True, cwd=folder, env=env, capture_output=True, text=True, timeout=600
    )


@pytest.mark.parametrize(
    "line", [line for line in SHELL if line.startswith("torchbook ")], ids=lambda x: x.split()[1]
)
def test_an_example_of_the_readme(line, tmp_path):
    result = shell(line, tmp_path)
    assert result.returncode == 0 and result.stdout, result.stdout + result.stderr
    assert {path.name for path in tmp_path.iterdir()} == MADE.get(line.split()[1], set())


def test_the_readme_shows_what_export_really_says(tmp_path):
    (model,) = re.findall(r"```python\n(# net\.py\n.*?)```", README, re.DOTALL)
    ((line, shown),) = re.findall(r"```console\n\$ (\w+ export .*?)\n(.*?)```", README, re.DOTALL)
    (tmp_path / "net.py").write_text(model)
    result = shell(line, tmp_path)
    assert result.returncode == 0
    assert result.stdout.replace(f"{tmp_path}/", "").startswith(shown.removesuffix("...\n"))
    graph = onnx.load(tmp_path / "net.onnx").graph
    assert [node.op_type for node in graph.node].count("If") == 1
    assert sum(list(weight.dims) == [8, 3, 3, 3] for weight in graph.initializer) == 1


def test_the_readme_shows_what_audit_really_says(tmp_path):
    (script,) = re.findall(r"```python\n(# train\.py\n.*?)```", README, re.DOTALL)
    ((line, shown),) = re.findall(r"```console\n\$ (\w+ audit .*?)\n(.*?)```", README, re.DOTALL)
    (tmp_path / "train.py").write_text(script)
    result = shell(line, tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert shown.removesuffix("...\n") in result.stderr


def test_the_audits_manual_lists_every_rule():
    manual = (ROOT / "docs" / "audit.md").read_text("utf-8")
    assert re.findall(r"^\| `([a-z-]+)` \|.*\|.*\|$", manual, re.MULTILINE) == [
        one.id for one in RULES
    ]
    assert f"{len(RULES)} kinds" in README and f"{len(RULES)} kinds" in manual


def test_the_manual_names_only_real_targets_and_every_command():
    manual = "\n".join(document.read_text("utf-8") for document in DOCUMENTS)
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:^|`)make ([a-z-]+)", manual, re.MULTILINE)) == set(targets)
    reference = (ROOT / "docs" / "commands.md").read_text("utf-8")
    assert set(re.findall(r"^## `(\w+)", reference, re.MULTILINE)) == set(_parser()[1])


def links(text):
    """Each link within the project, as a path and an anchor."""
    text = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    return re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text)


def anchors(file):
    if file.suffix == ".md":  # as GitHub makes them
        headings = re.findall(r"^#+ (.+)", file.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings}
    headings = re.findall(r"^#+ (.+)", PROSE[file], re.MULTILINE)
    return {heading.replace("`", "").replace(" ", "-") for heading in headings}


PROSE = {page.path: "\n".join(map(source_of, page.cells("markdown"))) for page in pages()}


def test_links_lead_to_files_and_headings_that_exist():
    texts = PROSE | {document: document.read_text("utf-8") for document in DOCUMENTS}
    checked = [(file, *link) for file, text in texts.items() for link in links(text)]
    assert len(checked) > 100
    for file, path, anchor in checked:
        target = (file.parent / path).resolve() if path else file
        assert target.exists(), f"{file.name} links to {path}"
        assert not anchor or anchor in anchors(target), f"{file.name} links to {path}#{anchor}"
