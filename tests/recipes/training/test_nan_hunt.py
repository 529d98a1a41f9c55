"""Each fault is planted at a known module, line and sample, which the hunt has to name."""

import copy
import math
import pickle
import random
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchbook.recipes.training.nan_hunt import NanGuard, NonFiniteError

GPU = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def network(function):
    """Positive weights and no bias, so a sample's sign and its zeros reach `function`."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6, bias=False), Apply(function), nn.Linear(6, 1))
    nn.init.uniform_(model[0].weight, 0.1, 0.2)
    return model


def batch(value=None, samples=(4,)):
    x = torch.rand(6, 6, generator=torch.Generator().manual_seed(1)) + 1
    if value is not None:
        x[list(samples)] = value
    return x


def hunt(model, *args, loss=None, **kwargs):
    def mean_square(x):
        return model(x).square().mean()

    with pytest.raises(NonFiniteError) as caught:
        NanGuard(model).backward(loss or mean_square, *args, **kwargs)
    return caught.value


def logarithm(x):
    return x.log()  # planted


def overflow(x):
    powers = x.exp()  # planted
    return powers / powers.sum(1, keepdim=True)


def root(x):
    return x.sqrt()  # planted


def bad_branch(x):
    roots = x.sqrt()  # planted
    return torch.where(x > 0, roots, 0)


def masked_row(x):
    scores = x.masked_fill(x < 0, -math.inf)
    return scores.softmax(1)  # planted


def time_first(x):
    return x.T.contiguous().log().T  # planted


def flattened(x):
    return x.T.flatten().log().view(6, -1).T  # planted


def one_by_one(x):
    return torch.stack([row.log() for row in x])  # planted


def in_place_on_a_view(x):
    y = x.clone()
    y[:, :2].sqrt_()  # planted
    return y + 1


def after_harmless_ones(x):
    weights = x.masked_fill(torch.arange(6, device=x.device) == 0, -math.inf).softmax(1)
    unused = (-x.detach().abs()).log().nan_to_num()
    return weights + unused + x.log()  # planted


def into_empty_memory(x):
    y = torch.empty_like(x)
    y[:, :3] = x[:, :3].log()  # planted
    y[:, 3:] = x[:, 3:]
    return y


def checkpointed(x):
    return checkpoint(root, x, use_reentrant=False)


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.sqrt())
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (2 * ctx.saved_tensors[0])  # planted


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize(
    ("function", "value", "phase"),
    [
        (logarithm, -1, "forward"),
        (logarithm, 0, "forward"),
        (overflow, 500, "forward"),
        (masked_row, -1, "forward"),
        (time_first, -1, "forward"),
        (flattened, -1, "forward"),
        (one_by_one, -1, "forward"),
        (after_harmless_ones, -1, "forward"),
        (into_empty_memory, -1, "forward"),
        (root, 0, "backward"),
        (bad_branch, -1, "forward"),
        (in_place_on_a_view, 0, "backward"),
        (checkpointed, 0, "backward"),
        (Root.apply, 0, "backward"),
    ],
)
@pytest.mark.parametrize("samples", [(4,), (0, 5)])
def test_a_planted_fault_is_found(function, value, phase, samples, device):
    error = hunt(network(function).to(device), batch(value, samples).to(device))
    origin = error.origin
    assert (origin.phase, origin.module, origin.samples) == (phase, "1", samples)
    assert origin.file == __file__ and origin.code.endswith("# planted") and not error.others
    assert f"{__file__}:{origin.line}" in str(error) and "Module:  1" in str(error)
    assert ("missed the loss" in origin.what) == (function is bad_branch)


@pytest.mark.parametrize("function", [logarithm, time_first, flattened])
def test_the_sample_is_found_in_a_model_that_takes_only_one_batch_size(function):
    model = network(lambda x: function(x.view(6, 6)))
    assert hunt(model, batch(-1)).origin.samples == (4,)


def test_code_outside_the_model_has_a_line_and_no_module():
    model = network(torch.relu)
    origin = hunt(model, batch(0), loss=lambda x: root(model[0](x)).mean()).origin
    assert (origin.phase, origin.module, origin.samples) == ("backward", None, (4,))
    assert origin.code.endswith("# planted") and "SqrtBackward" in origin.what


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_bad_data_is_named_though_batchnorm_spreads_it(value):
    model = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 1))
    before, x = copy.deepcopy(model.state_dict()), batch()
    x[2, 5] = value
    origin = hunt(model, data={"image": x}, loss=lambda data: model(data["image"]).mean()).origin
    assert (origin.phase, origin.samples, origin.module) == ("data", (2,), "0")
    assert origin.what.startswith("argument data['image'] holds")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_missing_labels_that_are_masked_properly_are_not_blamed():
    model, y = network(logarithm), torch.tensor([1, math.nan, 1, 1, 1, 1])

    def loss(x, y):
        known = y.isfinite()
        return F.mse_loss(model(x)[known, 0], y[known])

    assert NanGuard(model).backward(loss, batch(), y).isfinite()
    error = hunt(model, batch(-1), y, loss=loss)
    assert (error.origin.phase, error.origin.samples, error.others) == ("forward", (4,), [])


def test_a_mask_that_is_passed_in_is_not_blamed_for_an_overflow():
    model, mask = network(torch.relu), torch.full((6, 6), -math.inf).triu(1)

    def loss(x, mask):
        return (mask + model[0](x).exp()).softmax(1).square().sum()

    error = hunt(model, batch(500), mask, loss=loss)
    assert (error.origin.what, error.others) == ("exp made infinity", [])
    mask[3] = -math.inf
    origin = hunt(model, batch(), mask, loss=loss).origin
    assert (origin.what, origin.samples) == ("_softmax made NaN from a mask's infinities", (3,))


def test_two_causes_are_both_named_in_order():
    model = network(lambda x: x.log() + (x - 1e-3).sqrt())
    error = hunt(model, batch(-1))
    assert [one.what for one in [error.origin, *error.others]] == ["log made NaN", "sqrt made NaN"]
    assert pickle.loads(pickle.dumps(error)).others == error.others


def test_a_weight_that_was_already_bad_is_named():
    model = network(torch.relu)
    model[2].bias.data.fill_(math.nan)
    origin = hunt(model, batch()).origin
    assert (origin.phase, origin.what, origin.module) == ("weights", "2.bias holds NaN", "2")


def test_no_sample_is_named_where_all_fail_or_chance_decides():
    assert hunt(network(logarithm), -batch()).origin.samples == ()
    model = network(lambda x: F.dropout(x, 0.05).log())
    torch.manual_seed(3)
    origin = hunt(model, batch()).origin
    assert (origin.what, origin.samples) == ("log made infinity", ())


def test_the_replay_sees_the_batch_as_it_arrived():
    model = network(logarithm)
    origin = hunt(model, batch(0.4), loss=lambda x: model(x.sub_(0.9)).mean()).origin
    assert origin.samples == (4,)


def test_a_failure_that_does_not_repeat_gets_no_cause():
    model, factors = network(torch.relu), [1, math.nan]
    origin = hunt(model, batch(), loss=lambda x: model(x).mean() * factors.pop()).origin
    assert (origin.phase, origin.line) == ("unknown", None) and "was finite" in origin.what
    factors = [math.nan]
    origin = hunt(model, batch(), loss=lambda x: model(x).mean() * factors.pop()).origin
    assert origin.phase == "unknown" and "IndexError" in origin.what


def train(model, optimizer, batches):
    guard = NanGuard(model, optimizer)
    for x in batches:
        optimizer.zero_grad()
        guard.backward(lambda x: model(x).mean(), x)
        guard.step()  # planted


def test_an_optimizer_that_divides_zero_by_zero():
    model = network(torch.relu)
    with pytest.raises(NonFiniteError, match=r"0\.weight: .*NaN in the weight.*eps=0") as caught:
        train(model, torch.optim.Adam(model.parameters(), eps=0), [-batch()])
    origin = caught.value.origin
    assert (origin.phase, origin.module) == ("optimizer", "0") and origin.code.endswith("planted")


def test_a_running_square_that_overflows_behind_finite_weights():
    model = network(torch.relu)
    with pytest.raises(NonFiniteError, match="infinity in its exp_avg_sq") as caught:
        train(model, torch.optim.Adam(model.parameters()), [batch(), batch(), batch(1e25)])
    assert caught.value.step == 2 and all(one.isfinite().all() for one in model.parameters())


def test_a_gradient_spoilt_after_backward_is_not_put_down_to_the_update():
    model = network(torch.relu)
    guard = NanGuard(model, torch.optim.SGD(model.parameters()))
    guard.backward(lambda x: model(x).mean(), batch())
    model[2].bias.grad.fill_(math.nan)
    with pytest.raises(NonFiniteError, match=r"unknown: 2\.bias: its gradient was spoilt outside"):
        guard.step()
    torch.testing.assert_close(model.state_dict(), network(torch.relu).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_micro_batches_count_from_the_last_clearing_and_steps_from_a_checkpoint(set_to_none):
    model = network(logarithm)
    guard = NanGuard(model, torch.optim.SGD(model.parameters()))
    guard.load_state_dict({"steps": 7})
    guard.backward(lambda x: model(x).mean(), batch())
    guard.step()
    for values in ([None] * 3, [None] * 2):
        model.zero_grad(set_to_none)
        for value in values:
            guard.backward(lambda x: model(x).mean(), batch(value))
    with pytest.raises(NonFiniteError, match="in step 8, micro-batch 2\n"):
        guard.backward(lambda x: model(x).mean(), batch(-1))
    assert guard.state_dict() == {"steps": 8}


def scaled_step(model, x, scale=2.0**40):
    optimizer = torch.optim.SGD(model.parameters())
    scaler = torch.amp.GradScaler(x.device.type, init_scale=scale)
    guard = NanGuard(model, optimizer, scaler=scaler)

    def loss(x):
        with torch.autocast(x.device.type, torch.float16):
            return model(x).float().square().mean()

    guard.backward(loss, x)
    guard.step()
    scaler.update()
    return scaler.get_scale() / scale


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize(("scale", "value"), [(2.0**40, None), (1.0, 5000)])
def test_an_overflow_that_a_smaller_scale_cures_is_skipped_in_silence(scale, value, device):
    model = network(torch.relu).to(device)
    before = copy.deepcopy(model.state_dict())
    assert scaled_step(model, batch(value).to(device), scale) == 0.5
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize(
    ("function", "value", "phase"),
    [(root, 0, "backward"), (bad_branch, -1, "forward"), (logarithm, -1, "forward")],
)
def test_a_real_nan_is_found_behind_an_overflow(function, value, phase, device):
    with pytest.raises(NonFiniteError) as caught:
        scaled_step(network(function).to(device), batch(value).to(device))
    origin = caught.value.origin
    assert (origin.phase, origin.module, origin.samples) == (phase, "1", (4,))
    assert origin.code.endswith("# planted") and not caught.value.others


def test_a_mask_that_autocast_makes_infinite_is_not_blamed():
    mask = torch.full((6, 6), torch.finfo(torch.float32).min).triu(1)

    def attend(x):
        heads = x[None, None]
        return F.scaled_dot_product_attention(heads, heads, heads, mask)[0, 0]

    model = network(lambda x: root(attend(x) * 0))
    with pytest.raises(NonFiniteError) as caught:
        scaled_step(model, batch())
    assert "SqrtBackward" in caught.value.origin.what and not caught.value.others


def test_a_bad_weight_is_named_though_autocast_has_cached_its_copy():
    model = network(torch.relu)
    model[2].bias.data.fill_(math.nan)
    with torch.autocast("cpu", torch.bfloat16):
        assert hunt(model, batch()).origin.what == "2.bias holds NaN"


def test_the_replay_draws_the_same_numbers_from_python_and_numpy():
    numpy = pytest.importorskip("numpy")
    model, draws = network(logarithm), []

    def loss(x):
        draws.append((random.random(), numpy.random.rand()))
        return model(x).mean()

    hunt(model, batch(-1), loss=loss)
    assert len(draws) > 1 and len(set(draws)) == 1


def test_huge_but_finite_values_and_sparse_gradients_are_no_alarm():
    model = network(torch.relu)
    train(model, torch.optim.SGD(model.parameters(), 1e-30), [batch(1e25)])
    table = nn.Embedding(9, 2, sparse=True)
    train(table, torch.optim.SGD(table.parameters()), [torch.tensor([1, 2])])
    assert model[0].weight.grad.square().isinf().any() and table.weight.grad.is_sparse


def test_a_healthy_run_is_the_same_bit_for_bit():
    plain = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 1))
    guarded, batches = copy.deepcopy(plain), torch.randn(4, 6, 6)
    torch.manual_seed(0)
    train(guarded, torch.optim.Adam(guarded.parameters()), batches)
    torch.manual_seed(0)
    optimizer = torch.optim.Adam(plain.parameters())
    for x in batches:
        optimizer.zero_grad()
        plain(x).mean().backward()
        optimizer.step()
    torch.testing.assert_close(guarded.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(6))
def test_faults_at_random_places_in_torchs_transformer(seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 3), torch.randn(5, 5, 8)
    index, sample = choose.randrange(3), choose.randrange(5)
    name, phase = choose.choice(["linear1", "norm2"]), choose.choice(["forward", "backward"])
    keep = torch.ones(5, 1, 1)
    keep[sample], now = 0, {}
    fault = logarithm if phase == "forward" else root
    inner = model.layers[index].get_submodule(name)
    planted = nn.Sequential(inner, Apply(lambda h: fault((h.square() + 1) * now["keep"])))
    model.layers[index].set_submodule(name, planted)

    def loss(x, keep):
        now["keep"] = keep
        return model(x, mask=nn.Transformer.generate_square_subsequent_mask(5))[..., 0].mean()

    origin = hunt(model, x, keep, loss=loss).origin
    assert (origin.phase, origin.module) == (phase, f"layers.{index}.{name}.1")
    assert origin.samples == (sample,) and origin.code.endswith("# planted")


def test_bad_input_is_refused():
    model = network(torch.relu)
    with pytest.raises(TypeError, match="one element"):
        NanGuard(model).backward(model, batch())
    with pytest.raises(ValueError, match="needs the optimizer"):
        NanGuard(model).step()


def test_a_softmax_is_not_blamed_for_a_nan_that_infinite_data_made_before_it():
    model = nn.Sequential(Apply(lambda x: (x - x).softmax(1)), nn.Linear(6, 1))
    origin = hunt(model, batch(-math.inf)).origin
    assert (origin.phase, origin.samples) == ("data", (4,))


def test_the_last_weight_of_the_optimizer_is_checked_though_it_is_not_the_models():
    model, scale = nn.Linear(1, 1), torch.zeros((), requires_grad=True)
    guard = NanGuard(model, torch.optim.SGD([*model.parameters(), scale]))
    with pytest.raises(NonFiniteError) as caught:
        guard.backward(lambda x: model(x).sum() + root(scale), torch.ones(2, 1))
    assert caught.value.origin.phase == "backward" and "planted" in caught.value.origin.code


def test_a_gradient_of_the_last_weight_that_was_spoilt_stops_the_update():
    model = nn.Linear(1, 1)
    guard = NanGuard(model, torch.optim.SGD(model.parameters()))
    guard.backward(lambda x: model(x).sum(), torch.ones(2, 1))
    model.bias.grad.fill_(math.nan)
    with pytest.raises(NonFiniteError, match="bias"):
        guard.step()
    assert model.bias.isfinite().all()


def test_clearing_one_gradient_does_not_start_a_new_step():
    model = network(logarithm)
    guard = NanGuard(model)
    guard.backward(lambda x: model(x).sum(), batch())
    model[2].bias.grad = None
    with pytest.raises(NonFiniteError) as caught:
        guard.backward(lambda x: model(x).sum(), batch(-1))
    assert caught.value.micro_batch == 1


def test_a_long_list_of_samples_is_counted():
    x = torch.ones(20, 6)
    x[:13] = -1
    assert "8, 9 and 3 more" in str(hunt(network(logarithm), x))


def test_two_scalers_and_a_sharded_layer_are_refused():
    scaler = torch.amp.GradScaler("cpu")
    with pytest.raises(ValueError, match="not both"):
        NanGuard(nn.Linear(1, 1), scaler=scaler, amp=SimpleNamespace(scaler=scaler))
    sharded = type("FSDPModule", (nn.Module,), {})()
    with pytest.raises(TypeError, match="FSDP"):
        NanGuard(nn.Sequential(nn.Linear(1, 1), sharded))


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/meeting", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_under_ddp_a_healthy_step_passes_and_a_fault_names_its_rank(one_rank):
    model = nn.parallel.DistributedDataParallel(network(logarithm))
    guard = NanGuard(model, torch.optim.SGD(model.parameters()))
    guard.backward(lambda x: model(x).sum(), batch())
    guard.step()
    with pytest.raises(NonFiniteError) as caught:
        guard.backward(lambda x: model(x).sum(), batch(-1))
    assert (caught.value.rank, caught.value.step, caught.value.origin.samples) == (0, 1, (4,))


def test_a_guard_on_the_module_inside_ddp_is_refused(one_rank):
    model = nn.parallel.DistributedDataParallel(network(logarithm))
    with pytest.raises(TypeError, match="with the DDP wrapper"):
        NanGuard(model.module).backward(lambda x: model(x).sum(), batch())


def test_a_replay_does_not_call_the_other_ranks(one_rank):
    def summed(x):
        dist.all_reduce(x.detach())
        return x.log()

    model = nn.parallel.DistributedDataParallel(network(summed))
    assert "needs the other ranks" in str(hunt(model, batch(-1)))


def test_an_update_that_spoils_only_the_last_weight_is_found():
    model = nn.Linear(1, 1)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": 3e38}]
    guard = NanGuard(model, torch.optim.SGD(groups))
    guard.backward(lambda x: model(x).sum(), torch.ones(4, 1))
    with pytest.raises(NonFiniteError, match="bias"):
        guard.step()
