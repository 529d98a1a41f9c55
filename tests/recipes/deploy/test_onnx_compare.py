import dataclasses
import pickle
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from torchbook.recipes.deploy.onnx_compare import (
    Mismatch,
    WeakReference,
    compare,
    compare_outputs,
    onnx_runner,
)

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize("scale", [1e-4, 1, 1e3, 1e8])
@pytest.mark.parametrize(
    ("dtype", "fine", "wrong"),
    [(torch.float64, 1e-11, 1e-7), (torch.float32, 1e-5, 1e-3), (torch.bfloat16, 1e-2, 0.2)],
)
def test_the_tolerance_follows_scale_and_dtype(scale, dtype, fine, wrong):
    torch.manual_seed(0)
    expected = (torch.rand(500, dtype=torch.float64) * scale).to(dtype)
    bump = torch.zeros_like(expected)
    bump[expected.argmin()] = expected.max()
    assert compare_outputs(expected, expected + fine * bump) == pytest.approx(fine, rel=0.1)
    with pytest.raises(Mismatch, match=rf"1 of 500 values; at \({int(expected.argmin())},\)"):
        compare_outputs(expected, expected + wrong * bump)


@pytest.mark.parametrize(
    ("expected", "actual", "kind"),
    [
        ([torch.ones(2), torch.ones(2)], [torch.ones(2)], "structure"),
        (torch.ones(2, 1), torch.ones(2), "shape"),
        (torch.ones(2), np.ones(2), "dtype"),
        (torch.tensor([1.0, 2.0]), torch.tensor([1.0, NAN]), "values"),
        (torch.tensor([1.0, NAN]), torch.tensor([1.0, 2.0]), "values"),
        (torch.tensor([1.0, INF]), torch.tensor([1.0, -INF]), "values"),
        (torch.tensor([1.0, INF]), torch.tensor([1.5, INF]), "values"),
        (torch.tensor([1.0, -1e9]), torch.tensor([1.5, -1e9]), "values"),
        (torch.tensor([2**60]), torch.tensor([2**60 + 1]), "values"),
        (torch.tensor(True), torch.tensor(False), "values"),
        (torch.tensor([1 + 1j]), torch.tensor([1 - 1j]), "values"),
        (
            [torch.tensor(1e6), torch.tensor(1e-9)],
            [torch.tensor(1e6), torch.tensor(2e-9)],
            "values",
        ),
    ],
)
def test_each_difference_is_fatal(expected, actual, kind):
    assert compare_outputs(expected, expected) == 0
    with pytest.raises(Mismatch) as caught:
        compare_outputs(expected, actual)
    assert pickle.loads(pickle.dumps(caught.value)).kind == kind


@pytest.mark.parametrize("values", [[0.0], [1e-14, -1e-12], [NAN, INF], []])
def test_a_reference_that_proves_nothing_is_rejected(values):
    with pytest.raises(WeakReference, match="are NaN" if NAN in values else "reaches 1e-06"):
        compare_outputs(torch.tensor(values), torch.tensor(values))


class Pair(NamedTuple):
    b: torch.Tensor
    a: object


@dataclasses.dataclass(frozen=True)
class Box:
    z: torch.Tensor
    optional: torch.Tensor | None = None


def test_nested_outputs_are_matched_in_pytree_order():
    a, b, c, d = torch.arange(1.0, 5.0)
    tree = {"y": Pair(a, [b]), "x": (c,)}
    assert compare_outputs(tree, [t.numpy() for t in tree_leaves(tree)]) == 0
    assert compare_outputs((tree, Box(d), "text", 7), [a, b, c, d, np.int64(7)]) == 0
    assert compare_outputs(Box(a, b), [a, b]) == 0
    with pytest.raises(TypeError, match="returns a set"):
        compare_outputs({1}, [a])


class Doubles(nn.Module):
    def forward(self, x, shift=0):
        return x.mul_(2) + shift


@pytest.fixture
def file(tmp_path):
    onnx, _ = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    text = '<ir_version: 10, opset_import: ["": 18]> g (float[N] x) => (float[N] y) {y = Add(x, x)}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "a.onnx")
    return tmp_path / "a.onnx"


def test_files_bytes_and_runners_with_every_form_of_example(file):
    x = torch.tensor([1.0, 2.0])
    for export in (file, str(file), file.read_bytes(), lambda arrays: [arrays[0] * 2]):
        assert compare(Doubles().eval(), export, x, (x, 0), {"x": torch.ones(5)}) == 0
    assert x.tolist() == [1, 2], "the model wrote to a copy"


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ((torch.ones(3), 1), r"for input \(3,\), output 0 differs in 3 of 3"),
        (torch.ones(2, 2), "the runtime failed: .*Invalid rank"),
        ((torch.ones(1), torch.ones(1)), "the file has 1 inputs"),
    ],
)
def test_a_later_example_that_fails_is_named(file, example, message):
    with pytest.raises(Mismatch, match=message):
        compare(Doubles().eval(), file, torch.ones(2), example)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_only_the_original_module_in_eval_mode_is_a_reference(file):
    model, x = nn.ReLU().eval(), torch.ones(2)
    program = torch.export.export(model, (x,))
    for derived in (program, program.module(), torch.jit.trace(model, x)):
        with pytest.raises(TypeError, match=r"original nn\.Module"):
            compare(derived, file, x)
    with pytest.raises(ValueError, match="training mode"):
        compare(nn.ReLU(), file, x)
    with pytest.raises(ValueError, match="at least one example"):
        compare(model, file)


@pytest.mark.parametrize("sizes", [(2, 3, 4), (3, 2), (2, 3)])
def test_the_error_is_that_of_the_worst_example(sizes):
    def runner(arrays):
        return [arrays[0] * (1.001 if len(arrays[0]) == 3 else 1)]

    error = compare(nn.Identity().eval(), runner, *map(torch.ones, sizes), tolerance=0.01)
    assert error == pytest.approx(0.001, rel=0.01)


def test_the_error_is_that_of_the_worst_output():
    one = torch.ones(2)
    error = compare_outputs([one] * 3, [one, one * 1.001, one], tolerance=0.01)
    assert error == pytest.approx(0.001, rel=0.01)


def test_a_runner_gives_the_files_outputs_as_arrays(file):
    (doubled,) = onnx_runner(file)([np.float32([1, 2])])
    assert doubled.tolist() == [2, 4]
    with pytest.raises(Mismatch, match="Invalid rank"):
        onnx_runner(file)([np.float32([[1]])])
