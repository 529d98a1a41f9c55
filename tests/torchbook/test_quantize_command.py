"""`torchbook quantize`."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from support import python, torchbook
from tiny_models import save_bert, save_llama, save_t5
from torchbook.inputs.model_spec import load_pretrained
from torchbook.recipes.deploy.kv_cache import encode, generate
from torchbook.recipes.deploy.replay import start_session
from torchbook.worker.budgets import are_classes

FIELDS = {"verdict", "files", "size_ratio", "speedup", "score", "kept_float", "findings"}


def words(count):
    random = np.random.default_rng(0)
    return ["".join(random.choice([*"abcdefg  "], random.integers(9, 30))) for _ in range(count)]


def test_a_model_by_name_with_a_text_file(tmp_path):
    save_bert(tmp_path / "bert")
    (tmp_path / "my text.txt").write_text("\r\n".join(words(900)), "utf-16")
    command = ["hf:bert", "-o", "out/q.onnx", "--examples", "my text.txt", "--goal", "size"]
    result = torchbook("quantize", *command, "--json", cwd=tmp_path)
    report = json.loads(result.stdout)
    assert (result.returncode, report["files"]) == (0, ["out/q.onnx"]), result.stderr
    assert set(report) >= FIELDS and report["score"] > 0.99 and report["size_ratio"] < 0.9
    assert "the budget is cosine of at least 0.99" in result.stderr
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["q.onnx"]


def test_a_decoder_is_exported_compared_and_quantised_with_its_cache(tmp_path):
    save_llama(tmp_path / "llama")
    assert (
        torchbook("export", "hf:llama", "-o", "out", "--check", "c", cwd=tmp_path).returncode == 0
    )
    assert python("c/check.py", "out", cwd=tmp_path).returncode == 0
    assert (tmp_path / "out" / "config.json").is_file()
    tokens = np.random.default_rng(0).integers(200, size=(240, 12))
    np.savez(
        tmp_path / "data.npz", input_ids=tokens, attention_mask=np.ones_like(tokens), label=tokens
    )
    command = ["out/model.onnx", "-o", "q.onnx", "--examples", "data.npz", "--goal", "size"]
    result = torchbook("quantize", *command, "--min-agreement", "0.9", "--check", "q", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert [python(f"{c}/check.py", "q.onnx", cwd=tmp_path).returncode for c in "qc"] == [0, 1]
    result = torchbook("compare", "hf:llama", "q.onnx", "--examples", "data.npz", cwd=tmp_path)
    assert (result.returncode, "the logits differ" in result.stdout) == (1, True), result.stderr
    assert "Note: The folder has no tokenizer" in result.stdout and "add --budget" in result.stdout
    compare = ["compare", "out", "q.onnx", "--examples", "data.npz", "--json"]
    result = torchbook(*compare, "--max-perplexity-rise", "0.1", "--max-kl", "0.1", cwd=tmp_path)
    report = json.loads(result.stdout)
    assert (result.returncode, report["verdict"], report["samples"]) == (0, "same", 240)
    assert report["before"] == pytest.approx(report["after"], rel=0.01)


def test_an_encoder_decoder_becomes_a_folder_that_generates_the_same(tmp_path):
    save_t5(tmp_path / "t5")
    tokens = np.random.default_rng(0).integers(2, 60, size=(160, 7))
    np.savez(tmp_path / "data.npz", input_ids=tokens, attention_mask=np.ones_like(tokens))
    command = ["hf:t5", "-o", "out", "--examples", "data.npz", "--goal", "size", "--json"]
    result = torchbook(
        "quantize", *command, "--max-kl", "0.1", "--max-perplexity-rise", "0.1", cwd=tmp_path
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads(result.stdout)["size_ratio"] < 0.9 and (tmp_path / "out/config.json").exists()
    names = "encoder_model.onnx", "decoder_model_merged.onnx"
    encoder, decoder = (start_session(tmp_path / "out" / name) for name in names)
    inputs = {"input_ids": tokens[:20], "attention_mask": np.ones_like(tokens[:20])}
    new = generate(decoder, np.zeros((20, 1)), max_new_tokens=4, encoded=encode(encoder, inputs))
    model = load_pretrained(f"hf:{tmp_path / 't5'}").model
    options = {"min_new_tokens": 4, "max_new_tokens": 4}
    assert (model.generate(torch.tensor(tokens[:20]), **options)[:, 1:].numpy() == new).mean() > 0.8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-o", "m.onnx"], "is the float file itself"),
        (["-o", "q.bin"], "ends in .onnx"),
        (["-o", "q.onnx", "--max-drop", "0.1"], "go together"),
        (["-o", "q.onnx", "--max-kl", "0.1", "--min-cosine", "0.9"], "--max-kl goes only with"),
        (["-o", "q.onnx", "--min-cosine", "99"], "between 0 and 1"),
    ],
)
def test_bad_usage_is_named_and_loses_nothing(tmp_path, flags, message):
    (tmp_path / "m.onnx").write_text("mine")
    result = torchbook("quantize", "m.onnx", "--examples", "data.npz", *flags, cwd=tmp_path)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_a_model_by_name_says_whether_its_outputs_are_classes():
    timm = pytest.importorskip("timm")
    heads = [timm.create_model("test_resnet", num_classes=count) for count in (10, 0)]
    problems = ["single_label_classification", "multi_label_classification", "regression", None]
    heads += [SimpleNamespace(config=SimpleNamespace(problem_type=one)) for one in problems]
    assert list(map(are_classes, heads)) == [True, None, True, False, False, None]
