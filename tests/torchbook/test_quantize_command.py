"""`torchbook quantize`, and DATA as people have it."""

import json
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from support import torchbook
from tiny_models import save_bert, save_llama
from torchbook.inputs.example_data import stream_examples
from torchbook.inputs.model_spec import InputError

FIELDS = {"verdict", "files", "size_ratio", "speedup", "score", "kept_float", "findings"}


def words(count):
    random = np.random.default_rng(0)
    return ["".join(random.choice([*"abcdefg  "], random.integers(9, 30))) for _ in range(count)]


def test_a_model_by_name_with_a_text_file(tmp_path):
    save_bert(tmp_path / "bert")
    (tmp_path / "my text.txt").write_text("\r\n".join(words(90)), "utf-16")
    command = ["hf:bert", "-o", "out/q.onnx", "--examples", "my text.txt", "--goal", "size"]
    result = torchbook("quantize", *command, "--json", cwd=tmp_path)
    report = json.loads(result.stdout)
    assert (result.returncode, report["files"]) == (0, ["out/q.onnx"]), result.stderr
    assert set(report) >= FIELDS and report["score"] > 0.99 and report["size_ratio"] < 0.9
    assert "the budget is cosine of at least 0.99" in result.stderr
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["q.onnx"]


def test_a_decoder_is_exported_compared_and_quantised_with_its_cache(tmp_path):
    save_llama(tmp_path / "llama")
    assert torchbook("export", "hf:llama", "-o", "out", cwd=tmp_path).returncode == 0
    assert (tmp_path / "out" / "config.json").is_file()
    tokens = np.random.default_rng(0).integers(200, size=(90, 12))
    np.savez(tmp_path / "data.npz", input_ids=tokens, attention_mask=np.ones_like(tokens))
    command = ["out/model.onnx", "-o", "q.onnx", "--examples", "data.npz", "--goal", "size"]
    result = torchbook("quantize", *command, "--min-agreement", "0.9", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    result = torchbook("compare", "hf:llama", "q.onnx", cwd=tmp_path)
    assert (result.returncode, "the logits differ" in result.stdout) == (1, True), result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-o", "m.onnx"], "is the float file itself"),
        (["-o", "q.bin"], "ends in .onnx"),
        (["-o", "q.onnx", "--max-drop", "0.1"], "go together"),
        (["-o", "q.onnx", "--min-cosine", "99"], "between 0 and 1"),
    ],
)
def test_bad_usage_is_named_and_loses_nothing(tmp_path, flags, message):
    (tmp_path / "m.onnx").write_text("mine")
    result = torchbook("quantize", "m.onnx", "--examples", "data.npz", *flags, cwd=tmp_path)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_an_archive_gives_the_rows_that_numpy_reads(tmp_path, save, order):
    x = np.arange(19 * 6, dtype=">f4").reshape(19, 2, 3).copy(order)
    save(tmp_path / "d.npz", x=x, y=np.arange(19))
    batches = list(stream_examples(str(tmp_path / "d.npz"), []))
    assert [batch["y"][0] for batch in batches] == [0, 8, 11]
    assert all(np.array_equal(batch["x"], x[batch["y"]]) for batch in batches)


def test_an_archive_is_never_in_memory_whole(tmp_path):
    np.savez_compressed(tmp_path / "d.npz", x=np.zeros((4000, 2000), np.float32))
    tracemalloc.start()
    rows = sum(len(batch["x"]) for batch in stream_examples(str(tmp_path / "d.npz"), []))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 4000 and peak < 2_000_000


class Takes:
    def __init__(self, takes):
        self.takes = takes

    def __call__(self, samples):
        return samples


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gb18030"])
def test_text_as_people_save_it(tmp_path, encoding):
    lines = [
        "今天的天气很好，我们一起去公园散步吧。",
        "这个模型在测试集上的准确率下降了很多。",
        "A plain line.",
    ]
    (tmp_path / "t.txt").write_bytes("\r\n\r\n".join(lines).encode(encoding))
    (batch,) = stream_examples(str(tmp_path / "t.txt"), [], Takes("texts"))
    assert sorted(batch) == sorted(lines)


def test_a_folder_of_images_with_clutter(tmp_path):
    (tmp_path / "cats").mkdir()
    Image.new("L", (3, 4)).save(tmp_path / "cats" / "a.JPG")
    Image.new("RGBA", (5, 6)).save(tmp_path / "b.png")
    for clutter in ("._b.png", "labels.csv"):
        (tmp_path / clutter).write_text("no image")
    (batch,) = stream_examples(str(tmp_path), [], Takes("photos"))
    assert sorted((one.size, one.mode) for one in batch) == [((3, 4), "RGB"), ((5, 6), "RGB")]
    with pytest.raises(InputError, match="a text file with one sample a line"):
        next(stream_examples(str(tmp_path), [], Takes("texts")))
