"""Nothing is excused without evidence from the reference, and the blame goes where it starts."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchbook.recipes.deploy.compare_models import (
    Close,
    Eager,
    Fault,
    Kind,
    Measurement,
    ProbeMaker,
    Signature,
    Witness,
    compare_models,
)

pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Fn(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def stock(model, x, path):
    torch.onnx.export(model.eval(), (x,), path, dynamo=False)
    return path


TAILS = {
    "logarithm": lambda t, shift: (t.sin() - shift).sigmoid().log(),
    "scaled": lambda t, shift: F.silu(t.sin() - shift) * 1e9,
    "beside a live output": lambda t, shift: (t * 2, (t.sin() - shift).sigmoid()),
    "beside a live column": lambda t, shift: torch.cat([t, (t.sin() - shift).sigmoid()], 1),
}


@pytest.mark.parametrize("name", TAILS)
def test_two_tails_of_a_sigmoid_are_different(name):
    models = [Fn(lambda t, shift=shift: TAILS[name](t, shift)) for shift in (20, 23)]
    assert compare_models(*models, examples=[torch.randn(4, 3)]).verdict == "different"


def test_two_files_get_no_excuse_from_a_magnified_gate(tmp_path):
    x = torch.randn(4, 3)
    files = [
        stock(Fn(lambda t, s=shift: TAILS["logarithm"](t, s)), x, tmp_path / f"{shift}.onnx")
        for shift in (12, 12.2)
    ]
    assert compare_models(*files).verdict == "different"


@pytest.mark.parametrize("gate", [nn.SiLU, nn.Sigmoid, nn.GELU, nn.ELU, nn.Tanh, nn.GLU])
def test_a_runtimes_gate_is_the_same_while_nothing_magnifies_it(gate, tmp_path):
    model, x = nn.Sequential(nn.Linear(3, 2, bias=False), gate()), torch.randn(1, 3)
    file = stock(model, x, tmp_path / "m.onnx")
    assert compare_models(model, file, examples=[x]).verdict == "same"


MAGNIFIED = {
    "sigmoid": (lambda x: ((x - 9).sigmoid().t() * x.t().sigmoid() + 1e-12).log(), (4, 8)),
    "mean": (lambda x: (x - x.mean((0, 1), keepdim=True)).mul_(100).tanh(), (150, 150, 3)),
}


@pytest.mark.parametrize("step", MAGNIFIED)
def test_the_step_where_the_error_starts_is_blamed(step, tmp_path):
    function, shape = MAGNIFIED[step]
    x = torch.rand(shape)
    file = stock(Fn(function), x, tmp_path / "m.onnx")
    (finding,) = compare_models(Fn(function), file, examples=[x]).findings
    assert f"differs is {step}" in finding.cause


def test_a_dead_output_beside_a_live_one_is_reported_as_unproven():
    model = Fn(lambda x: {"live": x * 2, "dead": (x.sin() - 2).relu()})
    comparison = compare_models(model, model, examples=[torch.randn(4)])
    assert [note.partition(":")[0] for note in comparison.notes] == ["Output dead is unproven"]


@pytest.mark.parametrize(
    ("kept", "other", "fault"),
    [([1, 2], 5, None), ([1, 7], 5, Fault.VALUES), ([1, 2], 6, Fault.VALUES), ([], 5, Fault.SHAPE)],
)
def test_an_excused_shape_still_has_its_values_judged(kept, other, fault):
    def outputs(kept, other):
        return {"kept": torch.tensor(kept).float(), "other": torch.tensor(float(other))}

    seen = [Witness(outputs([1], 5)), Witness(outputs([1, 2], 5))]
    assert Close()(outputs([1], 5), outputs(kept, other), seen).fault is fault


@pytest.mark.parametrize(("kept", "is_right"), [([1, 3, 5], True), ([1, 3, 4.5], False)])
def test_among_many_ties_each_value_must_be_one_that_the_reference_can_give(kept, is_right):
    expected, actual, *runs = (
        {"y": torch.tensor(one).float()} for one in ([1, 2], kept, [3], [1, 2, 4, 5], [], [2, 3, 4])
    )
    assert (Close()(expected, actual, map(Witness, runs)).fault is None) == is_right


def test_a_short_running_sum_of_flat_values_is_rounding(tmp_path):
    model, x = nn.InstanceNorm2d(3), torch.rand(1, 3, 64, 64)
    comparison = compare_models(model, stock(model, x, tmp_path / "m.onnx"), examples=[x])
    assert comparison.verdict == "same" and "nearly flat" in comparison.tried


def test_a_witness_that_is_nan_excuses_no_number():
    expected, actual, seen = ({"y": torch.tensor([one])} for one in (0.1, 9.0, torch.nan))
    assert Close()(expected, actual, [Witness(seen)]).fault is Fault.VALUES


def test_torchs_own_drift_is_no_fault_of_an_exact_candidate():
    def pooled(x):
        return F.avg_pool2d(x, 300)

    models = Fn(pooled), Fn(lambda x: pooled(x.double()).float())
    comparison = compare_models(*models, examples=[torch.full((1, 1, 300, 300), 0.9)])
    assert comparison.verdict == "same" and comparison.outputs[0].max_rel > 1e-4


def probed(function, x, ranges):
    signature = Signature(Fn(function), x, {"x": dict(enumerate(ranges))})
    eager = Eager(Fn(function), signature)
    maker = ProbeMaker(eager, [signature.inputs], signature.axes, eager.usage, ranges=ranges)
    maker.add_sizes()
    return maker


def test_flat_values_are_tried_at_the_end_of_a_range():
    maker = probed(torch.mean, torch.rand(2, 9), {"batch": (1, 3), "samples": (1, 90_000)})
    largest = {p.kind for p in maker.accepted if p.sizes == {"batch": 3, "samples": 90_000}}
    assert largest == {Kind.LIKE, Kind.FLAT, Kind.BRIGHT}
    assert not any("too large to run" in one for one in maker.kinds()[1])


def test_an_end_whose_cost_grows_with_its_square_is_not_run_and_is_listed():
    maker = probed(lambda x: (x @ x.T).sum(1), torch.rand(9, 2), {"length": (1, 1_000_000)})
    assert "length 1000000 (too large to run, or rejected)" in maker.kinds()[1]


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        ((0, 0, 1, 0, 0), "no difference"),
        (
            (3.8e-6, 4.2e-7, 1, 2.7e-7, 3.2e-7),
            "differs by up to 3.8e-06 (0.42 millionths of its size), which rounding explains",
        ),
        (
            (0.11, 0.452, 0.9, 0.11, 3e-6),
            "off by up to 0.11 (45% of its size), which rounding does not explain",
        ),
    ],
)
def test_a_measurement_reads_as_what_it_is(figures, words):
    assert str(Measurement("y", *figures)) == f"y: {words}"


class Patches(nn.Module):
    """Each position lies exactly on a boundary, whatever the values are."""

    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(9, 6), nn.Linear(6, 6, bias=False)

    def forward(self, x):
        step = 1.0 / torch.ones(len(x), 8, dtype=torch.long).sum(1)
        places = (torch.arange(8.0)[None] * step[:, None]).clamp(max=1 - 1e-6)
        bounds = torch.arange(1 / 8, 1, 1 / 8)
        return self.linear(x * self.table(torch.bucketize(places, bounds, right=True))).mean(1)


def test_positions_that_are_worked_out_from_sizes_excuse_no_error():
    model, other = Patches(), Patches()
    other.load_state_dict(model.state_dict())
    other.linear.register_forward_hook(lambda module, inputs, output: output * 1.001)
    assert compare_models(model, other, examples=[torch.randn(2, 8, 6)]).verdict == "different"
