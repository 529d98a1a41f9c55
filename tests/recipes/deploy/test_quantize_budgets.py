"""Which budget is chosen, which samples count, and whether the interval keeps its promise."""

import itertools

import numpy as np
import onnx
import pytest
import scipy.stats
import torch

from torchbook.recipes.deploy.onnx_inspect import summarize
from torchbook.recipes.deploy.quantize import Accuracy, Agreement, Cosine, Metric, Perplexity
from torchbook.recipes.deploy.quantize.defaults import default_budget
from torchbook.recipes.deploy.quantize.intervals import Forecast
from torchbook.recipes.deploy.quantize.samples import Samples, rows_in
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
    "a metric": (Metric(len, 0.01, reach=1), 0, -1, 1),
    "accuracy": (Accuracy(labelled=("y", "label")), 0, -1, 1),
    "estimated accuracy": (Accuracy(), 0, -1, 1),
    "perplexity": (Perplexity(), 0, -1, 30),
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


@pytest.mark.parametrize(
    ("lost", "gained", "rows"), [(0.006, 0.004, 900), (0.012, 0.001, 3000), (0.02, 0.015, 4000)]
)
def test_the_forecast_is_how_often_the_verdict_passes(lost, gained, rows):
    budget, random = Accuracy(labelled=("y", "label")), np.random.default_rng(rows)
    draws = random.choice([-1, 1, 0], (100, rows), p=[lost, gained, 1 - lost - gained])
    passed = np.mean([budget.is_met(np.stack([one, np.ones(rows)], 1)) for one in draws])
    forecast = Forecast(lost - gained, 0.01, 1, (lost + gained) ** 0.5, 0)
    assert forecast.chance(rows) == pytest.approx(passed, abs=0.15)
    assert passed <= 0.05 or lost - gained < 0.01


def true_log_odds(separation, classes, count=40_000):
    """Of Gaussian classes, so that they are calibrated exactly, and their labels."""
    labels = torch.arange(count) % classes
    x = randn(count, classes) + separation * torch.nn.functional.one_hot(labels)
    return separation * x, labels


@pytest.mark.parametrize("confidence", [0.02, 0.3, 1, 5])
@pytest.mark.parametrize(("separation", "classes"), [(1.5, 2), (3.3, 2), (2.5, 10), (4.5, 10)])
def test_the_estimate_does_not_flatter_a_model_of_any_confidence(confidence, separation, classes):
    old, labels = true_log_odds(separation, classes)
    new = old + 0.5 * separation * randn(*old.shape, seed=1)
    real = float(
        (old.argmax(1) == labels).double().mean() - (new.argmax(1) == labels).double().mean()
    )
    old, new, inputs = {"y": old * confidence}, {"y": new * confidence}, {"x": labels}
    budget = Accuracy().fitted([(old, inputs)])
    assert 0.8 * real < -budget.estimate(budget.scores(old, new, inputs)).mean < 5 * real


def test_labels_mark_both_files_on_the_same_samples():
    old, labels = true_log_odds(2.5, 10, 1000)
    new, labels[:100] = old + randn(1000, 10, seed=1), -100
    budget = Accuracy().fitted([({"y": old}, inputs := {"x": old, "label": labels})])
    result = budget.result(budget.scores({"y": old}, {"y": new}, inputs))
    before, after = (float((one.argmax(1) == labels)[100:].double().mean()) for one in (old, new))
    assert (result.before, result.after) == pytest.approx((before, after))
    assert result.words.startswith(f"accuracy goes from {before:.1%} to {after:.1%} (a loss of")


@pytest.mark.parametrize("noise", [0.03, 0.1, 0.3])
def test_the_smooth_measure_of_few_samples_foretells_the_count_of_many(noise):
    old, _ = true_log_odds(2.5, 10)
    new, few = old + noise * randn(*old.shape, seed=1), {"x": old[:512]}
    budget = Agreement().fitted([({"y": old[:512]}, few)])
    (forecast,) = budget.forecasts(*budget.expected({"y": old[:512]}, {"y": new[:512]}, few))
    assert forecast.loss == pytest.approx(
        float((old.argmax(1) != new.argmax(1)).float().mean()), rel=0.3
    )


def language(count=400):
    tokens = torch.randint(50, (count, 9), generator=torch.Generator().manual_seed(0))
    logits = randn(count, 9, 50) + 3 * torch.nn.functional.one_hot(tokens.roll(-1, 1), 50)
    mask = (torch.arange(9) >= torch.arange(count)[:, None] % 4).long()
    return logits, {"input_ids": tokens, "attention_mask": mask}


def test_a_perplexity_and_a_divergence_are_those_of_torch():
    old, inputs = language()
    new, real = old + randn(*old.shape, seed=1) / 10, inputs["attention_mask"][:, :-1].bool()
    scores = Perplexity().scores({"logits": old}, {"logits": new}, inputs)
    old, new = (one[:, :-1][real].log_softmax(1) for one in (old, new))
    losses = [
        torch.nn.functional.nll_loss(one, inputs["input_ids"][:, 1:][real]) for one in (old, new)
    ]
    divergence = torch.nn.functional.kl_div(new, old, reduction="batchmean", log_target=True)
    result = Perplexity().result(scores)
    assert [result.before, result.after] == pytest.approx(
        [float(x.exp()) for x in losses], rel=1e-5
    )
    assert f"divergence is {divergence:.4f}" in result.words and Perplexity().is_met(scores)


def test_a_language_model_that_differs_fails_even_with_a_lower_perplexity():
    old, inputs = language()
    scores = Perplexity().scores({"logits": old}, {"logits": 1.4 * old}, inputs)
    assert Perplexity().result(scores).after < Perplexity().result(scores).before
    assert Perplexity().is_missed(scores) and Perplexity(max_kl=1).is_met(scores)


def test_only_scores_for_the_next_token_are_a_language_model():
    logits, inputs = language()
    assert type(default_budget([({"logits": logits}, inputs)])) is Perplexity
    assert type(default_budget([({"logits": logits.roll(1, 1)}, inputs)])) is Accuracy


X, SCORES = {"x": randn(64, 2)}, randn(64, 5)
PRICED = SCORES + torch.tensor([1000, 0, 0, 0, 0])
OUTPUTS = {
    "nothing is known": ({"y": SCORES}, {}, Spread),
    "a name": ({"logits": SCORES}, {}, Accuracy),
    "a softmax": ({"y": SCORES.softmax(1)}, {}, Accuracy),
    "a log-softmax of pixels": ({"y": randn(64, 3, 4, 4).log_softmax(1)}, {}, Accuracy),
    "labels that it predicts": ({"y": SCORES}, {"label": SCORES.argmax(1)}, Accuracy),
    "whole numbers": ({"y": SCORES.argmax(1)}, {}, Accuracy),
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
    assert type(default_budget([({"y": SCORES}, X)], True)) is Accuracy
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


def parted(tmp_path, inputs, examples):
    graph = f"({inputs}) => (int64[2] y) {{ y = Shape(input_ids) }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> g {graph}')
    onnx.save(model, tmp_path / "m.onnx")
    samples = Samples(examples, summarize(tmp_path / "m.onnx"), tmp_path, 1 / 8)
    return samples.search, samples.unseen(1e9)


def counted(*given):
    return sum(map(rows_in, parted(*given)))


def test_every_first_part_of_sorted_data_has_each_class(tmp_path):
    rows = torch.stack([torch.arange(3200) // 160, torch.arange(3200)], 1)
    for part in parted(tmp_path, "int64[N, 2] input_ids", [rows]):
        assert len({int(batch.load()["input_ids"][0, 0]) for batch in part[:40]}) == 20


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
