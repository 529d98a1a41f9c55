"""Where ONNX Runtime's own arithmetic is off, the repaired file gives torch's numbers."""

import onnx
import onnx_ir as ir
import onnxruntime
import onnxscript
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchbook.recipes.deploy.compare_models import Signature
from torchbook.recipes.deploy.onnx_export import to_onnx
from torchbook.recipes.deploy.verified_export.repairs import Repairs

both_exporters = pytest.mark.parametrize("exporter", ["dynamo", "legacy"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Bundle(nn.Module):
    def __init__(self, compute, **layers):
        super().__init__()
        self.compute, self.layers = compute, nn.ModuleDict(layers)

    def forward(self, x):
        return self.compute(x, **self.layers)


def repaired(model, x, free, exporter):
    """A function that runs the file, the file's operators, and the repairs."""
    repairs = Repairs(exporter)
    signature = Signature(model.eval(), x, {"x": {axis: f"n{axis}" for axis in free}})
    options = {"optimize": False} if exporter == "dynamo" else {}
    options["during_trace"] = lambda inputs: repairs.tracing()
    repairs.mend(graph := to_onnx(model, signature, signature.inputs, exporter, **options))
    if exporter == "dynamo":
        onnxscript.optimizer.optimize(graph)
    onnx.checker.check_model(proto := ir.to_proto(graph), full_check=True)
    session = onnxruntime.InferenceSession(proto.SerializeToString())

    def run(x):
        results = map(torch.from_numpy, session.run(None, {"x": x.numpy()}))
        return dict(zip((one.name for one in graph.graph.outputs), results, strict=True))

    return run, [node.op_type for node in graph.graph], repairs.applied


def slide(*shape):
    x = torch.full(shape, 230 / 255)
    x[:, :, :20] = torch.rand_like(x[:, :, :20])
    return x


def sums(x, pool):
    last = x.permute(0, 2, 3, 1).contiguous()
    return {
        "mean": x.mean((2, 3)),
        "channels_last": last.mean((1, 2), keepdim=True),
        "everything": x.sum(),
        "one_axis": last.flatten(1, 2).sum(1),
        "variance": x.var((1, 2, 3)),
        "deviation": last.std((1, 2)),
        "length": torch.linalg.vector_norm(x, dim=(2, 3)),
        "pooled": F.adaptive_avg_pool2d(x, 1),
        "strided": pool(x).mean((2, 3)),
        "log_sum": x.logsumexp((2, 3)),
        "gram": torch.mm(x[0].flatten(1), x[0].flatten(1).t()),
        "bilinear": x.flatten(2) @ last.flatten(1, 2),
        "running": x.flatten(2).cumsum(2),
        "instance": F.instance_norm(x) + 30,
        "group": F.group_norm(x, 1) + 30,
    }


@both_exporters
def test_long_sums_of_a_flat_image(exporter):
    model = Bundle(sums, pool=nn.MaxPool2d(2))
    run, _, applied = repaired(model, torch.rand(1, 2, 8, 10), [2, 3], exporter)
    x = slide(1, 2, 600, 800)
    torch.testing.assert_close(run(x), model(x.double()), rtol=5e-6, atol=0, check_dtype=False)
    assert any("long sum" in words for words in applied)


def test_a_fixed_size_is_rewritten_only_if_it_is_long():
    def compute(x, norm):
        return {"mean": x.mean((2, 3)), "normal": norm(x) + 30}

    for size, count in ((32, 0), (400, 1)):
        model, x = Bundle(compute, norm=nn.LayerNorm([size, size])), slide(1, 2, size, size)
        run, _, applied = repaired(model, x, [0], "legacy")
        torch.testing.assert_close(run(x), model(x), rtol=5e-6, atol=0)
        assert len(applied) == count


def tails(x):
    p = [(x + shift / 8).sigmoid() for shift in range(9)]
    return {
        "product": (p[0] * p[1] + 1e-30).log(),
        "mixture": (p[2] @ torch.ones(3, 2)).clamp(min=1e-20).log(),
        "weights": p[3] / p[3].sum(1, keepdim=True),
        "root": p[4].sqrt(),
        "best": p[5].argmax(1),
        "threshold": p[6] > 1e-9,
        "probability": p[7][:, 0],
        "scaled": p[8] * 1e5 - x * 1e-9,
        "shut": (x - 9).sigmoid() * x,
        "gated": (F.glu(torch.cat([x, x], 1)).abs() + 1e-30).log(),
    }


@both_exporters
def test_the_tail_of_a_sigmoid_before_a_step_that_magnifies_it(exporter):
    run, operators, _ = repaired(Bundle(tails), torch.randn(2, 3), [0], exporter)
    x = torch.linspace(-30, -3, 200)[:, None] + torch.rand(200, 3)
    torch.testing.assert_close(run(x), tails(x), rtol=2e-6, atol=0)
    assert "Sigmoid" not in operators


@both_exporters
def test_gates_and_short_sums_keep_their_operators(exporter):
    def compute(x, stem, gate, words):
        x = gate(F.silu(stem(x)).mean((2, 3)))
        x = F.layer_norm(x + x * gate(x).sigmoid(), [4])
        tokens = words((x > 0).long())
        return {"y": F.silu(tokens * tokens.pow(2).mean(-1, keepdim=True).rsqrt())}

    stem = nn.Sequential(nn.Conv2d(1, 4, 1, 16), nn.Conv2d(4, 4, 1, 2, bias=False))
    layers = {"stem": stem, "gate": nn.Linear(4, 4), "words": nn.Embedding(2, 4)}
    x = torch.rand(2, 1, 70, 99)
    _, operators, applied = repaired(Bundle(compute, **layers), x, [0, 2, 3], exporter)
    assert (operators.count("Sigmoid"), applied) == (3, [])


def resizes(x):
    ways = {
        "size": (x, {"size": (154, 26)}),
        "factor": (x, {"scale_factor": (0.7, 2.1)}),
        "recomputed": (x, {"scale_factor": 1.1, "recompute_scale_factor": True}),
        "wide": (x.double(), {"size": (46, 82)}),
        "line": (x.flatten(2), {"scale_factor": 0.7}),
        "volume": (x[None], {"size": (3, x.shape[3], 14)}),
    }
    return {
        f"{name}_{number}": F.interpolate(source, mode=mode, **options)
        for name, (source, options) in ways.items()
        for number, mode in enumerate(["nearest", "nearest-exact"])
    }


@both_exporters
def test_nearest_resizing_at_any_ratio(exporter):
    run, _, applied = repaired(Bundle(resizes), torch.rand(1, 2, 21, 33), [2, 3], exporter)
    for height, width in [(90, 170), *torch.randint(2, 200, (60, 2)).tolist(), (2, 3), (9, 8)]:
        x = torch.rand(1, 2, height, width)
        torch.testing.assert_close(run(x), resizes(x), rtol=0, atol=0)
    assert any("nearest" in words for words in applied)


def test_resizing_by_a_whole_factor_keeps_its_operator():
    def compute(x):
        return {f"by_{n}": F.interpolate(x, scale_factor=n) for n in (2, 3, 8, 41)}

    run, operators, _ = repaired(Bundle(compute), torch.rand(1, 1, 5), [2], "legacy")
    x = torch.rand(1, 1, 3000)
    torch.testing.assert_close(run(x), compute(x), rtol=0, atol=0)
    assert operators.count("Resize") == 3, "torch rounds 41 * (1 / 41) down"
