import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchbook.recipes.deploy.adaptive_pool import (
    ExactAdaptivePooling,
    adaptive_avg_pool,
    adaptive_max_pool,
)

POOLS = {"avg": adaptive_avg_pool, "max": adaptive_max_pool}


@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.parametrize("seed", range(30))
def test_matches_the_builtin_in_values_and_gradients(seed, kind):
    rng, rank = random.Random(seed), seed % 3 + 1
    torch.manual_seed(seed)
    shape = [2] * rng.randint(1, 2) + [rng.randint(1, 13) for _ in range(rank)]
    sizes = [rng.choice([None] * (rank > 1) + [1, 2, 3, 5, 7, 16]) for _ in range(rank)]
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    results = POOLS[kind](x, sizes), getattr(F, f"adaptive_{kind}_pool{rank}d")(x, sizes)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in results))


@pytest.mark.parametrize("kind", POOLS)
def test_nan_and_infinity_stay_in_their_own_windows(kind):
    x = torch.tensor([[float("nan"), 1, 2, 3, 4, 5, float("inf")]])
    expected = getattr(F, f"adaptive_{kind}_pool1d")(x, 3)
    torch.testing.assert_close(POOLS[kind](x, [3]), expected, equal_nan=True)


def test_half_precision_does_not_overflow():
    x = torch.full((1, 4000), 100.0, dtype=torch.float16)
    torch.testing.assert_close(adaptive_avg_pool(x, [2]), x[:, :2])


class Pools(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.sizes, self.rank = sizes, len(sizes)
        self.average = getattr(nn, f"AdaptiveAvgPool{self.rank}d")(sizes)
        self.largest = getattr(nn, f"AdaptiveMaxPool{self.rank}d")(3)

    def forward(self, x):
        functional = getattr(F, f"adaptive_max_pool{self.rank}d")(x, output_size=self.sizes)
        return self.average(x), self.largest(x), functional


class Rewritten(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        with ExactAdaptivePooling():
            return self.model(x)


@pytest.fixture
def one_thread():
    """Thousands of tiny calls crawl if each one must wake a thread pool on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def every_size(rank):
    """All of 1 to 64 in one or two dimensions; in three, each size on each axis."""
    sizes = range(1, 65)
    if rank < 3:
        return itertools.product(sizes, repeat=rank)
    return [(n, n * 27 % 64 + 1, n * 45 % 64 + 1) for n in sizes]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("sizes", [(7,), (6, 5), (2, None, 9)])
def test_one_file_is_exact_at_every_size(sizes, dynamo, tmp_path, one_thread):
    runtime = pytest.importorskip("onnxruntime")
    model, axes = Pools(sizes).eval(), {2 + i: f"size{i}" for i in range(len(sizes))}
    dynamic = {"dynamic_shapes": (axes,)} if dynamo else {"dynamic_axes": {"x": axes}}
    example, file = torch.randn(1, 2, *[12] * len(sizes)), tmp_path / "pool.onnx"
    torch.onnx.export(
        Rewritten(model).eval(), (example,), file, input_names=["x"], dynamo=dynamo, **dynamic
    )
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(file, options, ["CPUExecutionProvider"])
    for shape in every_size(len(sizes)):
        x = torch.randn(1, 2, *shape)
        for actual, expected in zip(session.run(None, {"x": x.numpy()}), model(x), strict=True):
            assert actual.shape == expected.shape
            assert abs(actual - expected.numpy()).max() < 1e-5, shape


@pytest.mark.parametrize(
    ("function", "replaced"),
    [
        (lambda x: F.interpolate(x, size=(3, 4), mode="area"), 1),
        (lambda x: F.interpolate(x, scale_factor=0.4, mode="area"), 1),
        (lambda x: F.adaptive_max_pool2d(x, 1), 1),
        (lambda x: F.interpolate(x, size=3), 0),
        (lambda x: F.adaptive_avg_pool2d(x, 1), 0),
        (lambda x: F.adaptive_max_pool2d(x, 3, return_indices=True), 0),
    ],
)
def test_the_mode_replaces_only_what_needs_it(function, replaced):
    x = torch.randn(1, 2, 11, 9)
    with ExactAdaptivePooling() as mode:
        actual = function(x)
    assert mode.replaced == replaced
    torch.testing.assert_close(actual, function(x))


@pytest.mark.parametrize(
    ("sizes", "message"), [(3, "each axis"), ((1, 1, 1), "cannot pool 3"), ((0, 2), "1 or more")]
)
def test_bad_input_names_the_cause(sizes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        adaptive_avg_pool(torch.ones(1, 4, 4), sizes)


def test_an_empty_last_axis_is_refused():
    with pytest.raises(ValueError, match="1 or more"):
        adaptive_avg_pool(torch.ones(1, 4, 4), (2, 0))


def test_an_average_that_is_global_on_one_axis_only_is_replaced():
    with ExactAdaptivePooling() as mode:
        F.adaptive_avg_pool2d(torch.ones(1, 4, 5), (1, 2))
    assert mode.replaced == 1


@pytest.mark.parametrize(("sizes", "replaced"), [((2, 3), 0), ((2, None), 1)])
def test_an_exported_average_is_left_alone_only_if_every_size_is_given(sizes, replaced):
    model = Rewritten(nn.AdaptiveAvgPool2d(sizes))
    program = torch.export.export(model, (torch.ones(1, 5, 7),))
    assert ("adaptive_avg_pool" not in str(program.graph)) == replaced


@pytest.mark.filterwarnings("ignore")
def test_a_traced_scale_factor_follows_the_size():
    class Shrink(nn.Module):
        def forward(self, x):
            return F.interpolate(x, scale_factor=0.4, mode="area")

    traced, x = torch.jit.trace(Rewritten(Shrink()), torch.ones(1, 1, 9)), torch.arange(23.0)
    torch.testing.assert_close(traced(x[None, None]), Shrink()(x[None, None]))
