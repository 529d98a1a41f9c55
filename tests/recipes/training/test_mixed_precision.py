import copy
import math
from collections import UserDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchbook.recipes.training.mixed_precision import MixedPrecision, float16_peaks

GPU = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
)
halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


def problem(device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3)).to(device)
    return model, torch.randn(32, 8).to(device), torch.randint(3, (32,)).to(device)


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().double()


@halves
@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize(("weight", "max_norm"), [(1, None), (1, 0.05), (1, 100), (1e-6, None)])
def test_the_update_is_that_of_float64(dtype, device, weight, max_norm):
    model, x, y = problem(device)
    exact, start = copy.deepcopy(model).double(), flat(model)
    loss = F.cross_entropy(exact(x.double()), y) * weight
    gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss, exact.parameters())])
    wanted = -gradient / weight * min(1, (max_norm or math.inf) / gradient.norm())

    amp = MixedPrecision(torch.optim.SGD(model.parameters(), 1 / weight), dtype, max_norm=max_norm)
    for one in model.parameters():
        one.grad = torch.ones_like(one)  # left over from an earlier step
    step = amp.step(lambda: F.cross_entropy(model(x), y) * weight)

    assert not step.skipped and step.scale == (2**16 if dtype == torch.float16 else 1)
    assert (flat(model) - start - wanted).norm() < 0.02 * wanted.norm()
    assert step.gradient_norm == pytest.approx(gradient.norm().item(), rel=0.02)
    assert step.loss == pytest.approx(loss.item(), rel=0.02)


@halves
def test_the_forward_pass_runs_in_the_dtype(dtype):
    model, x, _ = problem()
    seen = []
    model.register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    MixedPrecision(torch.optim.SGD(model.parameters()), dtype).step(lambda: model(x).mean())
    assert seen == [dtype]


@halves
def test_a_bad_step_changes_nothing_and_only_a_run_of_them_raises(dtype):
    model, x, y = problem()
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    amp = MixedPrecision(optimizer, dtype, scheduler=scheduler, patience=3)
    start = flat(model)

    def step(factor):
        return amp.step(lambda: F.cross_entropy(model(x * factor), y))

    assert step(math.nan).skipped and step(math.nan).skipped
    assert torch.equal(flat(model), start) and not optimizer.state and scheduler.last_epoch == 0
    assert not step(1).skipped and scheduler.last_epoch == 1
    assert step(math.nan).skipped and step(math.nan).skipped
    with pytest.raises(FloatingPointError, match="3 steps in a row"):
        step(math.nan)


def test_the_scale_falls_until_the_gradients_fit_and_survives_a_checkpoint():
    model, x, _ = problem()
    optimizer = torch.optim.SGD(model.parameters(), 0)
    amp, resumed = (MixedPrecision(optimizer, torch.float16) for _ in range(2))
    steps = [amp.step(lambda: model(x).float().sum()) for _ in range(12)]
    assert steps[0].skipped and steps[1].scale == 2**15 and not steps[-1].skipped
    resumed.load_state_dict(amp.state_dict())
    assert resumed.step(lambda: model(x).float().sum()) == steps[-1]


def test_sparse_gradients_and_frozen_half_weights_are_fine():
    table, frozen = nn.Embedding(5, 2, sparse=True), nn.Linear(2, 2).half().requires_grad_(False)
    amp = MixedPrecision(torch.optim.SGD([*table.parameters(), *frozen.parameters()]))
    step = amp.step(lambda: table(torch.tensor([1, 1])).sum())
    assert step.gradient_norm == pytest.approx(8**0.5)


def test_bad_input_is_refused():
    model, x, _ = problem()
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(ValueError, match="dtype must be"):
        MixedPrecision(optimizer, torch.float32)
    with pytest.raises(ValueError, match="max_norm"):
        MixedPrecision(optimizer, max_norm=0)
    with pytest.raises(ValueError, match="none of the optimizer's"):
        MixedPrecision(optimizer).step(lambda: nn.Linear(8, 1)(x).sum())
    model.half()
    with pytest.raises(TypeError, match="keep them in float32"):
        MixedPrecision(optimizer)
    with pytest.raises(TypeError, match="float16 already"):
        float16_peaks(model, x)
    model.requires_grad_(False)
    with pytest.raises(ValueError, match="no weight"):
        MixedPrecision(optimizer)


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)

    def forward(self, x):
        q = self.project(x)
        scores = q @ q.T
        hidden = torch.ones_like(scores, dtype=torch.bool).triu(1)
        return scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(-1) @ x


@pytest.mark.parametrize(("size", "culprits"), [(1, []), (30, []), (1000, ["1"])])
def test_an_overflow_is_predicted_exactly_where_float16_has_one(size, culprits):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 8), Scores(), nn.Linear(8, 2)), torch.randn(4, 8) * size
    peaks = float16_peaks(model, x)
    assert [peak.module for peak in peaks] == ["0", "1.project", "1", "2"]
    assert [peak.module for peak in peaks if peak.overflows] == culprits
    with torch.autocast("cpu", torch.float16):
        assert model(x).isfinite().all() == (not culprits)
    q = model[1].project(model[0](x))
    if culprits:
        assert peaks[2].operator == "mm"
        assert peaks[2].largest == pytest.approx((q @ q.T).abs().max().item(), rel=0.03)


def test_the_search_leaves_the_model_and_the_example_alone():
    model, x = nn.Sequential(nn.ReLU(True), nn.Linear(2, 2), nn.BatchNorm1d(2)), -torch.ones(4, 2)
    assert float16_peaks(model, {"input": x}) == float16_peaks(model, (x,))
    assert model[2].num_batches_tracked == 0 and not model[1]._forward_hooks and x.eq(-1).all()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_peaks_of_a_layer_under_weight_norm():
    layer = nn.utils.weight_norm(nn.Linear(1, 1, bias=False))
    nn.init.constant_(layer.weight_g, 512)
    (peak,) = float16_peaks(nn.Sequential(layer), torch.full((1, 1), 256.0))
    assert (peak.module, peak.largest) == ("0", 2**17)


def test_an_update_needs_a_loss_that_has_a_gradient():
    amp = MixedPrecision(torch.optim.SGD(nn.Linear(1, 1).parameters()))
    with pytest.raises(TypeError, match="with a gradient"):
        amp.scale(torch.ones(()))
    with pytest.raises(RuntimeError, match="no loss"):
        amp.update()


def test_one_tensor_in_float16_is_enough_to_be_refused():
    layer = nn.Linear(1, 1)
    layer.bias.data = layer.bias.data.half()
    with pytest.raises(TypeError, match="keep them in float32"):
        MixedPrecision(torch.optim.SGD(layer.parameters()))
    with pytest.raises(TypeError, match="float16 already"):
        float16_peaks(layer, torch.ones(1))


def test_a_model_without_weights_takes_its_device_from_the_example():
    example = UserDict(input=torch.tensor([3.0], dtype=torch.bfloat16))
    assert [peak.largest for peak in float16_peaks(nn.ReLU(), example)] == [3]
    with pytest.raises(ValueError, match="holds a tensor"):
        float16_peaks(nn.Identity(), 3)


def test_a_view_of_a_large_value_is_not_blamed_for_it():
    assert float16_peaks(nn.Flatten(), torch.full((1, 2, 2), 1e6, dtype=torch.bfloat16)) == []


def test_the_search_does_not_copy_the_weights():
    layer, seen = nn.Linear(1, 1), []
    layer.register_forward_pre_hook(lambda twin, _: seen.extend(twin.parameters()))
    float16_peaks(layer, torch.ones(1))
    assert [one.data_ptr() for one in seen] == [one.data_ptr() for one in layer.parameters()]
