import inspect
import random

import numpy as np
import pytest
import torch
from torch import nn

from torchbook.recipes.internals.tracing_pitfalls import frozen_values

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning",
    "ignore:.*torch.jit.* is (deprecated|not supported)",
)
X = torch.tensor([1.0, -2.0, 3.0])


class Line(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.tensor(2.0))
        self.gain = nn.Buffer(torch.tensor(3.0))

    def forward(self, *arguments):
        return self.function(self, *arguments)


def written_through_a_view(self, x):
    store = torch.zeros(4)
    store[:2] = x[:2]
    return x * store.sum().item()


def written_after_a_view(self, x):
    store = torch.zeros(3)
    view = store[:1]
    store.add_(x)
    return x * view.item()


def read_before_the_write(self, x):
    store = torch.ones(3)
    scale = store.sum().item()
    return store.add_(x) * scale


@pytest.mark.parametrize(
    ("function", "call", "depends_on"),
    [
        (lambda s, x: x * torch.ones(2).sum().item(), "item", "nothing"),
        (lambda s, x: x * s.weight.item(), "item", "weights"),
        (lambda s, x: x * float(s.gain), "float", "weights"),
        (lambda s, x: x / len(x), "len", "shape"),
        (lambda s, x: x / int(x.shape[0]), "int", "shape"),
        (lambda s, x: x / len(x[torch.arange(x.shape[0])]), "len", "shape"),
        (lambda s, x: x / torch._shape_as_tensor(x).item(), "item", "shape"),
        (lambda s, x: x * torch.rand(()).item(), "item", "chance"),
        (lambda s, x: x * x.tolist()[0], "tolist", "values"),
        (lambda s, x: x * float(x.numpy()[0]), "numpy", "values"),
        (lambda s, x: x * float(np.asarray(x)[0]), "array", "values"),
        (lambda s, x: x + 1 if x.sum() > 0 else x - 1, "bool", "values"),
        (lambda s, x: x + x.data, "data", "values"),
        (lambda s, x: x * torch.tensor([x[0]]), "tensor", "values"),
        (lambda s, x: x * torch.tensor(x), "tensor", "values"),
        (lambda s, x: x * x.new_tensor([x[0]]), "new_tensor", "values"),
        (lambda s, x: x / len(x[x > 0]), "len", "values"),
        (lambda s, x: x / int(x.nonzero().shape[0]), "int", "values"),
        (lambda s, x: x / len(torch.where(x > 0)[0]), "len", "values"),
        (lambda s, x: x / len(x.unique()), "len", "values"),
        (lambda s, x: x / len(x.argwhere()), "len", "values"),
        (lambda s, x: x / len(x.diag()[x > 0, torch.tensor([0])]), "len", "values"),
        (lambda s, x: x / len(torch.zeros((x > 0).sum())), "len", "values"),
        (lambda s, x: x / len(s.weight[None]), "len", "nothing"),
        (lambda s, x: x * torch.as_tensor([x[0]]), "as_tensor", "values"),
        (written_through_a_view, "item", "values"),
        (written_after_a_view, "item", "values"),
        (read_before_the_write, "item", "nothing"),
    ],
)
def test_what_left_the_graph_and_what_it_depends_on(function, call, depends_on):
    assert [(f.call, f.depends_on) for f in frozen_values(Line(function), X)] == [
        (call, depends_on)
    ]


def test_a_loop_over_the_batch_depends_on_its_size():
    found = frozen_values(Line(lambda s, x: sum(row for row in x)), X)
    assert {frozen.depends_on for frozen in found} == {"shape"}


@pytest.mark.parametrize("seed", range(25))
def test_the_verdict_predicts_where_a_real_trace_goes_wrong(seed):
    rng = random.Random(seed)
    sources = [
        lambda s, x: x.sum(),
        lambda s, x: s.gain,
        lambda s, x: torch.ones(x.shape[0]).sum(),
        lambda s, x: torch.ones(()),
    ]
    terms = [(rng.choice(sources), rng.random() < 0.5) for _ in range(3)]
    model = Line(lambda s, x: x * sum(f(s, x).item() if read else f(s, x) for f, read in terms))
    traced = torch.jit.trace(model, X, check_trace=False)
    found = {frozen.depends_on for frozen in frozen_values(model, X)}
    other_values, other_size = X + 1, torch.cat([X, torch.zeros(2)])
    assert torch.equal(traced(other_values), model(other_values)) == ("values" not in found)
    if "values" not in found:
        assert torch.equal(traced(other_size), model(other_size)) == ("shape" not in found)


def test_lines_are_the_models_own_and_the_worst_comes_first():
    def two(self, x):
        x = x / len(x)
        return x * x.max().item()

    first = inspect.getsourcelines(two)[1]
    assert [(f.file, f.line, f.code) for f in frozen_values(Line(two), X)] == [
        (__file__, first + 2, "return x * x.max().item()"),
        (__file__, first + 1, "x = x / len(x)"),
    ]


def test_tensor_arithmetic_freezes_nothing():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 2))
    assert frozen_values(model, torch.ones(2, 1, 4, 4)) == []
    assert frozen_values(Line(lambda s, x: x.detach() / x.shape[0]), X) == []


def test_nested_arguments_and_plain_ones():
    model = Line(lambda s, batch, key: {"y": batch[key][0].item(), "none": None})
    (found,) = frozen_values(model, ({"a": [torch.ones(())]}, "a"))
    assert found.depends_on == "values"


def test_the_model_and_the_example_are_left_alone():
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(3)), torch.stack([X, -X])
    frozen_values(model, x)
    assert model[1].num_batches_tracked == 0 and torch.equal(x, torch.stack([X, -X]))


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="not function"):
        frozen_values(lambda x: x, X)
    with pytest.raises(TypeError, match="not yet compiled"):
        frozen_values(torch.jit.trace(nn.ReLU(), X), X)
    with pytest.raises(ValueError, match="no tensor"):
        frozen_values(nn.ReLU(), (3,))


def test_a_model_that_keeps_a_computed_tensor_is_traced_and_keeps_it():
    model = Line(lambda s, x: x * s.doubled * x.sum().item())
    model.doubled = doubled = model.weight * 2  # as the old weight_norm does; deepcopy refuses it
    assert [(f.call, f.depends_on) for f in frozen_values(model, X)] == [("item", "values")]
    assert model.doubled is doubled


def test_a_constant_does_not_depend_on_the_tensor_that_lends_its_dtype():
    assert frozen_values(Line(lambda s, x: x * x.new_tensor([2.0])), X) == []


def test_a_read_in_a_model_of_torchs_own_is_placed_in_its_layer():
    found = frozen_values(nn.GRU(3, 1), X[None, None])
    assert {frozen.file for frozen in found} == {inspect.getfile(nn.GRU)}
