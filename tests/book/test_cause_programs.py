"""Every cause's broken program leads back to it, and its fixed program runs clean."""

import json

import pytest

from support import ROOT, python
from tools.run_causes import Run, faults, faults_of_audit, needs_a_library
from torchbook.why.store import causes

OOM = "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB"


@pytest.fixture(scope="module")
def results():
    run = python("-m", "tools.run_causes", "--json", cwd=ROOT)
    assert run.stdout, run.stderr
    return json.loads(run.stdout)


@pytest.mark.parametrize(
    "id", [id for id, cause in causes().items() if cause.program and not needs_a_library(cause)]
)
def test_broken_and_fixed(id, results):
    if why := results[id].get("not_run"):
        pytest.skip(why)
    assert not results[id]["faults"], "\n".join(results[id]["faults"])


@pytest.mark.parametrize(
    ("broken", "fixed", "fault"),
    [
        (Run(1, "KeyError: 1"), Run(0, ""), "broken leads to []"),
        (Run(1, "IndexError: Target 3 is out of bounds"), Run(0, ""), "broken leads to ['target"),
        (Run(0, OOM), Run(0, ""), "broken exits with 0"),
        (Run(1, OOM), Run(1, "KeyError: 1"), "fixed exits with 1"),
        (Run(1, OOM), Run(0, OOM), "fixed exits with 0 and leads to ['cuda-oom']"),
    ],
)
def test_a_program_that_proves_nothing_is_a_fault(broken, fixed, fault):
    (found,) = faults(causes()["cuda-oom"], broken, fixed)
    assert found.startswith(fault)


@pytest.mark.parametrize(
    ("broken", "fixed", "fault"),
    [
        (Run(0, ""), Run(0, ""), "broken exits with 0"),
        (
            Run(1, "", ["prediction-broadcasts", "nothing-loaded"]),
            Run(0, ""),
            "broken exits with 1",
        ),
        (Run(1, "", ["prediction-broadcasts"]), Run(1, ""), "fixed exits with 1"),
        (Run(1, "", ["prediction-broadcasts"]), Run(0, "A fault in the audit"), "fixed makes"),
    ],
)
def test_a_silent_bug_must_be_the_one_finding_of_its_program(broken, fixed, fault):
    (found,) = faults_of_audit(causes()["prediction-broadcasts"], broken, fixed)
    assert found.startswith(fault)
