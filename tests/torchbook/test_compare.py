import json

import numpy as np
import pytest
import torch

from support import torchbook
from tiny_models import save_bert
from torchbook.inputs.example_data import load_examples
from torchbook.inputs.model_spec import InputError

MODELS = """\
import torch

class Net(torch.nn.Module):
    def __init__(self, slope):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.slope = torch.nn.Linear(3, 2), slope

    def forward(self, x):
        y = self.linear(x)
        return {"scores": torch.nn.functional.leaky_relu(y, self.slope)}

def before():
    return Net(0.1), torch.randn(2, 3)

def after():
    return Net(0.11), torch.randn(2, 3)

class Counting(Net):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x if self.calls < 1000 else -x)

def counting():
    return Counting(0.1), torch.randn(2, 3)

def batches():
    yield from torch.ones(3, 2, 3)

def nothing():
    return []

if __name__ == "__main__":
    model, x = before()
    torch.onnx.export(model, (x,), "their 模型.onnx", input_names=["pixels"], dynamo=False)
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    (folder / "net.py").write_text(MODELS)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(MODELS, {"__name__": "__main__"})
    np.savez(
        folder / "data.npz", label=np.arange(5), pixels=np.random.default_rng(0).normal(size=(5, 3))
    )
    return folder


def test_a_model_equals_its_file_on_the_users_data(project):
    words = ["net.py:before", "their 模型.onnx", "--examples", "data.npz", "--json"]
    result = torchbook("compare", *words, cwd=project)
    report = json.loads(result.stdout)
    assert (result.returncode, report["verdict"], report["findings"]) == (0, "same", [])
    (output,) = report["outputs"]
    assert output["name"] == "scores" and output["error"] <= output["bound"]
    assert output["max_abs"] < 1e-5 and output["max_rel"] < 1e-5 and output["cosine"] > 0.9999


def test_a_difference_is_status_1_with_the_line(project):
    result = torchbook("compare", "their 模型.onnx", "net.py:after", cwd=project)
    assert result.returncode == 1 and result.stdout.startswith("Different")
    assert "net.py:11: return" in result.stdout and "differs is leaky_relu" in result.stdout


def test_a_file_that_is_no_model_is_status_2_and_no_verdict(project):
    result = torchbook("compare", "data.npz", "their 模型.onnx", cwd=project)
    assert (result.returncode, result.stdout) == (2, "") and "data.npz" in result.stderr


def test_arrays_are_cut_to_a_fixed_batch_and_no_sample_is_left_out(project):
    batches = load_examples(str(project / "data.npz"), [(2, 3)])
    whole = np.load(project / "data.npz")["pixels"]
    assert [one["pixels"].tolist() for one in batches] == [
        whole[at : at + 2].tolist() for at in (0, 2, 3)
    ]
    assert torch.equal(
        torch.stack(load_examples(f"{project}/net.py:batches", [])), torch.ones(3, 2, 3)
    )


def test_bad_data_names_its_cause(project):
    np.savez(project / "uneven.npz", a=np.ones(3), b=np.ones(4))
    (project / "text.npz").write_text("1,2,3")
    causes = {
        "uneven.npz": "equally many samples",
        "text.npz": "cannot be read",
        "net.py:nothing": "must yield examples",
        "net.py": "FILE.npz, a table of numbers or FILE.py:FUNC",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            load_examples(str(project / name), [])


def test_a_model_by_name_equals_a_file_of_fixed_sizes(tmp_path):
    save_bert(tmp_path / "bert")
    assert not torchbook(
        "export", "hf:bert", "-o", "out", "--dynamic", "none", cwd=tmp_path
    ).returncode
    result = torchbook("compare", "hf:bert", "out", cwd=tmp_path)
    assert (result.returncode, result.stdout[:4]) == (0, "Same"), result.stdout + result.stderr


def test_a_model_that_remembers_is_not_the_same_as_a_file(project):
    result = torchbook("compare", "net.py:counting", "their 模型.onnx", "--json", cwd=project)
    assert result.returncode == 1, result.stderr
    assert [one["id"] for one in json.loads(result.stdout)["findings"]] == ["export-stateful"]
