"""`--check DIR` of `torchbook export` and `torchbook quantize`."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from support import python, torchbook
from torchbook.cli import main
from torchbook.recipes.deploy.hand_over import Mismatch, require_free
from torchbook.recipes.deploy.replay import check, read_check
from torchbook.recipes.deploy.verified_export import Report
from torchbook.worker.checks import with_check

MODEL = """\
import torch

def build():
    torch.manual_seed(0)
    return torch.nn.Linear(64, 256), torch.randn(2, 64)
"""
FORMAT_1 = Path(__file__).with_name("check_format_1")


def test_an_export_with_a_range_and_its_quantised_copy(tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    words = ["net.py:build", "-o", "out/m.onnx", "--dynamic", "0:0=batch", "--range", "batch=1:16"]
    result = torchbook("export", *words, "--exporter", "legacy", "--check", "out", cwd=tmp_path)
    assert result.returncode == 0 and "The check in out has" in result.stdout, result.stderr
    names = sorted(file.name for file in (tmp_path / "out").iterdir())
    assert names == ["check.json", "check.py", "m.onnx", "probes.npz"]
    assert python("out/check.py", "out/m.onnx", cwd=tmp_path).returncode == 0
    assert [probe["name"] for probe in read_check(tmp_path / "out")[1] if probe["guard"]]

    np.savez(tmp_path / "data.npz", input=np.random.default_rng(0).normal(size=(700, 64)))
    words = ["out/m.onnx", "-o", "q.onnx", "--examples", "data.npz", "--goal", "size", "--json"]
    words += ["--min-cosine", "0.99", "--check", "a/b", "--check-samples"]
    result = torchbook("quantize", *words, cwd=tmp_path)
    assert "some of your samples" in json.loads(result.stdout)["notes"][0], result.stderr
    assert check(tmp_path / "a/b", tmp_path / "q.onnx").passed
    assert not check(tmp_path / "out", tmp_path / "q.onnx").passed


def test_a_folder_with_the_users_own_script_is_refused_before_the_export(tmp_path):
    (tmp_path / "net.py").write_text("raise SystemExit('the model was loaded')")
    (tmp_path / "check.py").write_text("mine")
    result = torchbook("export", "net.py:build", "-o", "m.onnx", "--check", ".", cwd=tmp_path)
    assert result.returncode == 2 and "is not from an earlier check" in result.stderr
    assert (tmp_path / "check.py").read_text() == "mine"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--check-samples", "needs --check"),
        ("--check m.onnx", "is the model's file"),
        ("--check c --dtype bfloat16", "NumPy has no bfloat16"),
    ],
)
def test_flags_that_do_not_fit(flags, words, capsys):
    assert main(["export", "timm:any", "-o", "m.onnx", *flags.split()]) == 2
    assert words in capsys.readouterr().err


def test_a_file_that_fails_its_own_check_is_refused(tmp_path):
    def write(folder, **options):
        raise Mismatch("It is off")

    job = {"check": tmp_path / "c", "check_samples": False, "scratch": tmp_path}
    report = with_check(Report("verified", [tmp_path / "m.onnx"]), job, lambda *_: None, write)
    assert (report.verdict, report.files, report.findings[0].cause) == ("refused", [], "It is off.")


@pytest.mark.parametrize(("operator", "passes"), [("Tanh", True), ("Softsign", False)])
def test_a_stored_check_of_format_1_opens(tmp_path, operator, passes):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        g (float[n, 3] x, float[n, 3] h) => (float[n, 3] y) {{ s = Add(x, h) y = {operator}(s) }}
    """)
    onnx.save(model, tmp_path / "m.onnx")
    assert check(FORMAT_1, tmp_path / "m.onnx").passed == passes
    require_free(FORMAT_1)
