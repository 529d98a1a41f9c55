"""The search, its proof and its explanations. The goal is size, or the clock is the test's own."""

import errno
import itertools
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from torchbook.recipes.deploy.compare_models import OnnxFile, RunError
from torchbook.recipes.deploy.onnx_export import quietly, saving
from torchbook.recipes.deploy.ort_threads import Timing
from torchbook.recipes.deploy.quantize import (
    Accuracy,
    Agreement,
    Cosine,
    Metric,
    damage,
    hold_to_budget,
    quantize,
    search,
    source_lines,
    workshop,
)
from torchbook.recipes.deploy.quantize.forms import Form

CENTRES = torch.randn(5, 32, generator=torch.Generator().manual_seed(0))


def data(count=600, seed=0):
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(5, (count,), generator=random)
    return CENTRES[labels] + torch.randn(count, 32, generator=random) / 2, labels


def loader(count=600):
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data(count)), 50)


class Net(nn.Module):
    def __init__(self, outlier=1):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.head = nn.Linear(32, 96), nn.Linear(96, 5)
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(96, 96), nn.ReLU()) for _ in range(3))
        )
        optimizer = torch.optim.Adam(self.parameters(), 3e-3)
        for x, labels in [data()] * 25:
            optimizer.zero_grad()
            nn.functional.cross_entropy(self(x), labels).backward()
            optimizer.step()
        with torch.no_grad():  # the same function, with one channel far larger
            self.loud = int(self.blocks[0](self.first(x)).mean(0).argmax())
            self.blocks[0][0].weight[self.loud] *= outlier
            self.blocks[0][0].bias[self.loud] *= outlier
            self.blocks[1][0].weight[:, self.loud] /= outlier

    def forward(self, x):
        return self.head(self.blocks(self.first(x)))


def exported(model, file, x=CENTRES):
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch"}}}
    with quietly():
        torch.onnx.export(model.eval(), (x,), file, dynamo=False, opset_version=20, **names)
    return file


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    return exported(Net(), tmp_path_factory.mktemp("float") / "model.onnx")


@pytest.fixture
def clock(monkeypatch):
    """Sets the speed-up of each kind of file, known by an operator that only it has."""

    def set_speeds(**speeds):
        def speed(self, files, rows, carefully=False):
            kinds = {node.op_type for node in onnx.load(files[0]).graph.node}
            found = max((speeds[kind] for kind in kinds & {*speeds}), default=0.5)
            return workshop.Speed(found, found)

        monkeypatch.setattr(workshop.Workshop, "speed", speed)

    set_speeds()
    return set_speeds


def agreement_on_fresh_data(first, second):
    x = {"x": data(2000, seed=7)[0]}
    choices = [OnnxFile(file)(x)["y"].argmax(1) for file in (first, second)]
    return float((choices[0] == choices[1]).float().mean())


def test_a_verified_file_is_small_and_meets_its_budget_on_fresh_data(healthy, tmp_path, clock):
    report = quantize(healthy, loader(), tmp_path / "q.onnx", goal="size")
    assert report.budget == "a loss of at most 1 point of accuracy, by the labels"
    assert "accuracy goes from 100.0% to 100.0% (a loss of at most 0.7" in str(report)
    assert report.size_ratio == report.files[0].stat().st_size / healthy.stat().st_size < 0.25
    assert report.interval[0] >= -0.01 and 500 < report.samples < 540
    assert agreement_on_fresh_data(healthy, report.files[0]) >= 0.99
    assert list(tmp_path.iterdir()) == report.files


def test_an_outlier_is_smoothed_away_and_named(tmp_path, clock):
    clock(MatMulInteger=2)
    model = Net(outlier=3000)
    file, locate = exported(model, tmp_path / "m.onnx"), source_lines(model, CENTRES)
    report = quantize(file, loader(), tmp_path / "q.onnx", goal="speed", locate=locate)
    assert (report.method, report.kept_float) == ("dynamic int8", []), report
    for told in (report.smoothed[0], *report.findings):
        assert (told.module, told.file) == ("blocks.1.0", __file__)
        assert told.line == Net.forward.__code__.co_firstlineno + 1
        assert f"input channel {model.loud} is an outlier" in str(told)
    assert [finding.id for finding in report.findings] == ["quantize-outlier"]
    assert agreement_on_fresh_data(file, report.files[0]) >= 0.99


def test_a_harmless_outlier_is_not_said_to_ruin_anything(tmp_path, clock):
    report = quantize(exported(Net(12), tmp_path / "m.onnx"), loader(), tmp_path / "q.onnx")
    assert (report.verdict, report.findings) == ("verified", []), report
    assert "smallest" in report.notes[0]


class Fragile(nn.Module):
    """`fine` is large and harmless. The answer is a small difference in the outputs of `touchy`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.touchy = nn.Linear(32, 32)
        self.touchy.weight.data[16:] = self.touchy.weight.data[:16] + torch.randn(16, 32) / 300
        self.touchy.bias.data[16:] = self.touchy.bias.data[:16]
        self.fine = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 256))

    def forward(self, x):
        first, second = self.touchy(x).chunk(2, 1)
        return self.fine((first - second) * 100)


def test_only_the_layer_that_nothing_repairs_retreats(tmp_path, clock):
    clock(MatMulInteger=2)
    file = exported(model := Fragile(), tmp_path / "m.onnx")
    report = quantize(file, [data(2000)[0]], tmp_path / "q.onnx", budget=Cosine(0.997))
    assert [layer.module for layer in report.kept_float] == ["touchy"], report
    assert report.trials[0].outcome == search.MISSES and report.size_ratio < 0.32
    x = data(500, seed=7)[0]
    assert (
        torch.cosine_similarity(OnnxFile(report.files[0])({"x": x})["y"], model(x)).mean() > 0.997
    )


@pytest.mark.parametrize("units", [5, 40, 1000])
def test_ranking_takes_a_fixed_number_of_runs_and_finds_the_culprit(units):
    own = dict(enumerate(np.random.default_rng(units).uniform(1, 2, units)))
    true = own | {3: 1e5}
    own[3], runs = 2.5, []

    def distance(plan):
        runs.append(plan)
        return sum(true[number] for number, form in enumerate(plan) if form is Form.INT8)

    found = damage.damage_of((Form.INT8,) * units, own, distance)
    assert len(runs) == min(units, damage.MOST_RUNS)
    assert found == pytest.approx({n: one / sum(true.values()) for n, one in true.items()})


def test_a_busy_core_does_not_change_the_choice(healthy, tmp_path, monkeypatch):
    def timings(calls, rounds):
        """The candidate does half the work, and waits for a core in each of its rounds."""
        return dict(
            zip(calls, [Timing((2.0,) * rounds, 2), Timing((9.0,) * rounds, 1)], strict=True)
        )

    monkeypatch.setattr(workshop, "time_in_turn", timings)
    report = quantize(healthy, loader(), tmp_path / "q.onnx", threads=1)
    assert (report.method, report.speedup) == ("dynamic int8", 2), report


def test_a_slower_file_is_never_handed_over_and_an_older_one_stays(healthy, tmp_path, clock):
    (tmp_path / "q.onnx").write_text("older")
    report = quantize(healthy, loader(), tmp_path / "q.onnx", goal="speed")
    assert (report.verdict, report.findings[0].id) == ("refused", "quantize-no-gain")
    assert "Tried dynamic int8" in str(report) and "0.50x the speed" in str(report)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["older"]


def test_the_verdict_reads_as_many_samples_as_it_needs(healthy, tmp_path, clock, monkeypatch):
    monkeypatch.setattr(workshop.Workshop, "affordable", lambda *_: 0)  # as for a heavy model
    clock(MatMulInteger=2)
    used = {}
    for least in (0.98, 0.9985):
        seeds = itertools.count()
        endless = (data(64, seed) for seed in seeds)
        options = {"budget": Agreement(least), "are_shuffled": True}
        used[least] = quantize(healthy, endless, tmp_path / "q.onnx", **options).samples
        assert next(seeds) * 64 < 12_000
    assert used[0.98] < 400 and used[0.9985] > 2460, "3.69 / 0.0015"


def lucky_search(file, stage):
    """The metric accepts any file on the search's samples, and only the float one elsewhere."""
    searched, original = set(), OnnxFile(file)

    def metric(outputs, example):
        keys = example["x"].sum(1).tolist()
        searched.update(keys if "never saw" not in stage[-1] and len(stage) > 2 else [])
        is_float = torch.equal(outputs["y"], original({"x": example["x"]})["y"])
        return [float(is_float or key in searched) for key in keys]

    def progress(message):
        stage.extend([message] * bool(message))

    return {"budget": Metric(metric, 0.05), "progress": progress}


def test_the_verdict_rests_on_samples_that_the_search_never_saw(healthy, tmp_path, clock):
    options = lucky_search(healthy, [""])
    report = quantize(healthy, loader(), tmp_path / "q.onnx", goal="size", **options)
    assert (report.verdict, report.findings[0].id) == ("refused", "quantize-budget")
    assert report.score < -0.9 and not report.notes


def test_a_loser_is_judged_once_and_the_time_limit_is_named(healthy, tmp_path, clock, monkeypatch):
    clock(MatMulInteger=2)
    stage = [""]

    def now():
        return np.inf if any("never saw" in message for message in stage) else 0

    monkeypatch.setattr(workshop, "time", SimpleNamespace(monotonic=now))
    report = quantize(healthy, loader(), tmp_path / "q.onnx", **lucky_search(healthy, stage))
    assert report.findings[0].cause.count("dynamic int8 does not pass") == 1
    assert (report.verdict, report.notes) == ("refused", ["The time limit ended the search early."])


def test_labels_in_another_order_are_not_trusted(healthy, tmp_path, clock):
    x, labels = data()
    report = quantize(healthy, [(x, (labels + 1) % 5)], tmp_path / "q.onnx", are_classes=True)
    assert report.budget.endswith("estimated without labels") and report.before is None
    assert (
        "The labels were not used, as the float model gets only 0% of them right." in report.notes
    )


def test_a_metric_gets_the_labels(healthy, tmp_path, clock):
    def accuracy(outputs, example):
        return outputs["y"].argmax(1) == example["label"]

    report = quantize(healthy, loader(), tmp_path / "q.onnx", budget=Metric(accuracy, 0.02))
    assert (report.verdict, report.budget) == ("verified", "a drop of at most 0.02 in accuracy")
    assert (report.before, report.after) == (1, 1) and "accuracy goes from 1 to 1" in report.result


@pytest.mark.parametrize("examples", [[data(100)], [data(100)] * 9])
def test_too_few_samples_are_refused_and_repeats_do_not_count(healthy, tmp_path, examples):
    report = quantize(healthy, examples, tmp_path / "q.onnx")
    assert report.findings[0].id == "quantize-too-few"
    assert "about 43" in report.findings[0].cause


def test_the_time_limit_ends_the_search(healthy, tmp_path):
    report = quantize(healthy, loader(), tmp_path / "q.onnx", time_limit=1e-9)
    assert report.findings[0].id == "quantize-time"


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([{"image": CENTRES}], r"have \['image'\], and lack the input \['x'\]"),
        ([CENTRES, CENTRES[:, :9]], r"example 2: x has the shape \(5, 9\)"),
        ([CENTRES.byte()], "x is uint8, and the model takes float32"),
        ([CENTRES.log()], "x holds NaN"),
        ([torch.zeros(500, 32)], "all alike"),
        ([], "no examples"),
    ],
)
def test_bad_data_is_named(healthy, tmp_path, examples, message):
    with pytest.raises(ValueError, match=message):
        quantize(healthy, examples, tmp_path / "q.onnx")
    assert not list(tmp_path.iterdir())


class Convolutions(nn.Sequential):
    def forward(self, x):
        return super().forward(x.unflatten(3, (-1, 2)).flatten(3)).mean((2, 3))


@pytest.mark.parametrize("fastest", ["QuantizeLinear", "Cast"])
def test_free_axes_and_their_guards_survive(tmp_path, clock, fastest):
    torch.manual_seed(0)
    clock(**{fastest: 2})
    model = Convolutions(nn.Conv2d(3, 24, 3), nn.BatchNorm2d(24), nn.ReLU(), nn.Conv2d(24, 24, 3))
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 3: "width"}}, "dynamo": False}
    with quietly():
        torch.onnx.export(model.eval(), (torch.rand(2, 3, 8, 8),), tmp_path / "m.onnx", **axes)
    report = quantize(
        tmp_path / "m.onnx", [torch.rand(900, 3, 8, 8)], tmp_path / "q.onnx", budget=Cosine()
    )
    assert report.verdict == "verified", report
    file, x = OnnxFile(report.files[0]), torch.rand(5, 3, 8, 14)
    assert torch.cosine_similarity(*file({"x": x}).values(), model(x)).min() > 0.99
    with pytest.raises(RunError):
        file({"x": x[..., :13]})


def test_padding_is_not_judged_and_the_worst_output_decides():
    random = np.random.default_rng(0)
    wanted = {n: torch.tensor(random.normal(size=(2, 3, 4))) for n in ("a", "b")}
    inputs = {"attention_mask": torch.tensor([[1, 1, 0], [1, 1, 1]])}
    got = {name: tensor.clone() for name, tensor in wanted.items()}
    got["a"][0, 2], got["b"][1] = 99, -got["b"][1]
    assert Cosine().scores(wanted, got, inputs) == [(1, 1), (pytest.approx(-1), 1)]
    assert Agreement().scores(wanted, got, inputs) == [(1, 2), (0, 3)]


def test_a_model_that_is_too_large_for_one_file_comes_out_in_two(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(saving, "SINGLE_FILE_BYTES", 10_000)
    files = saving.save(onnx.load(exported(Net(), tmp_path / "one.onnx")), tmp_path / "m.onnx")
    report = quantize(files[0], loader(), tmp_path / "out" / "q.onnx", goal="size")
    assert sorted((tmp_path / "out").iterdir()) == report.files and len(report.files) == 2
    files[1].unlink()
    assert agreement_on_fresh_data(tmp_path / "one.onnx", report.files[0]) >= 0.99


def blurred(folder, noise):
    model = Net()
    model.head.weight.data += noise * torch.randn(5, 96, generator=torch.Generator().manual_seed(1))
    with quietly():  # with other names than the float file's
        torch.onnx.export(
            model,
            (CENTRES,),
            folder / "b.onnx",
            dynamo=False,
            input_names=["a"],
            dynamic_axes={"a": {0: "batch"}},
        )
    return folder / "b.onnx"


@pytest.mark.parametrize(
    ("noise", "count", "verdict"),
    [(0.001, 600, "same"), (2, 600, "different"), (0.001, 100, "undecided")],
)
def test_a_file_from_elsewhere_is_held_to_the_same_budget(healthy, tmp_path, noise, count, verdict):
    other, (x, labels) = blurred(tmp_path, noise), data(count)
    held = hold_to_budget(healthy, other, loader(count), budget=Accuracy())
    (logits,) = OnnxFile(other)({"a": x}).values()
    assert (held.verdict, held.samples) == (verdict, count), held
    assert held.after == pytest.approx(float((logits.argmax(1) == labels).float().mean()))


def test_a_file_as_the_default_exporter_writes_it_has_its_weights_beside_it(tmp_path, clock):
    with quietly():
        torch.onnx.export(Net().eval(), (CENTRES,), tmp_path / "m.onnx", output_names=["y"])
    whole = sum(file.stat().st_size for file in tmp_path.iterdir())
    assert (tmp_path / "m.onnx.data").stat().st_size > whole / 2
    batches = list(zip(*(part.split(5) for part in data()), strict=True))
    report = quantize(tmp_path / "m.onnx", batches, tmp_path / "out" / "q.onnx", goal="size")
    assert report.size_ratio == report.files[0].stat().st_size / whole < 0.4, report
    (tmp_path / "m.onnx.data").unlink()
    assert OnnxFile(report.files[0])({"x": CENTRES})["y"].argmax(1).tolist() == [0, 1, 2, 3, 4]


class Regressor(nn.Module):
    """A price, which int8 keeps, beside a rate that is the small difference of two large sums."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.head = nn.Linear(32, 256), nn.Linear(256, 3)
        self.first.weight.data[128:] = self.first.weight.data[:128] + torch.randn(128, 32) / 2000
        self.head.weight.data[1, 128:] = -self.head.weight.data[1, :128]
        self.head.bias.data[0] = 1000

    def forward(self, x):
        return self.head(self.first(x))


def test_a_regressor_with_one_large_column_keeps_its_small_ones(tmp_path, clock):
    model, x = Regressor(), data(2000, seed=7)[0]
    file = exported(model, tmp_path / "m.onnx")
    report = quantize(file, [data()[0]], tmp_path / "q.onnx", goal="size")
    assert "each column" in report.budget and search.MISSES in str(report.trials), report
    wanted, got = model(x).detach(), OnnxFile(report.files[0])({"x": x})["y"]
    assert (((got - wanted) ** 2).mean(0) / wanted.var(0)).max() < 0.02


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), RuntimeError("parsing")])
def test_a_full_disk_is_not_blamed_on_the_budget(healthy, tmp_path, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(workshop, "build", fail)
    if not isinstance(error, OSError):
        assert quantize(healthy, loader(), tmp_path / "q.onnx").verdict == "refused"
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=4096))
    with pytest.raises(OSError, match="No space left"):
        quantize(healthy, loader(), tmp_path / "q.onnx")
    assert not list(tmp_path.iterdir())
