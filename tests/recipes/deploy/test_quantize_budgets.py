"""Which budget is chosen, which samples count, and whether the interval keeps its promise."""

import itertools

import numpy as np
import onnx
import pytest
import scipy.stats
import torch

from torchbook.recipes.deploy.onnx_inspect import summarize
from torchbook.recipes.deploy.quantize import Agreement, Cosine, Metric
from torchbook.recipes.deploy.quantize.defaults import default_budget
from torchbook.recipes.deploy.quantize.samples import rows_in, split
from torchbook.recipes.deploy.quantize.spreads import Spread


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(("right", "count"), [(200, 200), (97, 100), (1, 30)])
def test_the_interval_of_an_agreement_is_the_exact_one(right, count):
    found = Agreement().estimate([(1, 1)] * right + [(0, 1)] * (count - right))
    assert (found.low, found.high) == pytest.approx(
        scipy.stats.binomtest(right, count).proportion_ci(), abs=1e-3
    )


def test_tokens_that_err_together_count_for_less_than_those_that_err_apart():
    together = Agreement().estimate([(1, 50)] * 980 + [(0, 50)] * 20)
    apart = Agreement().estimate([(0.98, 50)] * 1000)
    assert together.mean == pytest.approx(apart.mean) and together.low < 0.97 < 0.975 < apart.low


@pytest.mark.parametrize("count", [30, 400])
def test_the_interval_of_a_cosine_is_that_of_random_weights_with_one_ruined_sample(count):
    random = np.random.default_rng(count)
    cosines = 1 - random.gamma(4, 0.002, count)
    means = random.dirichlet(np.ones(count + 1), 20_000) @ np.append(cosines, 0)
    low = Cosine().estimate([(one, 1) for one in cosines]).low
    assert (means < low).mean() == pytest.approx(0.025, abs=0.004)


# A budget, the score of a healthy sample and of a ruined one, and the most tokens in a sample.
PROMISES = {
    "cosine": (Cosine(), 1, 0, 1),
    "agreement": (Agreement(), 1, 0, 1),
    "agreement by token": (Agreement(), 1, 0, 50),
    "spread": (Spread(), 1, 0, 1),
    "accuracy": (Metric(len, 0.01, reach=1), 0, -1, 1),
    "an error without limit": (Metric(len, 0.1, reach=0.01), 0, -100, 1),
}


@pytest.mark.parametrize("name", PROMISES)
def test_a_file_that_misses_its_budget_passes_one_time_in_twenty_at_the_smallest_size(name):
    budget, healthy, ruined, tokens = PROMISES[name]
    random = np.random.default_rng(0)

    def passes(scores):
        return budget.estimate(scores).low >= budget.least

    sizes = itertools.count(budget.fewest_samples, 4)
    size = next(n for n in sizes if passes([(healthy, tokens)] * n))
    barely = 1.05 * (healthy - budget.least) / (healthy - ruined)
    for share in {0.03, barely if ruined >= -1 else 0.02}:
        # Only the number of ruined samples varies, so every outcome can be weighed by its chance.
        values = healthy - random.uniform(0, 1e-6, size)
        chance = sum(
            scipy.stats.binom.pmf(count, size, share)
            for count in range(12)
            if passes([(ruined, tokens)] * count + [(one, tokens) for one in values[count:]])
        )
        assert chance <= 0.05 / 2, "the verdict's data is shown to two candidates"


@pytest.mark.parametrize(("size", "share"), [(368, 0.009), (1200, 0.002)])
def test_the_promise_holds_in_a_simulation_of_noisy_cosines(size, share):
    random, passed = np.random.default_rng(size), 0
    for _ in range(200):
        cosines = 1 - random.gamma(4, (0.0101 - share) / 4, size)
        cosines[random.random(size) < share] = 0
        passed += Cosine().estimate([(one, 1) for one in cosines]).low >= 0.99
    assert passed <= 200 * 0.05 / 2


def test_a_metric_may_lose_as_much_as_it_is_worth():
    metric = Metric(lambda outputs, _: outputs["y"], 0.1)
    changes = [(1e-4, 1), (-1e-4, 1)] * 150
    lows = [
        metric.fitted([({"y": torch.full((8,), worth)}, {})]).estimate(changes).low
        for worth in (1.0, 100.0)
    ]
    assert lows == pytest.approx([-0.0122, -1.22], rel=0.01)


X, SCORES = {"x": randn(64, 2)}, randn(64, 5)
PRICED = SCORES + torch.tensor([1000, 0, 0, 0, 0])
OUTPUTS = {
    "nothing is known": ({"y": SCORES}, {}, Spread),
    "a name": ({"logits": SCORES}, {}, Agreement),
    "a softmax": ({"y": SCORES.softmax(1)}, {}, Agreement),
    "a log-softmax of pixels": ({"y": randn(64, 3, 4, 4).log_softmax(1)}, {}, Agreement),
    "labels that it predicts": ({"y": SCORES}, {"label": SCORES.argmax(1)}, Agreement),
    "whole numbers": ({"y": SCORES.argmax(1)}, {}, Agreement),
    "labels of something else": ({"y": SCORES}, {"label": SCORES.argmin(1)}, Spread),
    "one column always wins": ({"logits": PRICED}, {"label": PRICED.argmax(1)}, Spread),
    "a name, in unlike units": ({"logits": SCORES * torch.tensor([1e3, 1, 1, 1, 1])}, {}, Spread),
    "independent chances": ({"probabilities": SCORES.sigmoid()}, {}, Spread),
    "a second head": ({"logits": SCORES, "y": SCORES.softmax(1)}, {}, Spread),
    "boxes beside classes": ({"logits": SCORES, "boxes": randn(64, 7, 4)}, {}, Spread),
    "an embedding by name": ({"sentence_embedding": SCORES}, {}, Cosine),
    "unit vectors": ({"y": SCORES / SCORES.norm(dim=1, keepdim=True)}, {}, Cosine),
}


@pytest.mark.parametrize("evidence", OUTPUTS)
def test_outputs_are_class_scores_only_on_evidence(evidence):
    outputs, labels, kind = OUTPUTS[evidence]
    assert type(default_budget([(outputs, X | labels)])) is kind


def test_what_a_model_says_of_itself_outweighs_a_name():
    assert type(default_budget([({"y": SCORES}, X)], True)) is Agreement
    assert type(default_budget([({"logits": SCORES}, X)], False)) is Spread


@pytest.mark.parametrize(("shape", "axis"), [((5,), 1), ((7, 5), 2), ((5, 7), 1), ((5, 3, 3), 1)])
def test_each_column_is_held_to_its_own_spread(shape, axis):
    wanted = randn(64, *shape).double()
    wanted.select(axis, 0).mul_(1e3).add_(1e6)
    small = wanted.select(axis, 3).mul_(1e-3)
    budget, got = Spread().fitted([({"y": wanted}, X)]), wanted.clone()
    got.select(axis, 3).add_(1e-4)
    got.select(axis, 0).add_(1)
    scores = budget.scores({"y": wanted}, {"y": got}, X)
    assert scores == [(pytest.approx(1 - 1e-8 / float(small.var(correction=0))), 1)] * 64


def test_a_constant_column_and_a_free_axis_have_no_spread_of_their_own():
    short, long = (randn(64, length, 3) * torch.tensor([1, 0.1, 0]) for length in (4, 9))
    budget = Spread().fitted([({"y": short}, X), ({"y": long}, X)])
    wanted = long[:, :6]
    got = wanted + torch.tensor([0, 0, 0.01])
    assert budget.scores({"y": wanted}, {"y": got}, X)[0][0] == pytest.approx(0.99, abs=1e-3)
    assert budget.scores({"y": wanted}, {"y": got / 0}, X)[0][0] == 0


def counted(tmp_path, inputs, examples):
    graph = f"({inputs}) => (int64[2] y) {{ y = Shape(input_ids) }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> g {graph}')
    onnx.save(model, tmp_path / "m.onnx")
    parts = split(examples, summarize(tmp_path / "m.onnx"), tmp_path)
    return sum(map(rows_in, parts))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("mask", ["attention_mask", "padding", None])
def test_a_sentence_counts_once_however_it_is_padded(tmp_path, side, mask):
    random = np.random.default_rng(0)
    sentences = [torch.tensor(random.integers(2, 999, random.integers(3, 30))) for _ in range(60)]
    examples = []
    for batch in random.permutation(60 * 30).reshape(-1, 8) % 60:
        rows = [sentences[n] for n in batch]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, True, 1, side)
        masks = {"attention_mask": tokens != 1, "padding": tokens == 1}
        examples.append({"input_ids": tokens} | {name: m.long() for name, m in masks.items()})
    inputs = "int64[N, T] input_ids" + f", int64[N, T] {mask}" * bool(mask)
    assert counted(tmp_path, inputs, examples) == 60


def test_a_repeated_row_of_a_fixed_batch_counts_once(tmp_path):
    rows = torch.arange(30).view(10, 3)
    examples = [rows[start : start + 4] for start in range(7)]
    assert counted(tmp_path, "int64[4, 3] input_ids", examples) == 10
