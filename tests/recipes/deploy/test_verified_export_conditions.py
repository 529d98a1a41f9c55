"""A condition means the same in Python, after simplifying, and inside a graph."""

import random
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import torch

from torchbook.recipes.deploy.compare_models import Signature
from torchbook.recipes.deploy.verified_export import verified_export
from torchbook.recipes.deploy.verified_export.sizes.conditions import Question, parse_condition
from torchbook.recipes.deploy.verified_export.sizes.graph_edits import add_checks

onnxruntime = pytest.importorskip("onnxruntime")


def random_question(rng):
    def term(depth):
        if depth == 0:
            return rng.choice("hhw")
        other = rng.choice([str(rng.randint(2, 9))] * 3 + ["w"])
        return f"({term(depth - 1)} {rng.choice(['+', '-', '*', '//', '%'])} {other})"

    comparison = rng.choice(["<", "<=", ">", ">=", "==", "!="])
    return f"{term(rng.randint(1, 3))} {comparison} {rng.randint(0, 6)}"


@pytest.mark.parametrize("seed", range(60))
def test_python_numpy_and_the_graph_agree(seed):
    rng, example = random.Random(seed), {"h": 12, "w": 5}
    source = random_question(rng)
    condition = parse_condition(Question(source), example)
    samples = [{"h": rng.randint(1, 80), "w": rng.randint(1, 9)} for _ in range(25)]
    expected = [eval(source, {}, sizes) == eval(source, {}, example) for sizes in samples]
    if condition is None:
        assert all(expected), "only a condition that always holds is dropped"
        return
    assert [bool(condition.holds(sizes)) for sizes in samples] == expected

    model = ir.from_onnx_text("""<ir_version: 10, opset_import: ["": 20]>
        g (float[h, w] input) => (float[h, w] y) { y = Neg(input) }""")
    add_checks(
        model, Signature(torch.nn.ReLU(), torch.ones(12, 5), {0: {0: "h", 1: "w"}}), [condition]
    )
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(
        ir.to_proto(model).SerializeToString(), options, ["CPUExecutionProvider"]
    )
    for sizes, admitted in zip(samples, expected, strict=True):
        x = np.ones((sizes["h"], sizes["w"]), np.float32)
        try:
            assert np.array_equal(session.run(None, {"input": x})[0], -x) and admitted
        except AssertionError:
            raise
        except Exception as error:
            assert not admitted and str(condition) in str(error)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("Ne(PythonMod(h, 8), 0)", "h must be a multiple of 8"),
        ("Eq(Mod(h + 1, 2), 0)", "h must be even"),
        ("(((h - 1)//4)) + 1 > 7", "h must be more than 28"),
        ("Max(h, 3) * 2 > 2000001", "h must be at most 1000000"),
        ("Eq(h, 32)", "h must be 32"),
        ("Ne(h, w)", "h must equal w"),
        ("h > w", "h must be at most w"),
        ("h*w > 4096", "h*w > 4096 must not hold"),
    ],
)
def test_words(source, words):
    assert str(parse_condition(Question(source), {"h": 32, "w": 32})) == words


@pytest.mark.parametrize("source", ["h >= 1", "Eq(?, 1)", "Unknown(h) > 1", "h + 1", "other > 1"])
def test_what_cannot_serve_as_a_condition_is_dropped(source):
    assert parse_condition(Question(source), {"h": 32}) is None


def test_a_file_with_a_range_is_built_once_and_verified_as_it_is_handed_over(tmp_path, monkeypatch):
    opened, start = [], onnxruntime.InferenceSession

    def spy(file, *args, **kwargs):
        opened.extend([Path(file).read_bytes()] if isinstance(file, str) else [])
        return start(file, *args, **kwargs)

    monkeypatch.setattr(onnxruntime, "InferenceSession", spy)
    options = {"dynamic": {0: {0: "n"}}, "ranges": {"n": (1, 9)}, "exporters": ["legacy"]}
    report = verified_export(
        torch.nn.Linear(3, 2), torch.rand(2, 3), tmp_path / "m.onnx", **options
    )
    assert (report.verdict, report.conditions) == ("verified", ["n must be at most 9"])
    assert opened == [report.files[0].read_bytes()]
