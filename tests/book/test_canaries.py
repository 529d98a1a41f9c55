"""Pages with one planted fault each. The book's checks must catch every one of them."""

import base64
import os
import xml.etree.ElementTree as ET

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from support import ROOT, check_page_run, output_text, python
from tools.page_lint import lint
from tools.record import record
from torchbook.content.catalogue import Page

OPENING = "# A canary\n\n```python\nimport math\nprint(math.ceil(1.5))\n```\n"
PARAMETERS = """\
size = 2  # a count
fast = True  # a switch
shape = [1, 2]  # a list
version = "1.0"  # text"""
VALIDATION = """\
from torchbook import draw, page

page.check_parameters(
    size=page.integer(1), fast=page.flag(), shape=page.list_of(page.integer()), version=page.text()
)"""
CLAIM = 'total = size + 1\nassert total > size, "adding one gives more"\nprint(total, version)'
FIGURE = '# Figure: the total\ndraw.show(draw.grid([total]), alt="The total")'
ERROR = 'with page.raises(ValueError, "invalid literal"):\n    int("x")'
PATH = "print(page.output_folder() / 'result', page.__file__, round(1 / 3, 2))"
REPORT = """\
import os

noise = f"{os.getpid()}e-12"
print(f"differs by up to {noise} ({noise} millionths of its size), which rounding explains.")
print(f"(an error of {1 / 5}; {noise} is allowed)")
for padding in range(0, 120, 4):  # the quoted message is wrapped at each of its words in turn
    with page.raises(ValueError, "invalid literal"):
        int(f"{'x ' * (padding // 2)}{noise} is allowed")"""
# The stand-in GPU answers the gate's question and nothing else.
GATES = """\
import os
import sys
import types

count = int("CANARY_GPU" in os.environ)
cuda = types.SimpleNamespace(is_available=lambda: count > 0, device_count=lambda: count)
sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
if page.can_run("the kernel", "gpu"):
    assert os.environ["CANARY_GPU"] == "healthy", "the gated branch ran"
    print("on the GPU")"""
PROGRAM = 'if page.can_run("the tool", "canary-tool"):\n    assert total, "there is a total"'


def recorded(path, *sources):
    cells = [new_markdown_cell(OPENING), new_code_cell(PARAMETERS)]
    cells[1].metadata.tags = ["parameters"]
    cells += map(new_code_cell, [VALIDATION, *sources])
    facts = {"summary": "A canary.", "keywords": ["canary"], "questions": ["Alive?", "活着吗"]}
    record(new_notebook(cells=cells, metadata={"torchbook": facts}), path)
    return path


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    path = tmp_path_factory.mktemp("ok") / "healthy.ipynb"
    return recorded(path, CLAIM, FIGURE, ERROR, PATH, REPORT)


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("gated") / "gated.ipynb", CLAIM, GATES, PROGRAM)


def planted(page, target, fault):
    notebook = nbformat.read(page, 4)
    fault(notebook.cells)
    nbformat.write(notebook, target)
    return target


def rewrite(cell, old, new):
    def fault(cells):
        assert old in cells[cell].source
        cells[cell].source = cells[cell].source.replace(old, new)

    return fault


def append(cell, line):
    return lambda cells: cells[cell].update(source=f"{cells[cell].source}\n{line}")


def run_checks(target, folder, *flags, **environment):
    """The book's pytest set-up on other pages: failures by page, and all that was printed."""
    result = python(
        *("-m", "pytest", "-p", "conftest", "--nbval", "-p", "no:cacheprovider", target, *flags),
        f"--rootdir={target if target.is_dir() else target.parent}",
        f"--junitxml={folder / 'report.xml'}",
        cwd=ROOT,
        env={k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")} | environment,
    )
    failures = {}
    for case in ET.parse(folder / "report.xml").iter("testcase"):
        page = case.get("classname").partition(".")[0]
        texts = [part.text for part in case if part.tag in ("failure", "error")]
        failures[page] = failures.get(page, "") + "".join(texts)
    assert result.returncode == any(failures.values()), result.stdout + result.stderr
    return failures, result.stdout


OTHER_PNG = {"image/png": base64.b64encode(b"another picture").decode()}
LINT_FAULTS = {
    "no execution count": (lambda c: c[3].update(execution_count=None, outputs=[]), "not executed"),
    "shell escape": (append(3, "!exit 3"), "shell escape"),
    "bad magic": (append(3, "%no_such_magic"), "magic"),
    "magic by call": (append(3, "get_ipython().system('exit 3')"), "shell escape"),
    "changed PNG": (lambda c: c[4].outputs[0].data.update(OTHER_PNG), "not the one"),
    "unchecked figure": (rewrite(3, "assert total", "total"), "data behind its figure"),
    "raises tag": (lambda c: c[5].metadata.update(tags=["raises-exception"]), "only tags"),
    "skip comment": (append(3, "# NBVAL_SKIP"), "only tags"),
    "idle exemption": (lambda c: c[6].metadata.update(tags=["nbval-ignore-output"]), "asserts no"),
    "error by hand": (rewrite(5, 'int("x")', "raise ValueError('invalid literal')"), "by hand"),
    "equals in a comment": (rewrite(1, "a count", "count = 2"), "one `=`"),
    "derived parameter": (append(1, "double = size * 2  # stale"), "literals"),
    "unvalidated parameter": (append(1, "extra = 1  # new"), "each parameter"),
    "no parameters": (lambda c: c[1].metadata.clear(), "tag parameters"),
    "sys.exit": (append(3, "sys.exit(0)"), "exit hides"),
    "SystemExit": (append(3, "raise SystemExit"), "exit hides"),
    "mute assert": (append(3, "assert total"), "state its claim"),
    "vacuous assert": (append(3, "assert True, 'all is well'"), "checks nothing"),
    "local path": (lambda c: c[3].outputs[0].update(text=f"{ROOT}/data"), "path of this machine"),
    "warning": (lambda c: c[3].outputs.append(new_output("stream", name="stderr")), "warning"),
    "no first fix": (rewrite(0, "print(math.ceil(1.5))", ""), "needs a fix in Python"),
    "borrowed name": (rewrite(0, "1.5", "total"), "does not define total"),
    "helper in the fix": (rewrite(0, "import math", "from torchbook import page"), "helpers"),
    "early model": (append(2, "net = page.load_model(model)"), "rerun alone"),
    "dead link": (append(0, "[next](missing.ipynb)"), "does not lead to a page"),
    "dead anchor": (append(0, "[next](#The-end)"), "does not lead to a heading"),
}


@pytest.mark.parametrize("name", LINT_FAULTS)
def test_the_lint_catches(name, healthy, tmp_path):
    fault, complaint = LINT_FAULTS[name]
    assert lint(Page(healthy)) == []
    problems = lint(Page(planted(healthy, tmp_path / "canary.ipynb", fault)))
    assert complaint in "\n".join(problems)


@pytest.mark.parametrize("questions", [[], ["Alive?"], ["活着吗"]])
def test_the_lint_wants_questions_in_both_languages(questions, healthy, tmp_path):
    notebook = nbformat.read(healthy, 4)
    notebook.metadata.torchbook.questions = questions
    nbformat.write(notebook, tmp_path / "canary.ipynb")
    assert "needs questions" in "\n".join(lint(Page(tmp_path / "canary.ipynb")))


RUN_FAULTS = {
    "linted": (append(3, "!exit 3"), "fails the page lint"),
    "changed_figure": (rewrite(4, "[total]", "[total], tint=3"), "outputs differ"),
    "changed_number": (rewrite(6, "1 / 3", "1 / 4"), "outputs differ"),
    "changed_error": (rewrite(7, "1 / 5", "1 / 4"), "outputs differ"),
    "stopped_raising": (rewrite(5, '"x"', '"1"'), "nothing was raised"),
    "other_message": (rewrite(5, 'int("x")', 'float("x")'), "could not convert"),
    "other_type": (rewrite(5, "ValueError", "KeyError"), "expected KeyError"),
}


def test_pytest_fails_each_faulty_page_and_keeps_a_page_in_one_kernel(healthy, tmp_path):
    """`--dist load` would deal out cells one by one, and the healthy page would fail.

    That page prints a new path and new rounding on each run, which the comparison must look past.
    """
    (pages := tmp_path / "pages").mkdir()
    planted(healthy, pages / "healthy.ipynb", lambda cells: None)
    for name, (fault, _) in RUN_FAULTS.items():
        planted(healthy, pages / f"{name}.ipynb", fault)
    failures, _ = run_checks(pages, tmp_path, "-n", "2", "--dist", "load")
    assert failures.pop("healthy") == ""
    assert {name: RUN_FAULTS[name][1] in text for name, text in failures.items()} == dict.fromkeys(
        RUN_FAULTS, True
    )


def test_the_healthy_page_runs_under_papermill(healthy, tmp_path):
    notebook = check_page_run(healthy, {"size": 7, "fast": False, "version": "2.10"}, tmp_path)
    assert "8 2.10" in output_text(notebook)


def test_plain_papermill_stops_at_misspelt_and_ill_typed_parameters(healthy, tmp_path):
    words = "-p szie 3 -p fast false -p shape [3,4] -p version 2.10 -p size 0".split()  # noqa: SIM905
    result = python("-m", "papermill", healthy, tmp_path / "out.ipynb", *words)
    assert result.returncode == 1
    for complaint in [
        "no parameter 'szie'. Did you mean 'size'?",
        "size must be a whole number from 1 up, not 0",
        "fast must be True or False, not 'false'. It arrived as text",
        "not '[3,4]'. It arrived as text",
        "version must be text, not 2.1. With papermill, pass text as -r",
        "The parameters are: size, fast, shape, version.",
    ]:
        assert complaint in result.stderr


@pytest.mark.parametrize(
    ("line", "complaint"),
    [("open('canary.ipynb').close()", "FileNotFoundError"), ("open('a', 'w')", "caller's folder")],
)
def test_a_page_may_not_depend_on_the_folder_it_runs_in(line, complaint, healthy, tmp_path):
    canary = planted(healthy, tmp_path / "canary.ipynb", append(3, line))
    with pytest.raises(AssertionError, match=complaint):
        check_page_run(canary, {"size": 3}, tmp_path)


def test_what_was_not_run_is_listed_and_not_counted_as_passed(gated, tmp_path):
    failures, summary = run_checks(gated, tmp_path)
    assert failures == {"gated": ""}
    assert "needs a GPU: the kernel" in summary
    assert "needs the program canary-tool: the tool" in summary
    assert "2 skipped" in summary


@pytest.mark.parametrize(
    ("flag", "required", "excused"),
    [("--require-gpu", "a GPU", "the program"), ("--skip-only-gpu", "the program", "a GPU")],
)
def test_a_flag_turns_a_skip_into_a_failure(flag, required, excused, gated, tmp_path):
    (pages := tmp_path / "pages").mkdir()
    planted(gated, pages / "gated.ipynb", lambda cells: None)
    (pages / "test_skips.py").write_text(
        "import pytest\n"
        "@pytest.mark.skipif(True, reason='needs a GPU')\ndef test_gpu(): ...\n"
        "@pytest.mark.program('canary-tool')\ndef test_tool(): ...\n"
    )
    failures, summary = run_checks(pages, tmp_path, flag)
    assert f"requires it: needs {required}" in failures["gated"]
    assert summary.count(f"\nNot run, and this run requires it: needs {required}") == 2
    assert f"requires it: needs {excused}" not in summary


def test_a_gated_cell_is_compared_where_its_gate_goes_the_same_way(gated, tmp_path):
    changed = planted(gated, tmp_path / "gated.ipynb", append(4, "print('something new')"))
    assert "Unexpected output" in run_checks(changed, tmp_path)[0]["gated"]


@pytest.mark.parametrize("gpu", ["healthy", "broken"])
def test_the_same_stored_page_runs_its_gated_branch_where_it_can(gpu, gated, tmp_path):
    failures, summary = run_checks(gated, tmp_path, "--require-gpu", CANARY_GPU=gpu)
    assert "needs a GPU" not in summary
    assert "the gated branch ran" in failures["gated"] if gpu == "broken" else not failures["gated"]
