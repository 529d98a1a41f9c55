import json
import signal
import subprocess
import sys
import time

import psutil
import pytest

from support import torchbook
from torchbook.cli import main
from torchbook.inputs.model_spec import InputError, call_spec

MODELS = """\
import ctypes, os, pathlib, subprocess, sys, time
import torch

print("noise from the user's file")

class Net(torch.nn.Module):
    def __init__(self, hook=lambda x: x):
        super().__init__()
        self.linear, self.hook = torch.nn.Linear(3, 2), hook

    def forward(self, x):
        return self.hook(self.linear(x))

def healthy():
    return Net(), {"x": torch.randn(2, 3)}, {"x": torch.randn(40, 3)}

def branchy():
    return Net(lambda y: y if y.detach().numpy().sum() > 0 else -y), torch.randn(2, 3)

def crashes_dynamo():
    return Net(lambda y: os.abort() if torch.compiler.is_exporting() else y), torch.randn(2, 3)

def spoilt_by_a_stall(spoilt=[]):
    def hook(y):
        while torch.compiler.is_exporting():
            spoilt[:] = [True]
            time.sleep(0.01)
        assert not (spoilt and torch.jit.is_tracing())
        return y
    return Net(hook), torch.randn(2, 3)

def fills_the_disk():
    def hook(y):
        if torch.jit.is_tracing():
            raise OSError(28, os.strerror(28))
        return y
    return Net(hook), torch.randn(2, 3)

def stuck_in_c():
    def hook(y):
        if torch.jit.is_tracing():
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            pathlib.Path("started").write_text(f"{os.getpid()} {child.pid}")
            ctypes.CDLL(None).sleep(600)
        return y
    return Net(hook), torch.randn(2, 3)
"""


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "my 项目").mkdir()
    (folder / "net.py").write_text(MODELS)
    (folder / "out.onnx").write_text("older")
    return folder


def export(project, function, *flags):
    return torchbook("export", f"net.py:{function}", "-o", "out.onnx", *flags, cwd=project)


def strays(project):
    return {p.name for p in project.iterdir()} - {"net.py", "out.onnx", "__pycache__", "started"}


def test_json_is_alone_on_standard_output(project):
    result = export(project, "healthy", "--dynamic", "x:0=batch", "--range", "batch=1:64", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["verdict"], report["files"]) == (0, "verified", ["out.onnx"])
    assert report["conditions"] == ["batch must be at most 64"]
    assert {
        "sizes": {"batch": 40},
        "values": "example 2",
        "result": "matched",
        "note": "",
    } in report["probes"]
    assert "noise from" in result.stderr and "exporting with the dynamo exporter" in result.stderr
    assert str(project).encode() not in (project / "out.onnx").read_bytes()
    assert not strays(project)


def test_restricted_is_status_3(project):
    result = export(project, "crashes_dynamo", "--dynamic", "0:1=features", "--exporter", "legacy")
    assert result.returncode == 3
    assert "The file checks that features must be 3." in result.stdout


def test_a_refusal_names_the_line_and_keeps_the_older_file(project):
    result = export(project, "branchy", "--json", "--exporter", "legacy")
    (finding,) = json.loads(result.stdout)["findings"]
    assert list(finding) == ["id", "module", "file", "line", "cause", "fix", "topic"]
    assert (result.returncode, finding["file"], finding["line"]) == (1, str(project / "net.py"), 18)
    assert (project / "out.onnx").read_text() == "older" and not strays(project)


def test_an_exporter_that_kills_the_worker_gives_way_to_the_other(project):
    result = export(project, "crashes_dynamo")
    assert result.returncode == 0 and "Repair: used the legacy exporter" in result.stdout
    assert "died of SIGABRT with the dynamo exporter" in result.stderr


def test_after_a_stall_the_other_exporter_gets_a_clean_process(project):
    result = export(project, "spoilt_by_a_stall", "--time-limit", "8")
    assert result.returncode == 0 and "Repair: used the legacy exporter" in result.stdout


def test_a_full_disk_is_no_fault_of_the_models(project):
    result = export(project, "fills_the_disk", "--exporter", "legacy")
    assert (result.returncode, result.stdout) == (2, "")
    assert "out.onnx cannot be written: No space left on device." in result.stderr
    assert (project / "out.onnx").read_text() == "older" and not strays(project)


def test_a_link_stays_and_what_a_killed_run_left_beside_its_target_goes(project, tmp_path):
    real = (project / "out.onnx").rename(tmp_path / "real.onnx")
    (project / "out.onnx").symlink_to(real)
    killed = "from torchbook.worker.staging import *; import os; held = staging(Path()); "
    subprocess.run([sys.executable, "-c", killed + "held.__enter__(); os._exit(0)"], cwd=tmp_path)
    assert list(tmp_path.glob(".*"))
    assert export(project, "crashes_dynamo", "--exporter", "legacy").stdout.startswith(
        "Verified: out"
    )
    assert (project / "out.onnx").is_symlink() and b"pytorch" in real.read_bytes()
    assert {*tmp_path.iterdir()} == {project, real} and not strays(project)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("net, numpy.ones(2)", "example 1 is of type numpy.ndarray, which torch.as_tensor"),
        ("net, torch.ones(2), 3", r"example 2 is of type int\."),
        ("torch.ones(2), net", "first value is of type torch.Tensor, and no torch.nn.Module"),
        ("net", "the model without an example"),
        ("None", "a value of type NoneType"),
    ],
)
def test_what_is_wrong_with_a_functions_result_is_told(returned, message, tmp_path):
    text = f"import numpy, torch\nnet = torch.nn.ReLU()\ndef build(): return {returned}"
    (file := tmp_path / "returns.py").write_text(text)
    with pytest.raises(InputError, match=message):
        call_spec(f"{file}:build")


def survivors(project):
    def running(pid):
        try:
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(running, (project / "started").read_text().split())):
        if time.monotonic() > deadline:
            return True
        time.sleep(0.1)
    return False


def test_a_worker_that_is_stuck_in_c_is_killed(project, monkeypatch, capsys):
    monkeypatch.chdir(project)
    monkeypatch.setattr("torchbook.worker.supervisor.GRACE_SECONDS", 2)
    flags = ["--exporter", "legacy", "--time-limit", "6"]
    assert main(["export", "net.py:stuck_in_c", "-o", "out.onnx", *flags]) == 1
    assert "no sign of life for 8 s with the legacy exporter" in capsys.readouterr().out
    assert not survivors(project) and not strays(project)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_stopping_the_command_leaves_nothing_behind(stop, project):
    words = [
        "-m",
        "torchbook",
        "export",
        "net.py:stuck_in_c",
        "-o",
        "out.onnx",
        "--exporter",
        "legacy",
    ]
    with subprocess.Popen([sys.executable, *words], cwd=project) as command:
        while not ((project / "started").exists() and (project / "started").read_text()):
            assert command.poll() is None
            time.sleep(0.1)
        command.send_signal(stop)
    assert not survivors(project) and not strays(project)
    assert (project / "out.onnx").read_text() == "older"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["net.py"], "FILE.py:FUNC"),
        (["other.py:build"], "does not exist"),
        (["net.py:healthy", "-o", "net.py"], "ends in .onnx"),
        (["net.py:healthy", "--dynamic", "x:batch"], "INPUT:AXIS=NAME"),
        (["net.py:healthy", "--dynamic", "x:0=a,0=b"], "two names"),
        (["net.py:healthy", "--range", "batch=4"], "NAME=MIN:MAX"),
        (["net.py:healthy", "--dynamic", "y:0=batch"], "no tensor input 'y'; it has x"),
    ],
)
def test_bad_usage_is_one_line_and_status_2(words, message, project):
    result = torchbook("export", "-o", "out.onnx", *words, cwd=project)
    assert result.returncode == 2 and message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr and not strays(project)


STATEFUL = """
import sys, torch

class Net(torch.nn.Module):
    def forward(self, x, hidden):
        if x.dim() == 1:
            sys.exit("flat")
        return {"y": x + hidden, "new": (x + hidden).tanh()}

def build():
    return Net(), (torch.rand(2, 3), torch.rand(2, 3))

def quits():
    return Net(), (torch.rand(5), torch.rand(5))
"""


def test_auto_axes_and_a_state_on_the_command_line_and_old_weights_go(tmp_path):
    (tmp_path / "net.py").write_text(STATEFUL)
    ours, shared = "m.onnx.0123abcd.data", "m.onnx.89abcdef.data"
    files = {
        "m.onnx": ours + shared,
        "backup.onnx": shared,
        ours: "",
        shared: "",
        "m.onnx.data": "",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    flags = ["--dynamic", "auto", "--state", "new=hidden", "--exporter", "legacy", "--json"]
    result = torchbook("export", "net.py:build", "-o", "m.onnx", *flags, cwd=tmp_path)
    report = json.loads(result.stdout)
    assert report["flags"] == [f"--dynamic {name}:0=batch,1=length" for name in ("x", "hidden")]
    assert (report["verdict"], report["probes"][-1]["values"][:9]) == ("verified", "150 calls")
    assert [name for name in files if not (tmp_path / name).exists()] == [ours]


def test_a_model_that_exits_is_named_and_gets_no_advice_about_memory(tmp_path):
    (tmp_path / "net.py").write_text(STATEFUL)
    result = torchbook("export", "net.py:quits", "-o", "m.onnx", cwd=tmp_path)
    assert result.returncode == 2 and "net.py:7: SystemExit('flat')" in result.stderr


def test_the_file_goes_where_it_was_asked_for_though_the_model_changes_folders(tmp_path):
    (tmp_path / "weights").mkdir()
    lines = ["import os, torch", "def build():", "    os.chdir('weights')"]
    lines.append("    return torch.nn.Linear(3, 2), torch.rand(2, 3)")
    (tmp_path / "net.py").write_text("\n".join(lines))
    flags = ["-o", "m.onnx", "--check", "check", "--exporter", "legacy"]
    assert torchbook("export", "net.py:build", *flags, cwd=tmp_path).returncode == 0
    assert (tmp_path / "m.onnx").is_file() and (tmp_path / "check" / "check.py").is_file()
    assert not any((tmp_path / "weights").iterdir())
