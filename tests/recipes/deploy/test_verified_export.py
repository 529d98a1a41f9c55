"""One quick model for each kind of fault. Files are checked here on inputs of the test's own."""

import copy
import dataclasses
import inspect
import operator
import random
import statistics
import threading
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

from torchbook.recipes.deploy.verified_export import verified_export

onnxruntime = pytest.importorskip("onnxruntime")
WIDTH = {0: {-1: "width"}}
LEGACY = {"exporters": ["legacy"]}


class Net(nn.Module):
    """A convolution, and then `step`."""

    def __init__(self, step):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.head = nn.Conv1d(2, 40, 3, padding=1), Step(step)
        self.eval()

    def forward(self, x):
        return self.head(self.conv(x))


class Step(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, *inputs):
        return self.step(*inputs)


def signal(width, batch=2):
    return torch.randn(batch, 2, width)


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "model.onnx"


def runner(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [one.name for one in session.get_inputs()]
    return lambda *xs: session.run(None, {n: x.numpy() for n, x in zip(names, xs, strict=True)})


def assert_right(path, model, examples):
    run = runner(path)
    for example in examples:
        inputs = example if isinstance(example, tuple) else (example,)
        with torch.no_grad():
            expected = tree_leaves(model(*inputs))
        actual = [torch.from_numpy(array) for array in run(*inputs)]
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def assert_names_the_culprit(report, function, id):
    lines, first = inspect.getsourcelines(function)
    (line,) = [first + i for i, text in enumerate(lines) if text.rstrip().endswith("# culprit")]
    found = report.findings[0]
    assert (found.id, found.module, found.file, found.line) == (id, "head", __file__, line), report


def test_a_healthy_model_needs_no_repair(path, capfd):
    model = Net(lambda y: y.relu().softmax(1))
    report = verified_export(model, signal(12, 1), path, dynamic={"x": {0: "batch", 2: "width"}})
    assert (report.verdict, report.repairs, report.findings) == ("verified", [], [])
    assert report.files == [path] == list(path.parent.iterdir())
    assert {1, 2, 11, 13, 17, 38} <= {
        p.sizes["width"] for p in report.probes if p.result == "matched"
    }
    assert capfd.readouterr() == ("", "")
    assert b".py" not in path.read_bytes()
    onnx.checker.check_model(path, full_check=True)
    dims = onnx.load(path).graph.output[0].type.tensor_type.shape.dim
    assert [dim.dim_param or dim.dim_value for dim in dims] == ["batch", 40, "width"]
    assert_right(path, model, [signal(57, 5)])


def test_wrappers_and_training_mode_are_undone_on_a_copy(path):
    inner = nn.Sequential(nn.Conv1d(2, 3, 1), torch.compile(nn.BatchNorm1d(3)), nn.Dropout())
    inner[0].compile()
    inner.lock, inner.cached = threading.Lock(), inner[0].weight * 2
    model, x = nn.DataParallel(inner).cpu(), signal(5)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = verified_export(model, x, path, dynamic={"input": {2: "width"}}, **LEGACY)
    assert report.verdict == "verified"
    assert report.repairs[:3] == [
        "unwrapped DataParallel",
        "unwrapped torch.compile",
        "switched to eval mode",
    ]
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with torch.compiler.set_stance("force_eager"):
        assert_right(path, inner.eval(), [signal(9)])


def test_a_ddp_model(path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.FileStore(str(path.with_name("store")), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(Net(torch.sin))
        report = verified_export(model, signal(4), path, **LEGACY)
    finally:
        torch.distributed.destroy_process_group()
    assert "unwrapped DistributedDataParallel" in report.repairs
    assert_right(path, model.module, [signal(4)])


def pad_if_needed(y):
    if y.shape[-1] % 8:
        y = F.pad(y, (0, 8 - y.shape[-1] % 8), value=1)
    return y


def halve_if_long(y):
    return F.avg_pool1d(y, 2) if y.shape[-1] > 700 else y


@pytest.mark.parametrize(
    ("step", "options", "repair"),
    [
        (lambda y: F.adaptive_max_pool1d(y, 3), {}, "rewrote adaptive pooling"),
        (lambda y: y.sum(2) / int(y.shape[2]), {}, "kept a Python number"),
        (lambda y: F.avg_pool1d(y, y.shape[2:]), {}, "whole input as a reduction"),
        (lambda y: F.max_pool1d(y, y.size(2)), LEGACY, "whole input as a reduction"),
        (pad_if_needed, {}, "joined 2 exports under an If on width % 8 == 0"),
        (halve_if_long, {"exporters": ["dynamo"]}, "under an If on width <= 700"),
        (halve_if_long, LEGACY, "under an If on width <= 700"),
        (lambda y: y.squeeze(2).softmax(-1), {}, "legacy"),
    ],
)
def test_repairs_hold_at_sizes_never_probed(step, options, repair, path):
    model = Net(step)
    report = verified_export(model, signal(16), path, dynamic=WIDTH, **options)
    assert report.verdict == "verified" and repair in " ".join(report.repairs), report
    assert_right(path, model, map(signal, [*range(1, 50), 699, 700, 701, 5001]))
    onnx.checker.check_model(path, full_check=True)
    assert path.read_bytes().count(model.conv.weight.detach().numpy().tobytes()) == 1


class Cached(nn.Module):
    ramp = None

    def forward(self, x):
        if self.ramp is None or self.ramp.shape[0] != x.shape[-1]:
            self.ramp = torch.arange(x.shape[-1])
        return x + self.ramp


def test_a_cache_filled_before_the_export_is_neither_frozen_nor_changed(path):
    model = Cached().eval()
    model(signal(6))
    report = verified_export(model, signal(6), path, dynamic=WIDTH, **LEGACY)
    assert report.verdict == "verified" and len(model.ramp) == 6
    assert_right(path, model, map(signal, range(1, 30)))


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(50, 4), nn.GRU(4, 3, batch_first=True)

    def forward(self, tokens, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(self.embed(tokens), lengths, True, False)
        return nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]


def test_tokens_and_lengths_stay_valid(path):
    model, example = Packed().eval(), (torch.randint(50, (2, 7)), torch.tensor([3, 7]))
    dynamic = {"tokens": {0: "batch", 1: "time"}, "lengths": {0: "batch"}}
    report = verified_export(model, example, path, dynamic=dynamic, **LEGACY)
    assert report.verdict == "verified", report
    assert {probe.result for probe in report.probes} == {"matched"}
    assert_right(path, model, [(torch.randint(50, (3, 11)), torch.tensor([2, 9, 5]))])


@dataclasses.dataclass
class Output:
    total: torch.Tensor
    parts: dict


class Nested(nn.Module):
    def forward(self, pair, *, mask, gain):
        total = (pair[0] + pair[1]["other"]) * gain
        return Output(total, {"masked": total * mask, "count": mask.shape[0]})


def test_nested_and_keyword_inputs_and_a_dataclass_output(path):
    def example(n):
        return {
            "mask": torch.rand(n) > 0.5,
            "gain": 2,
            "pair": [torch.randn(n), {"other": torch.randn(n)}],
        }

    dynamic = {"pair": {0: "n"}, "mask": {0: "n"}}
    report = verified_export(
        Nested(), example(4), path, dynamic=dynamic, more_examples=[example(333)]
    )
    assert report.verdict == "verified" and report.probes[1].sizes == {"n": 333}
    unseen = example(9)
    total, masked, count = runner(path)(
        unseen["mask"], unseen["pair"][0], unseen["pair"][1]["other"]
    )
    expected = Nested()(**unseen)
    assert np.allclose(total, expected.total) and np.allclose(masked, expected.parts["masked"])
    assert count == 9


def loop_over_blocks(y):
    count = y.shape[-1] // 8
    return sum(y[..., 8 * i : 8 * i + 8].mean(2) for i in range(count))  # culprit


def test_a_restricted_file_admits_all_that_is_right_and_names_its_condition(path):
    model = Net(loop_over_blocks)
    report = verified_export(model, signal(16), path, dynamic=WIDTH, ranges={"width": (8, 400)})
    assert report.verdict == "restricted", report
    assert report.findings[0].line == inspect.getsourcelines(loop_over_blocks)[1] + 2
    run, admitted = runner(path), set()
    for width in range(1, 130):
        try:
            run(signal(width))
        except Exception as error:
            assert any(condition in str(error) for condition in report.conditions)
        else:
            admitted.add(width)
    assert admitted >= set(range(16, 24))
    assert_right(path, model, map(signal, admitted))


def pad_in_numpy(y):
    return F.pad(y, (0, int(np.ceil(int(y.shape[-1]) / 8) * 8) - int(y.shape[-1])))


def test_arithmetic_on_a_size_stays_in_the_graph_even_through_numpy(path):
    model = Net(pad_in_numpy)
    assert verified_export(model, signal(16), path, dynamic=WIDTH, **LEGACY).verdict == "verified"
    assert_right(path, model, map(signal, range(1, 200)))


def test_no_pattern_is_made_up_for_an_axis_that_is_right_at_one_size(path):
    model = Net(lambda y: y / statistics.fmean([int(y.shape[-1])]))
    report = verified_export(model, signal(32), path, dynamic=WIDTH, **LEGACY)
    assert (report.conditions, report.findings[0].id) == (
        ["width must be 32"],
        "export-frozen-size",
    )


def scale_by_width(y):
    return y / statistics.fmean([int(y.shape[-1])])  # culprit


def negate_if_wide(y):
    if operator.index(y.shape[-1]) > 20:  # culprit
        return -y
    return y


@pytest.mark.parametrize(
    ("step", "exporter", "id"),
    [
        (scale_by_width, "dynamo", "export-frozen-size"),
        (negate_if_wide, "legacy", "export-shape-branch"),
    ],
)
def test_a_frozen_size_is_told_from_a_branch_on_the_size(path, step, exporter, id):
    report = verified_export(Net(step), signal(16), path, dynamic=WIDTH, exporters=[exporter])
    assert_names_the_culprit(report, step, id)


def test_a_branch_beyond_the_reach_of_probes_is_shut_out(path):
    def step(y):
        return -y if y.shape[-1] > 100_000 else y  # culprit

    report = verified_export(Net(step), signal(16), path, dynamic=WIDTH)
    assert report.verdict == "restricted"
    assert_names_the_culprit(report, step, "export-untested-branch")
    assert_right(path, Net(step), [signal(100_000, 2)])
    with pytest.raises(Exception, match="width must be at most 100000"):
        runner(path)(signal(100_001))
    options = {"dynamic": WIDTH, "ranges": {"width": (1, 500)}, **LEGACY}
    assert verified_export(Net(step), signal(16), path, **options).verdict == "verified"


def test_an_axis_that_no_probe_can_vary_is_not_verified(path):
    report = verified_export(nn.Linear(5, 2), torch.randn(3, 5), path, dynamic=WIDTH, **LEGACY)
    assert (report.verdict, report.conditions) == ("restricted", ["width must be 5"])
    assert report.findings[0].id == "export-axis-not-verified"


def test_a_stated_range_bounds_probes_and_file(path):
    options = {"dynamic": WIDTH, "ranges": {"width": (4, 600)}, **LEGACY}
    report = verified_export(Net(halve_if_long), signal(16), path, **options)
    widths = [probe.sizes["width"] for probe in report.probes]
    assert (report.verdict, min(widths), max(widths)) == ("verified", 4, 600)
    with pytest.raises(Exception, match="width must be at most 600"):
        runner(path)(signal(701))


def through_numpy(y):
    y = y.relu()
    scale = float(np.percentile(y.detach().numpy(), 90))  # culprit
    return y / scale


def noisy(y):
    y = y.relu()
    return F.dropout(y, 0.5)  # culprit


def unsupported(y):
    y = y.relu()
    return torch.special.airy_ai(y)  # culprit


def mistranslated(y):
    y = y.sin() + y
    y = y.clamp(max=60 if torch.onnx.is_in_onnx_export() else 50)  # culprit
    return y.cumsum(1) + 1


@pytest.mark.parametrize("exporter", ["dynamo", "legacy"])
@pytest.mark.parametrize(
    ("step", "id"),
    [
        (through_numpy, "trace-constant"),
        (noisy, "export-random"),
        (unsupported, "onnx-unsupported-op"),
        (mistranslated, "export-mismatch"),
    ],
)
def test_a_refusal_names_the_line_and_leaves_the_older_file(step, id, exporter, path):
    path.write_text("older")
    report = verified_export(Net(step), signal(6), path, dynamic=WIDTH, exporters=[exporter])
    assert (report.verdict, report.files) == ("refused", [])
    assert_names_the_culprit(report, step, id)
    assert len(str(report).splitlines()) == 6
    assert [(f.name, f.read_text()) for f in path.parent.iterdir()] == [("model.onnx", "older")]


def test_an_operator_that_has_another_name_in_python_is_traced_to_its_line(path):
    def step(y):
        return F.interpolate(y[None], (3, 3), mode="bicubic", antialias=True)  # culprit

    report = verified_export(Net(step), signal(6), path, **LEGACY)
    assert_names_the_culprit(report, step, "onnx-unsupported-op")


@pytest.mark.parametrize("exporter", ["dynamo", "legacy"])
def test_a_model_of_stock_layers_is_not_blamed_on_the_exporter_around_it(exporter, path):
    # With indices, Python's name for the call is not the operator's, so only the graph can tell.
    pool = nn.FractionalMaxPool2d(2, output_size=3, return_indices=True)
    model = nn.Sequential(nn.ReLU(), nn.Sequential(pool)).eval()
    pool._random_samples = torch.rand(1, 2, 2)
    report = verified_export(model, torch.randn(1, 2, 8, 8), path, exporters=[exporter])
    finding = report.findings[0]
    assert (finding.id, finding.module) == ("onnx-unsupported-op", "1.0")
    assert finding.file == inspect.getsourcefile(nn.FractionalMaxPool2d)


def test_a_check_on_the_input_is_no_branch(path):
    def step(y):
        assert y.isfinite().all()
        if y.isnan().any():
            raise ValueError
        return y

    assert verified_export(Net(step), signal(6), path, **LEGACY).verdict == "verified"


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize("nested", [True, False])
def test_the_encoder_is_exported_as_it_runs_with_and_without_its_fast_path(nested, path):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model = nn.TransformerEncoder(layer, 1, enable_nested_tensor=nested)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    report = verified_export(
        model, {"src": torch.randn(2, 5, 8), "src_key_padding_mask": padding}, path, **LEGACY
    )
    assert report.verdict == "verified", report
    src, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[2], [4]])
    with torch.no_grad():
        expected = model.eval()(src, src_key_padding_mask=padding)
    assert bool((expected[padding] == 0).all()) == nested or expected.shape != src.shape
    np.testing.assert_allclose(runner(path)(src, padding)[0], expected, atol=1e-5)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = nn.Buffer(torch.zeros(()))

    def forward(self, x):
        return x + self.calls.add_(1)


@pytest.mark.parametrize(
    ("model", "id"),
    [
        (Counter(), "export-stateful"),
        (Net(lambda y: y * 1e-12), "export-weak-reference"),
        (Net(lambda y: {y}), "export-output-type"),
        (Net(lambda y: y * random.random()), "export-random"),
    ],
)
def test_models_that_no_file_can_match(model, id, path):
    assert verified_export(model, signal(6), path).findings[0].id == id
    assert not path.exists()


def top_k_with_ties(y):
    scores = (y * 2).round().flatten(1)
    return torch.topk(scores, 9)[0], scores.argsort(1, descending=True)[:, :30], y.mean(2)


def ill_conditioned(y):
    return (y + 3000) - (y.flip(2) + 3000).flip(2) / 3 * 2 - 1000


def nearly_shut_gate(y):
    return (y - 14).sigmoid() * 1e5 + y


@pytest.mark.parametrize("step", [top_k_with_ties, ill_conditioned, nearly_shut_gate])
def test_ties_and_rounding_are_no_alarm(step, path):
    report = verified_export(Net(step), signal(16), path, dynamic=WIDTH, **LEGACY)
    assert report.verdict == "verified", report


def test_ties_do_not_excuse_a_real_fault(path):
    def step(y):
        return top_k_with_ties(y + 0.01 * torch.onnx.is_in_onnx_export())

    assert verified_export(Net(step), signal(16), path, **LEGACY).verdict == "refused"


def test_an_exporter_that_stalls_is_stopped_and_the_other_one_tried(path):
    def step(y):
        while torch.compiler.is_exporting():
            time.sleep(0.01)
        return y

    report = verified_export(Net(step), signal(4), path, time_limit=5)
    assert (report.verdict, report.repairs) == ("verified", ["used the legacy exporter"])
    assert verified_export(Net(torch.sin), signal(4), path).repairs == [], "torch is left in order"


def test_it_works_without_the_private_api(path, monkeypatch):
    def moved(*_):
        raise AttributeError("moved in this release")

    for name in ("_expression", "_shape_env_expressions", "_place_of_node"):
        monkeypatch.setattr(
            f"torchbook.recipes.deploy.verified_export.tracing.torch_internals.{name}", moved
        )
    model = Net(pad_if_needed)
    report = verified_export(model, signal(16), path, dynamic=WIDTH, exporters=["dynamo"])
    assert report.conditions == ["width must be 16"]
    assert report.findings[0].line == inspect.getsourcelines(pad_if_needed)[1] + 1
    refusal = verified_export(Net(unsupported), signal(4), path, **LEGACY)
    assert_names_the_culprit(refusal, unsupported, "onnx-unsupported-op")


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        (torch.ones(2, 3, 4), {}, rf"eager model fails .*{Path(__file__).name}:\d+: RuntimeError"),
        (signal(4), {"ranges": {"width": (1, 9)}}, "no dynamic axis"),
        (signal(4), {"dynamic": WIDTH, "ranges": {"width": (5, 9)}}, "outside its range"),
        (signal(4), {"exporters": ["script"]}, "dynamo"),
        (signal(4), {"time_limit": 0}, "time limit"),
    ],
)
def test_bad_input_names_the_cause(example, options, message, path):
    with pytest.raises(ValueError, match=message):
        verified_export(Net(torch.sin), example, path, **options)
    assert not list(path.parent.iterdir())
