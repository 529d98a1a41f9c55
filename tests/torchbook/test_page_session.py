"""A page in a kernel that outlives a run: old results never pass for new ones."""

import os
import uuid
from dataclasses import dataclass

import pytest
from jupyter_client.manager import start_new_kernel

from torchbook.content.catalogue import find_page, source_of

CHECK = """\
from torchbook import page
page.check_parameters(model=page.model(), rows=page.integer(1))
constant = 7"""
LOAD = """\
from torchbook.inputs.model_spec import call_function
built = call_function(model) if model else lambda: "ours"
result = built()"""
PAGE = {"check": CHECK, "load": LOAD, "derive": "label = result.upper()", "show": "print(label)"}


@dataclass
class Reply:
    error: str
    text: str
    outputs: list


class Lab:
    """Sends cells as JupyterLab does, and goes on after an error, as a late cell would."""

    def __init__(self, client):
        self.client = client

    def send(self, code, **metadata):
        content = {"code": code, "silent": False, "stop_on_error": False}
        request = self.client.session.msg("execute_request", content, metadata=metadata)
        self.client.shell_channel.send(request)
        outputs = []
        while (message := self.client.get_iopub_msg(timeout=120)) and (
            message["parent_header"].get("msg_id") != request["msg_id"]
            or message["content"].get("execution_state") != "idle"
        ):
            outputs.append(message["content"])
        error = " ".join(line for one in outputs for line in one.get("traceback", ()))
        return Reply(
            " ".join(error.split()), "".join(one.get("text", "") for one in outputs), outputs
        )

    def parameters(self, code):
        return self.send(code, cellId="0000000a", tags=["parameters"])

    def cell(self, name):
        return self.send(PAGE[name], cellId=f"{list(PAGE).index(name):08x}")

    def own(self, code):
        return self.send(code, cellId=str(uuid.uuid4()))

    def run_all(self, code):
        return [self.parameters(code), *map(self.cell, PAGE)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("pages")
    (root / "modules").mkdir()
    (root / "index.ipynb").touch()
    (root / "first.py").write_text("def build(): return lambda: 'first'")
    (root / "second.py").write_text("def build(): return lambda: 'second'")
    return root


def kernel_in(root):
    manager, client = start_new_kernel(
        cwd=root / "modules", env=os.environ | {"JPY_SESSION_NAME": "page.ipynb"}
    )
    yield Lab(client)
    client.stop_channels()
    manager.shutdown_kernel(now=True)


kernel = pytest.fixture(scope="module")(kernel_in)
new_kernel = pytest.fixture(name="new_kernel")(kernel_in)


@pytest.fixture
def lab(kernel):
    """After one Run All."""
    replies = kernel.run_all('model = "first.py:build"\nrows = 1')
    assert [reply.error for reply in replies] == [""] * 5 and replies[-1].text == "FIRST\n"
    return kernel


def scrolls(replies):
    return ["application/javascript" in str(reply.outputs) for reply in replies]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("model = second.py:build\nrows = 1", "SyntaxError"),
        ("model = second\nrows = 1", "NameError"),
        ('modle = "second.py:build"\nrows = 1', "no parameter 'modle'. Did you mean 'model'?"),
        ('model = "first.py:build"\nrows = 1\nrow = 2', "no parameter 'row'"),
        ("rows = 1", "model is not set"),
        ('model = "absent.py:build"\nrows = 1', "absent.py"),
        ('model = "first.py:build"\nrows = 0', "rows must be"),
    ],
)
def test_no_cell_of_the_page_runs_until_its_parameters_are_right(lab, source, cause):
    replies = lab.run_all(source)
    for reply in replies[1:]:
        assert cause in reply.error and "FIRST" not in reply.text
    first = next(n for n, reply in enumerate(replies) if reply.error)
    assert scrolls(replies) == [n == first for n in range(5)]
    assert lab.own("print(constant + 1)").text == "8\n"
    mended = 'name = "second"\nmodel = f"{name}.py:build"\nrows = 1'
    assert lab.run_all(mended)[-1].text == "SECOND\n"


def test_the_parameters_and_the_cells_that_use_them_are_enough(lab):
    assert not lab.parameters('model = "second.py:build"\nrows = 1').error
    assert lab.own("print(call_function(model)())").text == "second\n"
    for stale in (lab.cell("show"), lab.cell("derive"), lab.own("print(result)")):
        assert "model has been set again" in stale.error and "Run All" in stale.error
    assert [lab.cell(name).text for name in ("load", "derive", "show")][-1] == "SECOND\n"


def test_a_parameter_may_be_set_in_a_cell_of_the_readers_own(lab):
    assert not lab.own('mine = label\nmodel = "second.py:build"').error
    assert "model has been set again" in lab.cell("show").error
    assert [lab.cell(name).text for name in ("load", "derive", "show")][-1] == "SECOND\n"
    assert lab.own("1 / 0").error and lab.own("print(mine)").text == "FIRST\n"
    assert lab.cell("show").text == "SECOND\n", "the reader's own error holds nothing"
    assert not lab.own("model = object()").error
    assert "not a value of type object" in lab.cell("load").error


def test_a_model_that_fails_gets_a_short_message_and_leaves_no_old_result(lab, root):
    (root / "edited.py").write_text("def build(): return lambda: 'before'")
    assert lab.run_all('model = "edited.py:build"\nrows = 1')[-1].text == "BEFORE\n"
    (root / "deep.py").write_text("def f():\n    raise KeyError('<b>' + 'long ' * 999)")
    (root / "edited.py").write_text("from deep import f\ndef build(): return f")
    failed, *later = (lab.cell(name) for name in ("load", "derive", "show"))
    assert "edited.py:build" in failed.error and "deep.py, line 2" in failed.error
    assert "KeyError: '<b>long" in failed.error and len(failed.error) < 900
    assert "Traceback" in str(failed.outputs) and "&lt;b&gt;" in str(failed.outputs)
    assert scrolls([failed, *later]) == [True, False, False]
    assert all("failed with KeyError" in reply.error for reply in later)
    assert lab.own("print(built.__name__)").text == "f\n", "what it did make can be looked at"


def test_a_real_page_is_known_in_a_client_that_sends_no_ids(new_kernel):
    lab = new_kernel
    parameters, check = (source_of(c) for c in find_page("masked_select").cells("code")[:2])
    name = parameters.split()[0]
    misspelt = f"{name}s{parameters.removeprefix(name)}"
    assert not lab.send(f"{parameters}\n{name}s = 2").error
    assert f"no parameter '{name}s'" in lab.send(check).error, "on the first run"
    for source, cause in [(misspelt, "no parameter"), (f"{parameters}\n(", "SyntaxError")]:
        assert [lab.send(cell).error for cell in (parameters, check)] == ["", ""]
        lab.send(source)
        assert cause in lab.send(check).error
        assert "NotRun" in lab.send(source_of(find_page("masked_select").cells("code")[2])).error
        assert lab.send("print('mine')").text == "mine\n"
