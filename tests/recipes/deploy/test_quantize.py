"""The search, its proof and its explanations. The goal is size, or the clock is the test's own."""

import errno
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from torchbook.recipes.deploy.compare_models import OnnxFile, RunError
from torchbook.recipes.deploy.onnx_export import quietly
from torchbook.recipes.deploy.quantize import (
    Agreement,
    Cosine,
    Metric,
    methods,
    pipeline,
    quantize,
    search,
    source_lines,
)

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
        def speedup(self, runner, batch, rounds):
            kinds = {node.op_type for node in onnx.load(runner._session._model_path).graph.node}
            return (max((speeds[kind] for kind in kinds & {*speeds}), default=0.5),) * 3

        monkeypatch.setattr(search.Search, "speedup", speedup)

    set_speeds()
    return set_speeds


def agreement_on_fresh_data(first, second):
    x = {"x": data(2000, seed=7)[0]}
    choices = [OnnxFile(file)(x)["y"].argmax(1) for file in (first, second)]
    return float((choices[0] == choices[1]).float().mean())


def test_a_verified_file_is_small_and_meets_its_budget_on_fresh_data(healthy, tmp_path, clock):
    report = quantize(healthy, loader(), tmp_path / "q.onnx", goal="size")
    assert (report.verdict, report.budget) == ("verified", "agreement of at least 0.98"), report
    assert report.size_ratio == report.files[0].stat().st_size / healthy.stat().st_size < 0.3
    assert report.interval[0] >= 0.98 and 380 < report.samples < 420
    assert agreement_on_fresh_data(healthy, report.files[0]) >= 0.98
    assert list(tmp_path.iterdir()) == report.files


def test_an_outlier_layer_is_kept_in_float_and_named(tmp_path, clock):
    clock(MatMulInteger=2)
    model = Net(outlier=3000)
    file, locate = exported(model, tmp_path / "m.onnx"), source_lines(model, CENTRES)
    report = quantize(file, loader(), tmp_path / "q.onnx", goal="speed", locate=locate)
    assert report.trials[0].score < 0.8
    (kept,) = report.kept_float
    assert (kept.module, kept.file) == ("blocks.1.0", __file__)
    assert kept.line == Net.forward.__code__.co_firstlineno + 1
    assert f"input channel {model.loud} is an outlier" in kept.why
    assert agreement_on_fresh_data(file, report.files[0]) >= 0.98


def test_the_outlier_is_named_even_where_another_method_avoids_it(tmp_path, clock):
    report = quantize(exported(Net(300), tmp_path / "m.onnx"), loader(), tmp_path / "q.onnx")
    assert report.verdict == "verified", report
    assert "smallest" in report.notes[0]
    assert [one.module for one in report.findings + report.kept_float] == ["blocks.1.0"]


def test_an_overflow_of_float16_is_explained(tmp_path, clock):
    clock(Cast=2, MatMulInteger=0)
    with pytest.MonkeyPatch.context() as patch:
        every = methods.methods_for
        patch.setitem(quantize.__globals__, "methods_for", lambda *given: every(*given)[-1:])
        report = quantize(exported(Net(1e6), tmp_path / "m.onnx"), loader(), tmp_path / "q.onnx")
    assert any("float16 overflows" in kept.why for kept in report.kept_float), report


def test_a_slower_file_is_never_handed_over_and_an_older_one_stays(healthy, tmp_path, clock):
    (tmp_path / "q.onnx").write_text("older")
    report = quantize(healthy, loader(), tmp_path / "q.onnx", goal="speed")
    assert (report.verdict, report.findings[0].id) == ("refused", "quantize-no-gain")
    assert "Tried dynamic int8" in str(report) and "0.50x the speed" in str(report)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["older"]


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


@pytest.mark.parametrize(
    ("cpu_saturates", "method"), [(False, "dynamic int8"), (True, "dynamic int8, reduced range")]
)
def test_a_loser_is_judged_once_and_the_time_limit_is_named(
    healthy, tmp_path, clock, monkeypatch, cpu_saturates, method
):
    monkeypatch.setattr(pipeline, "saturates", lambda _: cpu_saturates)
    clock(MatMulInteger=2)
    stage = [""]

    def now():
        return np.inf if any("never saw" in message for message in stage) else 0

    monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=now))
    report = quantize(healthy, loader(), tmp_path / "q.onnx", **lucky_search(healthy, stage))
    assert report.findings[0].cause.count(f"{method} scores") == 1
    assert (report.verdict, report.notes) == ("refused", ["The time limit ended the search early."])


def test_a_metric_gets_the_labels(healthy, tmp_path, clock):
    def accuracy(outputs, example):
        return outputs["y"].argmax(1) == example["label"]

    report = quantize(healthy, loader(), tmp_path / "q.onnx", budget=Metric(accuracy, 0.02))
    assert (report.verdict, report.budget) == ("verified", "a drop of at most 0.02 in accuracy")


@pytest.mark.parametrize("examples", [[data(100)], [data(100)] * 9])
def test_too_few_samples_are_refused_and_repeats_do_not_count(healthy, tmp_path, examples):
    report = quantize(healthy, examples, tmp_path / "q.onnx")
    assert report.findings[0].id == "quantize-too-few"
    assert "about 28" in report.findings[0].cause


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


@pytest.mark.parametrize(("channels", "block"), [(96, 32), (99, 33), (37, 37), (9, 9)])
def test_a_large_weight_of_a_convolution_coarsens_only_its_own_block(tmp_path, channels, block):
    torch.manual_seed(0)
    model, units = nn.Conv1d(channels, 4, 1, bias=False), torch.eye(channels)[:, :, None]
    weights = model.weight.data[:, :, 0].uniform_(-1, 1)
    weights[0, 0] = 127
    source, target = tmp_path / "prepared.onnx", tmp_path / "q.onnx"
    layers = methods.prepare(exported(model, tmp_path / "m.onnx", units), source)
    (method,) = (m for m in methods.methods_for(layers, False, False) if "only int8" in m.name)
    method(source, target, (), None)
    errors = (OnnxFile(target)({"x": units})["y"][:, :, 0].T - weights).abs().flatten()
    assert 0.25 < errors[:block].max() <= 0.5
    assert errors[block:].max() <= 0.5 / 127


def test_padding_is_not_judged_and_the_worst_output_decides():
    random = np.random.default_rng(0)
    wanted = {n: torch.tensor(random.normal(size=(2, 3, 4))) for n in ("a", "b")}
    inputs = {"attention_mask": torch.tensor([[1, 1, 0], [1, 1, 1]])}
    got = {name: tensor.clone() for name, tensor in wanted.items()}
    got["a"][0, 2], got["b"][1] = 99, -got["b"][1]
    assert Cosine().scores(wanted, got, inputs) == [(1, 1), (pytest.approx(-1), 1)]
    kept = Agreement().keep(wanted, inputs)
    assert Agreement().scores(kept, got, inputs) == [(1, 2), (0, 3)]


def test_only_an_x86_without_vnni_gets_a_reduced_range():
    cpus = [["avx2"], ["avx2", "avx512_vnni"], ["avx2", "avx_vnni"], ["neon"]]
    assert list(map(methods.saturates, cpus)) == [True, False, False, False]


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

    monkeypatch.setattr(methods.Method, "__call__", fail)
    if not isinstance(error, OSError):
        assert quantize(healthy, loader(), tmp_path / "q.onnx").verdict == "refused"
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=4096))
    with pytest.raises(OSError, match="No space left"):
        quantize(healthy, loader(), tmp_path / "q.onnx")
    assert not list(tmp_path.iterdir())
