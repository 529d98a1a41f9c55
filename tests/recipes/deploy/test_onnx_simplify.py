import os
import random

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from torchbook.recipes.deploy.onnx_inspect import OnnxFileError
from torchbook.recipes.deploy.onnx_simplify import Unverifiable, simplify

# The mean over the second axis, with a detour through Identity and a constant sum.
MEAN = """(float[N, T] x) => (float[N] y) <int64[1] axis = {1}, int64 zero = {0}, int64 one = {1}> {
    h = Relu(x)  same = Identity(h)  total = ReduceSum<keepdims = 0>(same, axis)
    shape = Shape(h)  second = Add(zero, one)  count = Gather(shape, second)
    divisor = Cast<to = 1>(count)  y = Div(total, divisor)
}"""
X = np.random.default_rng(7).standard_normal((5, 11)).astype("f")


def parsed(graph):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 18, "mine": 1]> g' + graph)


def computed(path, x=X):
    """By onnx's own NumPy evaluator, which shares no code with the runtime or the simplifier."""
    return ReferenceEvaluator(onnx.load(path)).run(None, {"x": x})[0]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def files(tmp_path):
    def write(model, **options):
        onnx.save(parsed(model) if isinstance(model, str) else model, tmp_path / "in", **options)
        return tmp_path / "in", tmp_path / "简化 1.onnx"

    return write


def test_fewer_nodes_the_same_answer_and_the_labels_kept(files, tmp_path):
    model = parsed(MEAN)
    model.metadata_props.add(key="classes", value="cat, dog")
    source, target = files(model)
    result = simplify(source, target)
    assert result.rolled_back is None and (result.before.nodes, result.after.nodes) == (8, 6)
    assert result.checked_at == ("N=1, T=32", "N=3, T=37", "N=2, T=64")
    assert np.allclose(computed(target), X.clip(0).mean(1))
    assert result.after.metadata["classes"] == "cat, dog"
    assert set(tmp_path.iterdir()) == {source, target} and onnx.load(source) == model


def test_fixing_an_axis_folds_more(files):
    result = simplify(*files(MEAN), sizes={"T": 11})
    assert result.after.inputs[0].shape == ("N", 11) and "Shape" not in result.after.operators
    assert np.allclose(computed(result.after.path), X.clip(0).mean(1))


def test_onnxslim_misled_by_stale_shapes_is_rolled_back(files):
    model = onnx.shape_inference.infer_shapes(parsed(MEAN.replace("N, T", "N, 32")))
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "T"
    source, target = files(model)
    assert "at N=3, T=37, output 0 differs" in simplify(source, target).rolled_back
    assert onnx.load(target) == model


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("Div(", "Mul(", "output 0 differs"),
        ("keepdims = 0", "keepdims = 1", "has shape"),
        ("N, T", "N, 32", "the input x: float32 [N, T] became x: float32 [N, 32]"),
        (" y", " z", "became ['z: float32 [N]']"),
        ("Relu", "mine.Relu", "Cannot use the result"),
        ("{", "{{", "the simplifier failed: ParseError"),
    ],
)
def test_each_kind_of_damage_is_rolled_back(files, old, new, reason):
    source, target = files(MEAN)
    result = simplify(source, target, simplifier=lambda _: parsed(MEAN.replace(old, new)))
    assert reason in result.rolled_back and str(result).startswith("Rolled back")
    assert onnx.load(target) == onnx.load(source)


def test_a_simplifier_that_works_in_place_cannot_spoil_the_rollback(files):
    def spoil(model):
        model.graph.node[0].op_type = "Abs"
        return model

    source, target = files(MEAN)
    assert simplify(source, target, simplifier=spoil).rolled_back
    assert onnx.load(target) == onnx.load(source)


def test_an_example_whose_outputs_are_zero_still_counts(files):
    examples = [-np.ones((1, 2), "f"), np.ones((2, 3), "f")]
    assert not simplify(*files(MEAN), examples=examples).rolled_back
    wrong = parsed(MEAN.replace("Relu", "Abs"))
    assert simplify(*files(MEAN), examples=examples, simplifier=lambda _: wrong).rolled_back


@pytest.mark.parametrize("seed", range(6))
def test_random_chains_keep_their_meaning(files, seed):
    steps = ["Identity({})", "Transpose({})", "Add({}, k)", "Mul({}, kk)", "Tanh({})", "Neg({})"]
    chosen = random.Random(seed).choices(steps, k=8)
    body = "  ".join(f"v{i + 1} = {step.format(f'v{i}')}" for i, step in enumerate(chosen))
    graph = "(float[N, T] x) => (float[A, B] v8) <float k = {0.5}> { kk = Exp(k)  v0 = Sin(x) %s }"
    source, target = files(graph % body)
    result = simplify(source, target)
    assert not result.rolled_back and result.after.nodes < result.before.nodes
    assert np.allclose(computed(target), computed(source), atol=1e-5)


@pytest.mark.parametrize(
    ("graph", "options", "cause"),
    [
        ("(float[2] x) => (float[2] y) { y = RandomNormalLike(x) }", {}, "is random"),
        ("(float[2] x) => (float[2] y) { y = Sub(x, x) }", {}, "near zero"),
        ("(float[2] x) => (float[2] y) <float w = {nan}> { y = Add(x, w) }", {}, "w holds NaN"),
        ("(string[2] x) => (string[2] y) { y = Identity(x) }", {}, "Only numbers"),
        ("(float[N] x) => (float[5] y) <int64[1] s = {5}> {y = Reshape(x, s)}", {}, "No random"),
        (MEAN, {"examples": [X, X[:2]]}, "'T' ran only at size 11"),
    ],
)
def test_what_cannot_be_checked_is_not_written(files, tmp_path, graph, options, cause):
    source, target = files(graph)
    target.write_text("an older file")
    before = contents(tmp_path)
    with pytest.raises(Unverifiable, match=cause):
        simplify(source, target, **options)
    assert contents(tmp_path) == before


def with_weights_file(files):
    model = parsed("(float[N, 11] x) => (float[N, 40] y) { h = Identity(x)  y = MatMul(h, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((11, 40), "f"), "w"))
    return files(model, save_as_external_data=True, location="weights")


@pytest.mark.parametrize("name", ["in", "weights", "soft", "hard", "here/in"])
def test_never_replaces_its_input(files, tmp_path, name):
    source, _ = with_weights_file(files)
    (tmp_path / "soft").symlink_to("weights")
    (tmp_path / "here").symlink_to(".")
    os.link(source, tmp_path / "hard")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="would replace the input"):
        simplify(source, tmp_path / name)
    assert contents(tmp_path) == before


def test_the_result_does_not_lean_on_the_sources_weights_file(files, tmp_path):
    source, target = with_weights_file(files)
    assert simplify(source, target).after.nodes == 1
    (tmp_path / "weights").unlink()
    assert np.allclose(computed(target)[:, 0], X.sum(1), atol=1e-5)
    with pytest.raises(OnnxFileError, match="'weights' is missing"):
        simplify(source, target)


def test_a_model_that_does_not_load_is_named(files):
    source, target = files(MEAN.replace("Relu", "mine.Relu"))
    with pytest.raises(OnnxFileError, match="not a registered") as caught:
        simplify(source, target)
    assert str(caught.value).startswith(f"Cannot use {source}:")


def test_a_difference_that_needs_unusual_values_names_them(files):
    capped = MEAN.replace(
        "h = Relu(x)", "top = Constant<value_float = 8.0>() r = Relu(x) h = Min(r, top)"
    )
    reason = simplify(*files(MEAN), simplifier=lambda _: parsed(capped)).rolled_back
    assert " with values " in reason and "output 0 differs" in reason


@pytest.mark.parametrize("kept", [0, 1, 2])
def test_each_label_is_there_once_whichever_the_simplifier_kept(files, kept):
    def forgetful(model):
        del model.metadata_props[kept:]
        return model

    onnx.helper.set_model_props(model := parsed(MEAN), {"classes": "cat", "size": "8"})
    source, target = files(model)
    assert simplify(source, target, simplifier=forgetful).rolled_back is None
    assert onnx.load(target).metadata_props == model.metadata_props


@pytest.mark.parametrize("example", [X, {"x": X}])
def test_one_example_outside_a_list_is_refused(files, example):
    with pytest.raises(TypeError, match="list of examples"):
        simplify(*files(MEAN), examples=example)


def test_an_example_may_override_a_weight(files):
    graph = "(float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> {y = Mul(x, w)}"
    example = {"x": X[0, :2], "w": X[1, :2]}
    assert not simplify(*files(graph), examples=[example], simplifier=lambda m: m).rolled_back


def test_the_error_is_that_of_the_worst_output(files):
    graph = """(float[8] x) => (float[8] y, float[8] z) <float scale = {1.0}> {
        y = Neg(x)  z = Mul(x, scale)
    }"""
    off = parsed(graph.replace("1.0", "1.001"))
    result = simplify(*files(graph), simplifier=lambda _: off, tolerance=0.01)
    assert result.error == pytest.approx(0.001, rel=0.1)


def test_a_model_that_is_random_on_the_last_example_alone_is_refused(files):
    graph = """(float[8] x) => (float[8] y) {
        noise = RandomUniformLike(x)  gate = Relu(x)  gated = Mul(noise, gate)  y = Add(x, gated)
    }"""
    with pytest.raises(Unverifiable, match="random"):
        simplify(*files(graph), examples=[-np.ones(8, "f"), np.ones(8, "f")])
