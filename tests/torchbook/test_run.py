import json
import os
import re
import signal
import subprocess
import sys
import time

import nbformat
import psutil
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from support import output_text, read_notebook, torchbook
from torchbook.cli import main
from torchbook.errors import UsageError
from torchbook.lab.stored import KERNEL
from torchbook.running.run_parameters import read_parameter_file, typed_parameters

DEFAULTS = {"size": 1, "rate": 0.5, "fast": True, "shape": [1, 2], "name": "a"}


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("size", "-3", -3),
        ("rate", "1e-3", 0.001),
        ("rate", "2", 2.0),
        ("fast", "false", False),
        ("shape", "[3,4]", [3, 4]),
        ("shape", "3, 4", [3, 4]),
        ("name", "2.10", "2.10"),
        ("name", "no", "no"),
    ],
)
def test_values_take_the_type_of_the_default(name, text, value):
    (typed,) = typed_parameters([(name, text)], DEFAULTS).values()
    assert (typed, type(typed)) == (value, type(value))


@pytest.mark.parametrize(
    ("name", "value"),
    [("size", "2.5"), ("size", ["1"]), ("fast", "maybe"), ("shape", "[a]"), ("shape", "[1, {")],
)
def test_an_ill_typed_value_names_the_valid_parameters(name, value):
    with pytest.raises(UsageError, match=rf"(?s){name} must be.*size=1, rate=0.5"):
        typed_parameters([(name, value)], DEFAULTS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "# mine\r\nname: 图 2.10\r\nrate: 1e-3\r\nfast: False\r\nshape:\r\n- 3\r\n- 4\r\n",
        '{\n\t"name": "图 2.10", "rate": 1e-3,\n\t"fast": false, "shape": [3, 4]\n}',
    ],
)
def test_parameter_files_as_people_save_them(text, encoding, tmp_path):
    (tmp_path / "p").write_bytes(text.encode(encoding))
    values = typed_parameters(read_parameter_file(tmp_path / "p").items(), DEFAULTS)
    assert values == {"name": "图 2.10", "rate": 0.001, "fast": False, "shape": [3, 4]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"size: 1\nshape: [1", "line 2"),
        (b"size = 1", "name: value"),
        (b"size: 1\nsize: 2", "more than once"),
        ("name: 我的".encode("gbk"), "save it as UTF-8"),
        (b'{"name": null}', "'name' a null"),
        (b"shape: [1, null]", "'shape' a null"),
        (b"\0\1", "control characters"),
        pytest.param(b"#" * 1_000_001, "1 MB", id="large"),
    ],
)
def test_a_bad_parameter_file_names_the_cause(content, message, tmp_path):
    (tmp_path / "p").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_parameter_file(tmp_path / "p")


@pytest.mark.parametrize("escaped", [True, False])
def test_a_json_file_is_read_as_json_reads_it(escaped, tmp_path):
    given = {"name": "😀 图/\\ \t \x7f \x85 \u2028 end"}
    (tmp_path / "p").write_text(json.dumps(given, ensure_ascii=escaped, indent="\t"), "utf-8")
    assert typed_parameters(read_parameter_file(tmp_path / "p").items(), DEFAULTS) == given
    with pytest.raises(UsageError, match="name must be text"):
        typed_parameters([("name", "half of one: \ud83d")], DEFAULTS)


def test_null_in_quotes_is_text(tmp_path):
    (tmp_path / "p").write_text('{"name": "null"}')
    assert read_parameter_file(tmp_path / "p") == {"name": "null"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-p", "rowz", "3"], "Did you mean 'rows'?\nParameters and their defaults: batch_size=8"),
        (["-p", "rows", "-1e3"], "rows must be a whole number, not '-1e3'"),
        (["-f", "missing.yaml"], "missing.yaml: No such file"),
        (["-o", "out.html"], "ends in .ipynb"),
        (["-o", "mine.ipynb"], "not the unedited output"),
        (["-o", "mine.ipynb/out.ipynb"], "mine.ipynb"),
    ],
)
def test_bad_usage_stops_before_the_run(words, message, tmp_path):
    (tmp_path / "mine.ipynb").write_text("{}")
    result = torchbook("run", "masked_select", *words, cwd=tmp_path)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("mine.ipynb", "{}")]


def test_a_real_page_runs_with_progress_into_html_that_loads_nothing(tmp_path):
    (tmp_path / "p.yaml").write_text("rows: 9\nbatch_size: 2")
    # A user's own `python3` kernel must not be the one that runs the page.
    (kernel := tmp_path / "jupyter" / "kernels" / "python3").mkdir(parents=True)
    (kernel / "kernel.json").write_text(json.dumps({**KERNEL, "argv": ["false"]}))
    words = ["-f", "p.yaml", "-p", "batch_size", "3", "-o", "{结果} 1/out.ipynb", "--html"]
    env = os.environ | {"JUPYTER_PATH": str(tmp_path / "jupyter")}
    result = torchbook("run", "masked_select", *words, cwd=tmp_path, env=env)
    assert result.returncode == 0, result.stderr
    assert re.fullmatch(r"(\[ *\d+/\d+\] .+\n)+", result.stderr)
    notebook, html = (tmp_path / line for line in result.stdout.splitlines())
    assert "(3, 9, 4) ->" in output_text(read_notebook(notebook))
    markup = html.read_text("utf-8")
    loaded = re.findall(r"""(?:\ssrc=|<link[^>]*href=|url\(|@import)\s*["']?(.{5})""", markup)
    assert set(loaded) == {"data:"}
    assert "<script" not in markup and '.ipynb"' not in markup


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """A book of one page, whose second section runs the statement in its parameter `then`."""
    stale = [new_output("stream", text="from the stored page")]
    cells = [
        new_markdown_cell("# Toy"),
        new_code_cell('name = "a"\nsize = 1\nthen = "pass"', metadata={"tags": ["parameters"]}),
        new_code_cell(
            "from torchbook import page\n"
            "page.check_parameters(name=page.text(), size=page.integer(1), then=page.text())\n"
            "page.show_table(['name'], [[name]])\n"
            "ready = page.can_run('the extra', 'no-such-program')"
        ),
        new_markdown_cell("## Second"),
        new_code_cell("exec(then)"),
        new_code_cell("print('the end')", outputs=stale),
    ]
    (tmp_path / "book" / "tensors").mkdir(parents=True)
    notebook = new_notebook(cells=cells, metadata={"kernelspec": KERNEL, "torchbook": {}})
    nbformat.write(notebook, tmp_path / "book" / "tensors" / "toy.ipynb")
    monkeypatch.setattr("torchbook.content.catalogue.NOTEBOOKS", tmp_path / "book")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "toy.out.ipynb"


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("assert False, 'the claim'", "AssertionError: the claim"),
        ("import os; os._exit(1)", "the kernel died"),
        ("import sys; sys.exit(0)", "SystemExit"),
    ],
)
def test_a_failed_run_keeps_its_notebook_and_names_the_cell(statement, cause, toy, capsys):
    assert main(["run", "toy", "-p", "then", statement, "--html"]) == 1
    error = capsys.readouterr().err
    assert 'cell 4, under "Second"' in error and cause in error
    shown = output_text(read_notebook(toy))
    assert "name\na" in shown and "stored page" not in shown
    assert toy.with_suffix(".html").exists()


def test_a_value_out_of_range_is_bad_usage(toy, capsys):
    assert main(["run", "toy", "-p", "size", "0"]) == 2
    assert "from 1 up, not 0. The parameters are: name, size, then" in capsys.readouterr().err


def test_text_stays_text_and_edited_outputs_are_kept(toy, capsys):
    text = '"; raise SystemExit #<script>alert(1)</script> {x} $a$ \\n 名字'
    assert main(["run", "toy", "-p", "name", text, "--html"]) == 0
    assert "Not run: the extra (needs the program no-such-program)" in capsys.readouterr().err
    assert text in output_text(read_notebook(toy))
    html = toy.with_suffix(".html")
    assert "<script" not in html.read_text("utf-8")

    assert main(["run", "toy", "--html"]) == 0
    assert text not in output_text(read_notebook(toy)), "an unedited output is replaced"
    html.write_text(html.read_text("utf-8").replace("Toy", "Mine"), "utf-8")
    assert main(["run", "toy", "--html", "-o", str(toy)]) == 2
    toy.write_text(edited := toy.read_text().replace("# Toy", "# Mine"))
    assert main(["run", "toy"]) == 0
    assert toy.read_text() == edited and toy.with_name("toy-2.out.ipynb").exists()


AS_IN_A_TERMINAL = (
    "import pathlib, signal, sys, torchbook.content.catalogue as c, torchbook.cli;"
    # A suite that runs as a background job would pass on an ignored SIGINT or SIGHUP.
    "signal.signal(signal.SIGINT, signal.default_int_handler);"
    "signal.signal(signal.SIGHUP, signal.SIG_DFL);"
    "c.NOTEBOOKS = pathlib.Path('book').resolve(); sys.exit(torchbook.cli.main())"
)
SLEEPING_RUN = [sys.executable, "-c", AS_IN_A_TERMINAL, "run", "toy"]
SLEEPING_RUN += ["-p", "then", "import time; time.sleep(90)"]


def test_a_run_whose_terminal_is_closed_keeps_its_notebook(toy):
    terminal, line = os.openpty()
    with subprocess.Popen([*SLEEPING_RUN, "--html"], stdout=line, stderr=line) as run:
        os.close(line)
        with os.fdopen(terminal, "rb") as screen:
            assert any(b"Second" in shown for shown in screen)
        kernels = psutil.Process(run.pid).children(recursive=True)
        for _ in ("from the system", "from the shell"):
            run.send_signal(signal.SIGHUP)
            time.sleep(0.05)
        run.wait(60)
    assert kernels and not psutil.wait_procs(kernels, timeout=30)[1]
    assert "name\na" in output_text(read_notebook(toy)) and toy.with_suffix(".html").exists()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_run_keeps_its_notebook_and_leaves_no_kernel(stop, toy):
    with subprocess.Popen(SLEEPING_RUN, stderr=subprocess.PIPE) as run:
        assert any(b"Second" in line for line in run.stderr)
        kernels = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(stop)
        error = run.communicate(timeout=60)[1].decode()
    assert run.returncode == 1 and "cell 4" in error and "Traceback" not in error, error
    assert kernels and not psutil.wait_procs(kernels, timeout=30)[1]
    assert "name\na" in output_text(read_notebook(toy))


def test_a_long_error_of_the_readers_model_is_cut_short_and_keeps_its_line(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\nclass Net(torch.nn.Linear):\n"
        "    def parameters(self): raise KeyError('long ' * 999)\n"
        "def build(): return Net(1, 1), torch.ones(1)"
    )
    result = torchbook("run", "gpu_memory", "-p", "model", "net.py:build", cwd=tmp_path)
    message = result.stderr.partition("stopped in")[2]
    assert result.returncode == 1 and len(message) < 800
    assert message.count("KeyError: 'long") == 1 and "net.py, line 3" in message
