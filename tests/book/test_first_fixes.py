"""The snippet on each page's first screen runs when it is pasted into an empty script."""

import json

import pytest

from support import ROOT, python
from torchbook.content.catalogue import pages


@pytest.fixture(scope="module")
def results():
    run = python("-m", "tools.first_fixes", "--json", cwd=ROOT)
    assert run.stdout, run.stderr
    return json.loads(run.stdout)


@pytest.mark.parametrize("topic", [page.topic for page in pages()])
def test_it_runs_as_a_bare_script(topic, results):
    if why := results[topic]["not_run"]:
        pytest.skip(why)
    assert results[topic]["status"] == 0, results[topic]["output"][-3000:]
