"""The examples in docs/commands.md print what it shows. Three dots stand for any lines."""

import re
import shlex

import pytest

from support import ROOT, torchbook

MANUAL = (ROOT / "docs" / "commands.md").read_text("utf-8")
EXAMPLES = dict(re.findall(r"```console\n\$ torchbook (.*?)\n(.*?)```", MANUAL, re.DOTALL))


@pytest.mark.parametrize("line", EXAMPLES, ids=lambda line: line.split()[0])
def test_an_example(line, tmp_path):
    result = torchbook(*shlex.split(line), cwd=tmp_path)
    shown = ".*".join(map(re.escape, EXAMPLES[line].split("...\n")))
    assert result.returncode == 0 and re.fullmatch(shown, result.stdout, re.DOTALL), result.stdout
