"""Models whose Python decides by values. Files are checked here on inputs of the test's own."""

import builtins
import inspect
import itertools
import math
import random
import sys

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

from torchbook.recipes.deploy.verified_export import verified_export
from torchbook.recipes.deploy.verified_export.decisions import paths
from torchbook.recipes.deploy.verified_export.sizes.formulas import fit_formulas

onnxruntime = pytest.importorskip("onnxruntime")
SCALES = [(1, 0), (0.3, 0), (1, 0.3), (4, -2), (255, 0), (1, 700), (1, 4e4), (1, 5e8), (1e22, 0)]


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.fc, self.limit = function, nn.Linear(8, 8), 300.0
        self.heads = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))

    def forward(self, x):
        return self.function(self, x)


@pytest.fixture
def export(tmp_path):
    def run(function, exporter="legacy", **options):
        options = {"dynamic": {0: {0: "batch"}}, "exporters": [exporter]} | options
        model = Net(function).eval()
        return verified_export(model, torch.rand(4, 8), tmp_path / "model.onnx", **options)

    return run


def errors_of(report, function):
    """The file must be right on each input, or raise an error. Returns those errors."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(report.files[0], options, ["CPUExecutionProvider"])
    model, errors = Net(function), []
    for batch, (scale, shift) in itertools.product((1, 2, 3, 7, 40), SCALES):
        x = torch.rand(batch, 8) * scale + shift
        try:
            actual = session.run(None, {"x": x.numpy()})
        except Exception as error:
            errors.append(str(error))
            continue
        with torch.no_grad():
            expected = [torch.as_tensor(one) for one in tree_leaves(model(x))]
        for got, wanted in zip(actual, expected, strict=True):
            largest = float(wanted.abs().max()) if wanted.numel() else 0
            torch.testing.assert_close(torch.tensor(got), wanted, rtol=0, atol=1e-5 * largest)
    return errors


def culprit(function):
    lines, first = inspect.getsourcelines(function)
    (line,) = [first + i for i, text in enumerate(lines) if text.rstrip().endswith("# culprit")]
    return line


def pixels(m, x):
    if x.max() > 1:
        x = x / 255
    return m.fc(x)


def nested_threshold(m, x):
    if x.max() > 1 and x.min() > m.limit:
        x = x / m.limit
    return m.fc(x)


def beyond_every_probe(m, x):
    y = m.fc(x)
    return y * 2 if y.abs().sum().item() > 1e20 else y


def nothing_selected(m, x):
    kept = x[x[:, 0] > 0.5]
    if len(kept) == 0:
        return x.new_zeros(8)
    return m.fc(kept).mean(0)


def rarely_selects(m, x):
    kept = x[x[:, 0] > 50]
    return x + kept.mean(0) if kept.numel() else x


def idle_experts(m, x):
    weight, choice = m.fc(x).softmax(-1).max(-1)
    out = torch.zeros_like(x)
    for number, expert in enumerate(m.heads):
        rows = torch.where(choice == number)[0]
        if rows.numel() == 0:
            continue
        out[rows] = expert(x[rows]).relu() * weight[rows, None]
    return out


def only_looks_like_a_skip(m, x):
    if (x > 1000).any():
        x = x.clamp(max=m.limit)
    return m.fc(x)


def at_most_five(m, x):
    scores = x[x > 0.5]
    return scores.topk(min(5, len(scores)))[0], len(scores)


def largest_index_as_a_size(m, x):
    index = (x[:, 0].abs().clamp(max=3) * 3).long()
    return torch.zeros(int(index.max()) + 1, 8).index_add(0, index, m.fc(x))


def head_by_argmax(m, x):
    return m.heads[m.fc(x).mean(0)[:3].argmax().item()](x)


def head_from_a_dict(m, x):
    return {0: m.heads[0], 1: m.heads[1]}[int(x.mean() > 0.7)](x)


def stops_early(m, x):
    steps = [x]
    for number in range(3):
        steps.append(m.fc(steps[-1]).tanh())
        if (steps[-1][:, number] > 0.2).all():
            break
    return torch.stack(steps[1:])


def numbers_from_a_list(m, x):
    a, b = x[0, :2].tolist()
    count = before = x[x > 0.5].numel()
    count += 1
    return (x * a if a > b else x * math.sqrt(abs(b))) + torch.tensor([a, b]).sum(), before / count


def size_inside_a_rare_branch(m, x):
    if x.max() > 1e20:
        return -x if x.shape[0] > 5 else x * 2
    return m.fc(x)


def threshold_inside_a_branch_on_the_size(m, x):
    if len(x) > 5 and m.fc(x).data.abs().max() > 1e20:
        return -x
    return m.fc(x)


def clamps_only_large_batches(m, x):
    return m.fc(x.clamp(max=m.limit * 1e6) if x.shape[0] > 5 else x)


def keeps_numbers_for_a_plot(m, x):
    y = m.fc(x)
    m.shown, m.logged = y.detach().numpy()[0], round(float(y.mean()), 3)
    return y


WHOLE = [
    pixels,
    nested_threshold,
    beyond_every_probe,
    nothing_selected,
    rarely_selects,
    idle_experts,
    only_looks_like_a_skip,
    at_most_five,
    largest_index_as_a_size,
    head_by_argmax,
    head_from_a_dict,
    stops_early,
    numbers_from_a_list,
    size_inside_a_rare_branch,
    threshold_inside_a_branch_on_the_size,
    clamps_only_large_batches,
    keeps_numbers_for_a_plot,
]


@pytest.mark.parametrize(
    ("function", "exporter"),
    [(one, "legacy") for one in WHOLE]
    + [(one, "dynamo") for one in (beyond_every_probe, nothing_selected, at_most_five)],
)
def test_every_side_is_in_the_file(function, exporter, export):
    report = export(function, exporter)
    assert (report.verdict, report.conditions, report.findings) == ("verified", [], []), report
    assert errors_of(report, function) == []
    onnx.checker.check_model(report.files[0], full_check=True)
    weight = Net(function).fc.weight.detach()
    stored = sum(
        report.files[0].read_bytes().count(w.numpy().tobytes()) for w in (weight, weight.T)
    )
    assert stored <= 1
    if function is idle_experts:
        assert not any("under an If" in repair for repair in report.repairs)
    if function is beyond_every_probe:
        assert "No probe takes 1 of the paths" in report.notes[0]
    assert not {"int", "len", "min"} & globals().keys() and math is sys.modules["math"]


def test_steps_before_and_after_a_branch_are_written_once(export):
    def late(m, x):
        y = m.fc(x)
        y = m.heads[0](y) if x.max() > 1 else y
        return m.heads[1](y).view(len(y), 2, 4).softmax(-1)

    report = export(late)
    kinds = [node.op_type for node in onnx.load(report.files[0]).graph.node]
    assert [kinds.count(kind) for kind in ("Gemm", "If", "Softmax")] == [2, 1, 1]
    assert errors_of(report, late) == []


def halves_until_small(m, x):
    while x.max() > 1:  # culprit
        x = x / 2
    return m.fc(x)


def repeats_by_a_value(m, x):
    for _ in range(int(x.mean().clamp(0, 2))):  # culprit
        x = m.fc(x)
    return x + 1


def exported_wrongly_on_the_rare_side(m, x):
    if m.fc(x).abs().sum() > 1e20:  # culprit
        return x * (2 if torch.jit.is_tracing() else 3)
    return m.fc(x)


def wrong_on_one_side_at_other_sizes(m, x):
    if x.max() > 1e4:  # culprit
        return x / (4 if torch.jit.is_tracing() else torch.ones_like(x[:, 0]).sum())
    return m.fc(x)


def remembers_on_the_rare_side(m, x):
    if m.fc(x).abs().sum() > 1e20:  # culprit
        m.limit = 1.0
    return x * m.limit


def none_for_nothing(m, x):
    kept = x[x[:, 0] > 0.35]
    return m.fc(kept) if len(kept) else None  # culprit


@pytest.mark.parametrize(
    ("function", "cause", "fix"),
    [
        (halves_until_small, "end this loop", "fixed number of steps"),
        (repeats_by_a_value, "takes a number", "Use the number as a tensor"),
        (exported_wrongly_on_the_rare_side, "does not match the model", "NaN gradient"),
        (wrong_on_one_side_at_other_sizes, "does not match the model", "torch.cond"),
        (remembers_on_the_rare_side, "stores something", "torch.where"),
        (none_for_nothing, "other kinds of outputs", "an empty one for None"),
    ],
)
def test_a_missing_side_is_guarded_by_its_line(function, cause, fix, export, monkeypatch):
    monkeypatch.setattr(paths, "MOST_PATHS", 6)
    report, line = export(function), culprit(function)
    found = report.findings[0]
    assert (report.verdict, found.id, found.line) == ("restricted", "export-data-dependent", line)
    assert cause in found.cause and fix in found.fix
    assert f"The file checks that {report.conditions[0]}." in str(report)
    errors = errors_of(report, function)
    assert errors or function is repeats_by_a_value
    assert all(f"test_verified_export_decisions.py:{line}" in error for error in errors)
    assert __file__.encode() not in report.files[0].read_bytes()


def test_the_models_own_checks_travel_with_the_file(export):
    def checked(m, x):
        assert x.shape[0] <= 39
        if x.min() > 1e8:
            raise ValueError(f"too large: {x.min().item():.1f}")
        return m.fc(x)

    report = export(checked)
    assert (report.verdict, len(report.conditions)) == ("verified", 2), report
    errors = errors_of(report, checked)
    assert sum("batch must be at most 39" in error for error in errors) >= len(SCALES) - 2
    assert len(errors) == len(SCALES) + 2 * 4


def threshold_in_numpy(m, x):
    if x.numpy().max() > 1e20:  # culprit
        return -x
    return m.fc(x)


def float_inside_an_operator(m, x):
    return F.pad(x, (1, 1), value=x.min().clamp(max=-1e20).item())  # culprit


def branches_only_in_eager_mode(m, x):
    if not torch.jit.is_tracing() and m.fc(x).abs().sum() > 1e20:  # culprit
        return -x
    return m.fc(x)


def loops_over_a_selection(m, x):
    return sum(value for value in x[x > 0.5]) + x  # culprit


@pytest.mark.parametrize(
    ("function", "fix"),
    [
        (threshold_in_numpy, "Stay in tensors"),
        (float_inside_an_operator, "Stay in tensors"),
        (branches_only_in_eager_mode, "while it is exported too"),
        (loops_over_a_selection, "all the selected elements at once"),
    ],
)
def test_what_no_file_can_test_is_refused(function, fix, export):
    report = export(function)
    assert (report.verdict, report.findings[0].line) == ("refused", culprit(function)), report
    assert fix in report.findings[0].fix


def test_state_on_a_path_that_the_search_found_is_named(export):
    def sticky(m, x):
        if x.max() > 1 and x.min() > m.limit * 50:
            m.limit = 1.0
        return x * m.limit

    assert export(sticky).findings[0].id == "export-stateful"


def running_peak(m, x):
    m.peak = max(m.peak, x.abs().max().item())
    return x * m.peak


def running_peak_in_a_buffer(m, x):
    m.peaks.copy_(torch.maximum(m.peaks, m.fc(x).abs().max()))
    return x * m.peaks


def counts_rare_values(m, x):
    m.counts[0] += int((m.fc(x) > 1e20).sum())
    return -x if m.counts[0] > 20 else x


def counts_anew_in_each_call(m, x):
    m.counts[0] = int((m.fc(x) > 1e20).sum())
    return x + m.counts[0]


@pytest.mark.parametrize(
    "function",
    [running_peak, running_peak_in_a_buffer, counts_rare_values, counts_anew_in_each_call],
)
def test_state_that_no_probe_moves_is_found(function, tmp_path):
    model = Net(function)
    model.peak, model.peaks, model.counts = 1e9, nn.Buffer(torch.full((1,), 1e9)), [0]
    report = verified_export(model, torch.rand(4, 8), tmp_path / "m.onnx", exporters=["legacy"])
    if function is counts_anew_in_each_call:
        assert report.verdict == "verified", report
    else:
        assert report.findings[0].id == "export-stateful" and report.findings[0].file == __file__
    assert (model.peak, model.peaks.item(), model.counts) == (1e9, 1e9, [0])


def test_a_forced_side_writes_no_file_and_waits_for_nobody(export, tmp_path, monkeypatch):
    dumps = [tmp_path / name for name in ("a.pt", "b.npy")]
    monkeypatch.setattr(builtins, "input", lambda: pytest.fail("it waited for a person"))

    def debugged(m, x):
        total = m.fc(x).sum()
        if total > 1e30:
            torch.save(x, dumps[0])
            input()
        if total < -1e30:
            np.save(dumps[1], np.zeros(1))
        if total == 1e29:
            sys.exit(1)
        return m.fc(x)

    for dump in dumps:
        dump.write_text("the user's")
    assert len(export(debugged).conditions) == 3
    assert [dump.read_text() for dump in dumps] == ["the user's"] * 2


@pytest.mark.parametrize(
    ("asks", "exporter", "size"),
    [
        (lambda n: n == 44100, "legacy", 44100),
        (lambda n: n // 160 == 300, "legacy", 48005),
        (lambda n: round(n / 3) > 10_000, "dynamo", 40000),
    ],
)
def test_a_far_size_that_the_model_asks_for_is_shut_out(asks, exporter, size, export):
    report = export(lambda m, x: -x if asks(x.shape[0]) else x, exporter)
    assert report.verdict == "restricted"
    session = onnxruntime.InferenceSession(report.files[0], providers=["CPUExecutionProvider"])
    with pytest.raises(Exception, match="must"):
        session.run(None, {"x": np.ones((size, 8), np.float32)})


def test_an_area_that_no_single_axis_reaches_is_shut_out(tmp_path):
    model, free = Net(lambda m, x: -x if x.numel() == 10007 * 101 else x), {0: {0: "h", 1: "w"}}
    options = {"dynamic": free, "exporters": ["legacy"]}
    report = verified_export(model, torch.rand(4, 8), tmp_path / "m.onnx", **options)
    assert errors_of(report, model.function) == []
    session = onnxruntime.InferenceSession(report.files[0], providers=["CPUExecutionProvider"])
    with pytest.raises(Exception, match="must not hold"):
        session.run(None, {"x": np.ones((101, 10007), np.float32)})


def test_no_condition_is_made_from_the_sizes_that_failed(export):
    def wrong_at_some_sizes(m, x):
        wrong = (torch.ones_like(x[:, :1]).sum() % 7 != 4) * float(torch.jit.is_tracing())
        return m.fc(x) + wrong

    assert export(wrong_at_some_sizes).conditions == ["batch must be 4"]


@pytest.mark.parametrize("seed", range(20))
def test_a_fitted_formula_gives_the_sizes_of_real_layers(seed):
    rng = random.Random(seed)
    layers = nn.Sequential(
        *(nn.MaxPool1d(3, rng.choice([1, 2, 2]), rng.choice([0, 1])) for _ in "ab")
    )

    def length(size):
        return layers(torch.zeros(1, size)).shape[1]

    runs = [
        ({"w": w, "b": b}, {0: (5, length(w), b * length(w))})
        for b, w in enumerate(range(9, 30), 1)
    ]
    formulas = fit_formulas(runs)[0]
    for w in rng.sample(range(9, 900), 20):
        assert [eval(one, {"w": w, "b": 3}) for one in formulas] == [5, length(w), 3 * length(w)]


def test_a_hook_that_closes_over_the_model_acts_on_the_copy(tmp_path):
    class Hooked(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.seen = nn.Linear(8, 8), {}
            self.fc.register_forward_hook(lambda _, inputs, output: self.seen.update(y=output))

        def forward(self, x):
            return self.fc(x).relu() + self.seen["y"]

    model, x = Hooked(), torch.rand(2, 8)
    model(torch.rand(2, 8))
    (file,) = verified_export(model, x * 2, tmp_path / "m.onnx", exporters=["legacy"]).files
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(session.run(None, {"x": x.numpy()})[0], model(x).detach(), atol=1e-6)
