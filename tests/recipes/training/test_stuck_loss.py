import copy
import math
import random
from collections import UserDict
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from torchbook.recipes.training.stuck_loss import (
    Copy,
    dead_units,
    first_loss,
    generators_kept,
    on_a_copy,
    overfit_batch,
    step_sizes,
    sweep_rates,
)

CE = F.cross_entropy
CHECKS = {
    "first_loss": lambda *given, optimizer=None: first_loss(*given),
    "dead_units": lambda *given, optimizer=None: dead_units(*given),
    "overfit_batch": partial(overfit_batch, steps=3),
    "sweep_rates": partial(sweep_rates, steps=3, rates=[0.01, 0.1]),
    "step_sizes": step_sizes,
}
every_check = pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def network(*middle):
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.ReLU(), nn.Linear(8, 3))


def batch(size=12):
    return torch.randn(size, 4), torch.arange(size) % 3


def plain_loop(model, optimizer, batches):
    losses = []
    for x, y in batches:
        optimizer.zero_grad()
        losses.append(CE(model(x), y))
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]


def random_loss(kind, rng):
    """A loss of raw scores with random options, the scores' shape, and targets."""
    shape = (20, rng.randint(2, 4), *[3] * rng.randint(0, 2))
    options = {"reduction": rng.choice(["mean", "sum"])}
    if kind in ("hard", "soft", "nll"):
        options["weight"] = rng.choice([None, torch.rand(shape[1]).double() + 0.1])
        target = torch.randn(shape).double().softmax(1)
        if kind != "soft":
            target, options["ignore_index"] = target.argmax(1), rng.choice([-100, 0])
            target[:3] = options["ignore_index"]
        if kind == "nll":
            return lambda x, y: F.nll_loss(x.log_softmax(1), y, **options), shape, target
        return nn.CrossEntropyLoss(label_smoothing=rng.choice([0, 0.2]), **options), shape, target
    target = torch.rand(shape).double()
    if kind in ("mse", "l1"):
        return (nn.MSELoss if kind == "mse" else nn.L1Loss)(**options), shape, target
    options["weight"] = rng.choice([None, torch.rand(shape).double()])
    if kind == "bce":
        return lambda x, y: F.binary_cross_entropy(x.sigmoid(), y, **options), shape, target
    positive = rng.choice([None, 3 * torch.rand(shape[1:]).double()])
    return nn.BCEWithLogitsLoss(pos_weight=positive, **options), shape, target.round()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", ["hard", "soft", "nll", "bce", "logits", "mse", "l1"])
def test_the_guesses_are_what_the_loss_gives_for_zeros_and_for_a_fitted_constant(kind, seed):
    torch.manual_seed(seed)
    loss_fn, shape, target = random_loss(kind, random.Random(seed))
    scores = torch.randn(shape).double()
    start = first_loss(nn.Identity(), loss_fn, (scores, target))

    guess = torch.zeros(shape[1], *[1] * (len(shape) - 2)).double().requires_grad_()
    assert start.loss == pytest.approx(loss_fn(scores, target).item())
    assert start.uniform == pytest.approx(loss_fn(guess.expand(shape), target).item())
    optimizer = torch.optim.Rprop([guess], lr=0.1)
    for _ in range(60):
        optimizer.zero_grad()
        (loss := loss_fn(guess.expand(shape), target)).backward()
        optimizer.step()
    assert start.constant == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)


def test_only_a_distribution_over_the_classes_counts_as_probabilities():
    x, y = batch()
    last = [nn.Softmax(1), nn.Softmax(0), nn.LogSoftmax(1), nn.Sigmoid(), nn.Identity()]
    seen = [first_loss(network().append(one), CE, (x, y)).given_probabilities for one in last]
    assert seen == [True, False, False, False, False]
    assert not first_loss(nn.Identity(), CE, (x - x.mean(1, True) + 0.25, y)).given_probabilities


@pytest.mark.filterwarnings("ignore:Using a target size", "ignore:size_average")
@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda x, y: x.square().mean(), "made 0 such calls"),
        (lambda x, y: CE(x, y) + CE(x, y), "made 2 such calls"),
        (lambda x, y: CE(x, y) * 1.01, "changes the result of cross_entropy"),
        (lambda x, y: CE(x, y, reduction="none").mean(), "changes the result"),
        (lambda x, y: CE(x, y, size_average=False), "pass reduction="),
        (lambda x, y: CE(x, y * 0, ignore_index=0), "all are ignored"),
        (lambda x, y: F.mse_loss(x[:, :1], y.float()), r"\(12, 1\) .* \(12,\), which it broadc"),
        (lambda x, y: F.l1_loss(x, x + 1, weight=x.abs()), "weighted MSE or L1"),
        (partial(CE, reduction="none"), r"one number, and returned shape \(12,\)"),
        (lambda x, y: CE(x, y).item(), "returned float"),
    ],
)
def test_a_loss_without_known_guesses_is_refused(loss_fn, message):
    with pytest.raises(ValueError, match=message):
        first_loss(network(), loss_fn, batch())


def test_overfitting_is_the_plain_loop_with_the_optimisers_own_state():
    model, one = network(nn.BatchNorm1d(8), nn.Dropout()), batch()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)  # replaces the optimiser's step
    plain_loop(model, optimizer, [batch()])
    losses = overfit_batch(model, CE, [one, batch()], optimizer=optimizer, steps=5)
    assert losses == plain_loop(model, optimizer, [one] * 5)
    with torch.no_grad():
        losses = overfit_batch(model, CE, one)
    assert losses == plain_loop(model, torch.optim.Adam(model.parameters()), [one] * 200)


@pytest.mark.parametrize("given", [list, iter])
def test_a_sweep_is_one_plain_run_for_each_rate_and_keeps_the_ratio_of_groups(given):
    def sgd(model, rate):
        groups = [{"params": model[0].parameters(), "lr": rate / 4}]
        return torch.optim.SGD([*groups, {"params": model[2].parameters()}], lr=rate)

    model, data = network(), [batch() for _ in range(4)]
    options = {"optimizer": sgd(model, 7), "rates": [0.01, 0.5], "steps": 10}
    reached = sweep_rates(model, CE, given(data), **options)
    assert list(reached) == [0.01, 0.5]
    for rate, loss in reached.items():
        twin = copy.deepcopy(model)
        losses = plain_loop(twin, sgd(twin, rate), (data * 3)[:10])
        assert loss == pytest.approx(sum(losses[-2:]) / 2)


def test_a_run_that_overflows_ends_there_even_if_the_warm_up_starts_at_zero():
    model, data = nn.Linear(4, 4), (torch.randn(8, 4), torch.randn(8, 4))
    at_rest, wild = (torch.optim.SGD(model.parameters(), lr=rate) for rate in (0, 1e9))
    assert sweep_rates(model, F.mse_loss, data, optimizer=at_rest, rates=[1e9]) == {1e9: math.inf}
    *finite, last = overfit_batch(model, F.mse_loss, data, optimizer=wild)
    assert all(map(math.isfinite, finite)) and not math.isfinite(last)


@pytest.mark.parametrize("seed", range(8))
def test_dead_units_are_those_that_were_silenced(seed):
    rng = random.Random(seed)
    layer, shape = [
        (nn.Linear(4, 8), (50, 4)),
        (nn.Linear(4, 8), (50, 8, 4)),
        (nn.Conv1d(4, 8, 1), (50, 4, 8)),
        (nn.Conv2d(4, 8, 1), (50, 4, 8, 8)),
    ][seed % 4]
    silenced = rng.sample(range(8), rng.randint(1, 7))
    layer.bias.data.zero_()[silenced] = -100
    model = nn.Sequential(layer, rng.choice([nn.ReLU(), nn.ReLU(inplace=True), nn.ReLU6()]))
    data = torch.randn(shape), torch.zeros(50)
    assert dead_units(model, lambda x, y: x.relu().sum(), data) == {"1": len(silenced) / 8}


def test_each_call_of_a_relu_is_apart_and_one_batch_that_fires_is_enough():
    class Twice(nn.Module):
        def forward(self, x):
            return F.relu(x) + (-x).relu()

    data = [(torch.tensor([row]), torch.tensor([0])) for row in ([1.0, 0, 0, -1], [0.0, 1, 0, 0])]
    assert dead_units(Twice(), CE, data) == {"Twice": 0.5, "Twice (call 2)": 0.75}
    assert dead_units(Twice(), CE, data, limit=1)["Twice"] == 0.75


def test_step_sizes_agree_with_autograd_and_say_why_a_weight_stays():
    model, (x, y) = network(), batch()
    model[0].bias.requires_grad_(False)
    model.spare = nn.Parameter(torch.ones(1))
    model[2].bias.data.zero_()
    optimizer = torch.optim.SGD(model[2].parameters(), lr=0.3)
    sizes = step_sizes(model, CE, (x, y), optimizer=optimizer)

    assert {name: one.state for name, one in sizes.items()} == {
        "spare": "no gradient",
        "0.weight": "not in the optimiser",
        "0.bias": "frozen",
        "2.weight": "stepped",
        "2.bias": "stepped",
    }
    CE(model(x), y).backward()
    weight = model[2].weight
    assert sizes["2.weight"].gradient == pytest.approx(weight.grad.square().mean().sqrt().item())
    expected = (0.3 * weight.grad.norm() / weight.norm()).item()
    assert sizes["2.weight"].update == pytest.approx(expected, rel=1e-4)
    assert (sizes["0.weight"].update, sizes["2.bias"].update) == (0, math.inf)


def test_a_sparse_gradient_is_measured_like_a_dense_one():
    model, data = nn.Embedding(9, 3), (torch.tensor([1, 1, 4]), torch.tensor([0, 2, 1]))
    options = {"optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}
    dense = step_sizes(model, CE, data, **options)["weight"].gradient
    model.sparse = True
    assert step_sizes(model, CE, data, **options)["weight"].gradient == pytest.approx(dense)


class Noisy(nn.Module):
    def forward(self, x):
        self.kept = x * (1 + random.random() + np.random.rand())
        return self.kept


def assert_nothing_changes(check, device):
    model = network(nn.BatchNorm1d(8), nn.Dropout(), Noisy(), nn.BatchNorm1d(8)).to(device)
    model.insert(0, nn.ELU(inplace=True))
    model[2].eval().requires_grad_(False)
    optimizer, (x, y) = torch.optim.Adam(model.parameters()), batch()
    plain_loop(model, optimizer, [(x.to(device, copy=True), y.to(device))])
    loader = DataLoader(TensorDataset(x, y), 6, shuffle=True, generator=torch.Generator())
    loss_fn = nn.CrossEntropyLoss(torch.ones(3, device=device))

    def state():
        tensors = [x, model.state_dict(), optimizer.state_dict()["state"]]
        tensors += [[one.grad for one in model.parameters()], loader.generator.get_state()]
        tensors += [torch.get_rng_state(), device == "cuda" and torch.cuda.get_rng_state()]
        modes = [(one.training, len(one._forward_pre_hooks)) for one in model.modules()]
        rest = modes, random.getstate(), str(np.random.get_state()), optimizer.param_groups[0]["lr"]
        return copy.deepcopy(tensors), rest

    before = state()
    for data in (loader, (x, y)):
        check(model, loss_fn, data, optimizer=optimizer)
    torch.testing.assert_close(state()[0], before[0], rtol=0, atol=0)
    assert state()[1] == before[1]
    plain_loop(model, optimizer, [(x.to(device), y.to(device))])


@every_check
def test_nothing_of_the_callers_changes(check):
    assert_nothing_changes(check, "cpu")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@every_check
def test_a_model_on_a_gpu_takes_batches_from_the_cpu(check):
    assert_nothing_changes(check, "cuda")


def test_the_copy_trains_but_keeps_a_layer_that_was_set_to_eval():
    model, (x, y) = network(nn.BatchNorm1d(8)), batch()
    model[1].eval()
    assert first_loss(model, CE, (x, y)).loss == CE(model(x), y).item()
    assert first_loss(model.eval(), CE, (x, y)).loss == CE(model.train()(x), y).item()


def test_a_copy_that_reaches_the_original_is_refused_before_it_changes_it():
    model = network(nn.BatchNorm1d(8))
    with pytest.raises(ValueError, match="reaches the original"):
        overfit_batch(model, lambda x, y: CE(x, y) + model[0].weight.norm(), batch())
    model[0].register_forward_hook(lambda layer, x, output: model[1](output))
    with pytest.raises(ValueError, match="reaches the original"):
        first_loss(model, CE, batch())
    assert model[0].weight.grad is None and model[1].num_batches_tracked == 0


@every_check
def test_every_form_of_batch_gives_the_same(check):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, x, shift, labels=None):
            logits = self.net(x + shift)
            return {"logits": logits} if labels is None else {"loss": CE(logits, labels)}

    model, (x, y) = Pair(), batch()
    named = UserDict(x=x, shift=x)
    forms = [(CE, [x, x, y]), (CE, (named, y)), (CE, named | {"y": y}), (None, (x, x, y))]
    forms += [(None, named | {"labels": y}), (CE, DataLoader(TensorDataset(x, x, y), 12))]
    expected = check(model, CE, (x, x, y))
    assert all(check(model, *form) == expected for form in forms)


def test_a_language_model_is_held_to_its_shifted_unpadded_labels():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.tensor([[9, 1, 2, 1, 2, 0]])
    data = {"input_ids": tokens, "labels": tokens.masked_fill(tokens == 0, -100)}
    start = first_loss(model, None, data)
    assert (start.uniform, start.constant) == pytest.approx((math.log(50), math.log(2)))
    assert {one.state for one in step_sizes(model, None, data).values()} == {"stepped"}
    with pytest.raises(ValueError, match="returned no loss"):
        first_loss(model, None, {"input_ids": tokens})
    with pytest.raises(ValueError, match="ran no ReLU"):
        dead_units(model, None, data)


def test_bad_input_is_named():
    model, data = network(), batch()
    widths = [(torch.randn(3, width), torch.arange(3)) for width in (3, 4)]
    for message, call in {
        "gave no batch": lambda: sweep_rates(model, CE, []),
        "a batch must be": lambda: first_loss(model, CE, data[0]),
        "steps must be": lambda: overfit_batch(model, CE, data, steps=0),
        "at least one batch": lambda: dead_units(model, CE, data, limit=0),
        "positive numbers": lambda: sweep_rates(model, CE, data, rates=[0.1, 0]),
        "has no graph": lambda: step_sizes(model, lambda x, y: CE(x.detach(), y), data),
        "requires a gradient": lambda: step_sizes(network().requires_grad_(False), CE, data),
        "lazy": lambda: first_loss(nn.LazyLinear(3), CE, data),
        "width of ReLU changes": lambda: dead_units(nn.ReLU(), CE, widths),
        "LBFGS": lambda: step_sizes(model, CE, data, optimizer=torch.optim.LBFGS([model[0].bias])),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_the_generator_of_a_loader_and_that_of_its_batch_sampler_are_put_back():
    own, samplers = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1)
    batches = BatchSampler(RandomSampler(range(6), generator=samplers), 2, drop_last=False)
    loader = DataLoader(range(6), batch_sampler=batches, generator=own)
    before = own.get_state(), samplers.get_state()
    with generators_kept(loader):
        list(loader)
    torch.testing.assert_close((own.get_state(), samplers.get_state()), before)


def test_a_dicts_inputs_are_all_but_its_target_wherever_that_stands():
    assert Copy.split({"a": 1, "labels": 2, "b": 3}) == ({"a": 1, "b": 3}, 2)


def test_a_model_may_return_its_loss_alone_and_gets_a_copy_of_a_nested_mapping():
    class Total(nn.Module):
        def forward(self, first, more):
            return first.sum() + more["x"].add_(1).sum()

    x = torch.ones(2)
    assert Copy(Total(), None, None).loss((x, UserDict(x=x))) == 6
    assert x.tolist() == [1, 1]


def test_the_last_layer_and_the_last_weight_of_the_original_are_guarded():
    model = network()
    model[-1].kept = model(batch()[0])
    with on_a_copy(model, CE) as twin:
        assert torch.equal(twin.model[-1].kept, model[-1].kept)
        with pytest.raises(ValueError, match="reaches the original"):
            model[-1](torch.ones(8))
        with pytest.raises(ValueError, match="reaches the original"):
            model[-1].bias.sum().backward()


def test_the_units_of_an_image_are_its_channels_even_without_a_convolution():
    images = torch.ones(2, 4, 3, 3)
    images[:, 0] = -1
    assert dead_units(nn.ReLU(), F.mse_loss, (images, images)) == {"ReLU": 0.25}


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is (deprecated|not supported)")
def test_units_inside_torchscript_are_not_passed_over():
    model = network(torch.jit.trace(nn.ReLU(), torch.ones(8)))
    with pytest.raises(ValueError, match="TorchScript"):
        dead_units(model, CE, batch())


@pytest.mark.parametrize(
    ("scores", "target"),
    [
        (torch.tensor([0.25, 0.75]), torch.tensor(1)),
        (torch.tensor([[[0.25] * 3, [0.75] * 3]]), torch.tensor([[0, 1, 1]])),
        (torch.tensor([[0.25, 0.75002]]), torch.tensor([1])),
    ],
)
def test_probabilities_are_seen_at_any_rank_and_despite_rounding(scores, target):
    start = first_loss(nn.Identity(), CE, (scores, target))
    assert start.given_probabilities and start.uniform == pytest.approx(math.log(2))
