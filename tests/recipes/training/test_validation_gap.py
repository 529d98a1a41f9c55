import copy
import math
import random
from collections import UserDict
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchbook.recipes.training.validation_gap import (
    compare_inputs,
    evaluate,
    shared_samples,
    split_gap,
)

CE = F.cross_entropy


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def cut(seed, *tensors):
    """Batches of random sizes, of which the first has one sample."""
    ends = [1, *sorted(random.Random(seed).sample(range(2, len(tensors[0])), 3))]
    return list(zip(*(one.tensor_split(ends) for one in tensors), strict=True))


def accuracy(scores, target):
    return (scores.argmax(1) == target).float().mean()


@pytest.mark.parametrize("seed", range(5))
def test_any_batches_give_what_one_batch_gives(seed):
    torch.manual_seed(seed)
    model, x, y = nn.Conv1d(2, 3, 1), torch.randn(20, 2, 5), torch.randint(3, (20, 5))
    padded, soft = y.masked_fill(torch.rand(20, 5) < 0.4, -100), torch.rand(20, 3, 5).softmax(1)
    padded[0] = -100
    for loss_fn, target in [
        (CE, padded),
        (nn.CrossEntropyLoss(torch.rand(3), label_smoothing=0.1), padded),
        (nn.NLLLoss(torch.rand(3), ignore_index=1), y),
        (nn.CrossEntropyLoss(torch.rand(3)), soft),
        (nn.BCEWithLogitsLoss(torch.rand(5)), soft),
        (lambda a, b: F.mse_loss(a, b, weight=b**4), soft),
        (lambda a, b: F.l1_loss(a, b, weight=b**4), soft),
        (lambda a, b: F.mse_loss(a[b > 0.2], b[b > 0.2]), soft),
        (lambda a, b: CE(a, b, ignore_index=0, reduction="none").mean(), y),
        (lambda a, b: CE(a, b, reduction="sum") / len(a), y),
        (accuracy, y),
    ]:
        whole = loss_fn(model(x), target).item()
        assert evaluate(model, loss_fn, cut(seed, x, target)) == pytest.approx(whole, abs=1e-5)
    summed = partial(CE, reduction="sum")
    whole = summed(model(x), y).item() / 20
    assert evaluate(model, summed, cut(seed, x, y)) == pytest.approx(whole, rel=1e-5)


def test_a_model_with_its_own_loss_is_weighted_by_its_real_tokens():
    class Language(nn.Embedding):
        def forward(self, input_ids, labels):
            return {"loss": CE(super().forward(input_ids)[:, :-1].mT, labels[:, 1:])}

    model, tokens = Language(6, 6), torch.randint(6, (9, 7))
    labels = tokens.masked_fill(tokens < 2, -100)
    data = [UserDict(input_ids=x, labels=y) for x, y in cut(0, tokens, labels)]
    assert evaluate(model, None, data) == pytest.approx(model(tokens, labels)["loss"].item())


@pytest.mark.parametrize("given", [list, iter])
def test_the_gap_is_three_plain_evaluations(given):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout()).eval()
    train, validation = ((torch.randn(8, 4) + n, torch.randint(3, (8,))) for n in (1, 2))
    gap = split_gap(model, CE, given([train]), given([validation]))

    quiet, held_out = (CE(model(x), y).item() for x, y in (train, validation))
    logged = CE(model.train()(train[0]), train[1]).item()
    assert (gap.train_in_train_mode, gap.train, gap.validation) == (logged, quiet, held_out)
    assert (gap.from_mode, gap.from_data) == (quiet - logged, held_out - quiet)


def assert_nothing_changes(device):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout()).to(device)
    data = TensorDataset(torch.randn(8, 4, device=device), torch.randint(3, (8,)))
    own = DataLoader(data, 4, shuffle=True, generator=torch.Generator())
    loaders = own, DataLoader(data, 4, shuffle=True)

    def state():
        generators = [torch.get_rng_state(), own.generator.get_state()]
        generators += [device == "cuda" and torch.cuda.get_rng_state()]
        return copy.deepcopy([model.state_dict(), generators, [one.training for one in model]])

    before = state()
    assert split_gap(model, CE, *loaders).from_data == pytest.approx(0, abs=1e-5)
    assert len(shared_samples(*loaders)) == 8
    assert max(one.shift for one in compare_inputs(*loaders)) < 1e-9
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


def test_nothing_of_the_callers_changes():
    assert_nothing_changes("cpu")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_nothing_changes_on_a_gpu():
    assert_nothing_changes("cuda")


@pytest.mark.parametrize("seed", range(10))
def test_shared_samples_are_those_that_a_double_loop_finds(seed):
    torch.manual_seed(seed)
    x, extra, y = torch.randint(2, (40, 2, 2)).float(), torch.randint(2, (40,)), torch.arange(40)
    expected = {}
    for n in range(20):
        for m in range(20):
            if torch.equal(x[20 + n], x[m]) and extra[20 + n] == extra[m]:
                expected.setdefault(n, m)
    train = [{"x": a, "extra": b, "y": c} for a, b, c in cut(seed, x[:20], extra[:20], y[:20])]
    rest = cut(seed + 1, x[20:].bfloat16(), extra[20:], y[20:])
    validation = [{"y": c, "extra": b, "x": a} for a, b, c in rest]
    assert 0 < len(expected) < 20 and shared_samples(train, validation) == expected


def test_samples_are_compared_by_value_and_shape():
    zeros = torch.zeros(1, 2, 3)
    assert shared_samples(zeros, [[-zeros], [zeros.mT], [zeros + 1e-30]]) == {0: 0}


@pytest.mark.parametrize("seed", range(6))
def test_the_statistics_are_those_of_the_whole_sets(seed):
    torch.manual_seed(seed)
    axis, others = [(1, (0, 2)), (-1, (0, 1)), (None, (0, 1, 2))][seed % 3]
    sets = torch.randn(20, 3, 4) + 1e4, torch.randint(256, (9, 3, 4), dtype=torch.uint8)
    loaders = [cut(seed, x, x.long(), x.float()) for x in sets]
    channels = compare_inputs(*loaders, axis=axis)

    (std, mean), (other_std, other_mean) = (
        [one.flatten() for one in torch.std_mean(x.double(), others, correction=0)] for x in sets
    )
    assert [(one.input, one.channel) for one in channels] == [("0", n) for n in range(len(std))]
    assert [one.shift for one in channels] == pytest.approx((mean - other_mean).abs() / std)
    assert [one.spread for one in channels] == pytest.approx(other_std / std)


def test_a_constant_channel_matches_only_itself():
    train, validation = torch.full((6, 2), 0.1), torch.tensor([[0.1, 1], [0.1, 2]])
    same, other = compare_inputs(cut(0, train), validation)
    assert (same.shift, same.spread, other.shift, other.spread) == (0, 1, math.inf, math.inf)


def test_bad_input_is_named():
    x, y, model = torch.randn(4, 3), torch.arange(4) % 3, nn.Identity()
    for message, call in {
        "gave no batch": lambda: evaluate(model, CE, []),
        "no target counts": lambda: evaluate(model, CE, (x, y * 0 - 100)),
        "samples on axis 0": lambda: evaluate(model, lambda a, b: a.mean(), (x.T, y)),
        "a batch needs tensors": lambda: shared_samples([(["text"], y)], (x, y)),
        "NaN or infinity": lambda: compare_inputs(x, x / 0),
        "changes its size": lambda: compare_inputs([(x, y), (x[:, :2], y)], x),
        "{'0': 3} in training, {'0': 2} in": lambda: compare_inputs(x, x[:, :2]),
        "ids have no statistics": lambda: compare_inputs((y, y), (y, y)),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_a_batch_whose_last_tensor_has_another_length_is_refused():
    batches = [({"a": torch.ones(2, 1), "b": torch.ones(3, 1)}, torch.ones(2))]
    with pytest.raises(ValueError, match="samples on axis 0"):
        shared_samples(batches, batches)


def test_a_nested_input_is_named_by_its_whole_path():
    batches = [({"views": [torch.ones(2, 1), torch.ones(3, 1)]}, torch.ones(2))]
    with pytest.raises(ValueError, match=r"views\.1"):
        shared_samples(batches, batches)
