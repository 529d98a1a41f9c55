"""Each form computes what the float graph does, in the kernels that it is meant for, on any CPU."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from torchbook.recipes.deploy.compare_models import OnnxFile
from torchbook.recipes.deploy.onnx_export import quietly
from torchbook.recipes.deploy.ort_threads import slowest_nodes
from torchbook.recipes.deploy.quantize import Cosine, pipeline, quantize, rounding
from torchbook.recipes.deploy.quantize.bench import Bench
from torchbook.recipes.deploy.quantize.forms import STATIC, WEIGHTS_INT4, Form
from torchbook.recipes.deploy.quantize.ladder import first_plan
from torchbook.recipes.deploy.quantize.parts import Parts
from torchbook.recipes.deploy.quantize.repairs import Repairs
from torchbook.recipes.deploy.quantize.workshop import Workshop


def uneven(channels):
    return (torch.randn(channels) * 0.8).exp()


def convolution(inputs, outputs, size=3, **more):
    norm = nn.BatchNorm2d(outputs)
    norm.weight.data, norm.bias.data = uneven(outputs), torch.randn(outputs) / 4
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, padding=size // 2, **more), norm)


class Residual(nn.Module):
    example = 3, 16, 16

    def __init__(self):
        super().__init__()
        self.stem, self.pool = convolution(3, 16), nn.MaxPool2d(2)
        self.block = nn.Sequential(
            convolution(16, 16, groups=16), nn.ReLU(), convolution(16, 16, 1)
        )
        self.last, self.head = convolution(16, 32, groups=2, stride=2), nn.Linear(32, 24)

    def forward(self, x):
        x = self.pool(self.stem(x).relu())
        return self.head(self.last((x + self.block(x)).relu()).relu().mean((2, 3)))


class Joined(nn.Module):
    """A skip connection, a gate, one weight used twice, and a convolution as the output."""

    example = 4, 8, 8

    def __init__(self):
        super().__init__()
        self.first, self.twice = convolution(4, 8), nn.Conv2d(8, 8, 3, padding=2, dilation=2)
        self.up, self.last = nn.ConvTranspose2d(8, 8, 2, 2), nn.Conv2d(16, 6, 1, bias=False)

    def forward(self, x):
        x = nn.functional.silu(self.first(x))
        low = self.twice(nn.functional.relu6(self.twice(nn.functional.avg_pool2d(x, 2))))
        return self.last(torch.cat([x, self.up(low)], 1))


class Transformer(nn.Module):
    """With a loud, lopsided channel after its norm, and a table that is its last layer too."""

    example = None

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(100, 48), nn.LayerNorm(48)
        self.norm.weight.data[5], self.norm.bias.data[5] = 20, 100
        self.qkv = nn.ModuleList(nn.Linear(48, 48) for _ in range(3))
        for layer in self.qkv:
            layer.weight.data[:, 5] /= 100
        self.mlp = nn.Sequential(nn.Linear(48, 72), nn.GELU(), nn.Linear(72, 48, bias=False))

    def forward(self, x):
        normed = self.norm(x := self.table(x))
        q, k, v = (layer(normed) for layer in self.qkv)
        x = x / 8 + (q @ k.transpose(1, 2)).softmax(2) @ v
        return self.mlp(x) @ self.table.weight.T


def samples(kind, count, seed):
    random = torch.Generator().manual_seed(seed)
    if kind.example is None:
        return torch.randint(100, (count, 6), generator=random)
    x = torch.randn(count, *kind.example, generator=random)
    return x + 2 * torch.randn(count, kind.example[0], *[1] * (x.dim() - 2), generator=random)


def exported(model, x, file, opset=20):
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch"}}}
    with quietly():
        torch.onnx.export(model.eval(), (x[:2],), file, dynamo=False, opset_version=opset, **names)
    return file


def shop_for(file, x, portable=True):
    bench = Bench(Parts.of(file), [x], file.parent, Cosine(), None, False, None)
    return Workshop(bench, file.parent, ["q.onnx"], 1, portable, np.inf)


def built(kind, folder, opset=20):
    torch.manual_seed(0)
    x = samples(kind, 1024, seed=0)
    return (model := kind()), shop_for(exported(model, x, folder / "m.onnx", opset), x)


@pytest.fixture(scope="module", params=[Residual, Joined, Transformer])
def ready(request, tmp_path_factory):
    return built(request.param, tmp_path_factory.mktemp("shop"))


def error_of(model, shop, plan, plain=False):
    x, own = samples(model, 64, seed=1), shop.repairs
    repairs = Repairs(own.models, own.units, own.survey, True, plain=True) if plain else own
    wanted = model(x).detach()
    return float((shop.sketch(plan, repairs)({"x": x})["y"] - wanted).norm() / wanted.norm())


def test_every_mix_of_forms_stays_close_and_standard(ready):
    model, shop = ready
    random, repairs = np.random.default_rng(0), shop.repairs
    options = [repairs.forms(number, STATIC) for number in range(len(repairs.units))]
    for _ in range(8):
        plan = tuple(forms[random.integers(len(forms))] for forms in options)
        assert error_of(model, shop, plan) < 0.04, plan
        ((file,),) = shop.write(plan)
        onnx.checker.check_model(file, full_check=True)
        assert [one.domain for one in onnx.load(file).opset_import] == [""]


@pytest.mark.parametrize(
    ("form", "most"), [(Form.STORED_INT8, 0.02), (Form.STORED_FLOAT16, 1e-3), (Form.FLOAT, 1e-5)]
)
def test_a_layer_that_computes_in_float_is_as_exact_as_its_weights(ready, form, most):
    assert error_of(*ready, (form,) * len(ready[1].repairs.units)) < most


def test_the_repairs_beat_ordinary_rounding_on_fresh_samples(ready):
    plan = first_plan(ready[1].repairs, STATIC)
    share = {Residual: 0.9, Transformer: 0.5, Joined: 1}[
        type(ready[0])
    ]  # its values' steps prevail
    assert error_of(*ready, plan) < share * error_of(*ready, plan, plain=True)


def kernels(model, shop, plan):
    ((file,),) = shop.write(plan)
    return [kind for _, kind, _ in slowest_nodes(file, {"x": samples(model, 2, 0).numpy()}, runs=1)]


def test_convolutions_stay_in_integers_from_end_to_end(tmp_path):
    model, shop = built(Residual, tmp_path)
    ran = kernels(model, shop, first_plan(shop.repairs, STATIC))
    assert [ran.count(kind) for kind in ("QLinearConv", "QLinearAdd", "QuantizeLinear")] == [
        4,
        1,
        1,
    ]


def test_a_transformer_has_integer_products_and_float_norms(tmp_path):
    model, shop = built(Transformer, tmp_path)
    ran = kernels(model, shop, first_plan(shop.repairs, STATIC))
    assert ran.count("DynamicQuantizeMatMul") + ran.count("MatMulIntegerToFloat") == 6
    assert {"LayerNormalization", "Softmax", "Gelu"} <= set(ran)


@pytest.mark.parametrize("opset", [11, 17, 20])
def test_int4_is_written_with_standard_operators_from_any_opset(tmp_path, opset):
    model, shop = built(Transformer, tmp_path, opset)
    plan = first_plan(shop.repairs, WEIGHTS_INT4)
    onnx.checker.check_model(shop.write(plan)[0][0], full_check=True)
    assert error_of(model, shop, plan) < min(0.15, 0.8 * error_of(model, shop, plan, plain=True))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("minds_errors", [False, True])
def test_no_two_neighbours_can_overflow_16_bits(seed, minds_errors):
    torch.manual_seed(seed)
    matrix = torch.randn(40, 150) + seed * torch.randn(40, 1)
    inputs = torch.randn(300, 150).cumsum(1)
    feedback = rounding.feedback_of(inputs) if minds_errors else None
    whole = rounding.for_int8_kernels(matrix, True, None, feedback).whole.int()
    worst = 255 * (whole[:, 1:] + whole[:, :-1]).abs().max()
    assert 2**15 - 600 < worst < 2**15


def test_error_aware_rounding_is_the_plain_loop_of_the_paper():
    torch.manual_seed(0)
    matrix, inputs = torch.randn(16, 160), torch.randn(400, 160).cumsum(1)
    feedback = rounding.feedback_of(inputs)
    rounded = rounding.to_int4(matrix, feedback)
    steps, left = rounded.scales.repeat_interleave(32, 1), matrix.double()
    upper = torch.linalg.inv(feedback.double())
    for at in range(160):
        value = (left[:, at] / steps[:, at]).round().clamp(-8, 7) * steps[:, at]
        left[:, at:] -= (left[:, at] - value)[:, None] * upper[at, at:]
    assert torch.isclose(left.float(), rounded.values(), atol=1e-4).float().mean() > 0.99
    errors = [
        ((one.values() - matrix) @ inputs.T).norm() for one in (rounded, rounding.to_int4(matrix))
    ]
    assert errors[0] < errors[1] / 2


class Bright(nn.Module):
    """Weights of one sign on inputs near the top of their range: the worst case for saturation."""

    example = 3, 6, 6

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(32, 16)
        )
        for layer in (*self.layers[:2], self.layers[3]):
            layer.weight.data.uniform_(0.8, 1)

    def forward(self, x):
        return self.layers(x)


REPLAY = """
import sys, numpy as np, onnxruntime
for file in sys.argv[2:]:
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    np.save(file + ".npy", session.run(None, {"x": np.load(sys.argv[1])})[0])
"""


@pytest.mark.skipif(
    platform.machine() != "x86_64" or sys.platform != "linux", reason="needs qemu-x86_64"
)
def test_the_default_file_is_right_on_an_emulated_cpu_with_avx2_alone(tmp_path):
    torch.manual_seed(0)
    model, x = Bright(), 0.8 + torch.rand(512, 3, 6, 6) / 5
    files = []
    for portable in (True, False):
        (folder := tmp_path / str(portable)).mkdir()
        shop = shop_for(exported(model, x, folder / "m.onnx"), x, portable)
        files += shop.write(first_plan(shop.repairs, STATIC))[0]
    np.save(tmp_path / "x.npy", x[:8])
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", REPLAY, tmp_path / "x.npy"]
    subprocess.run([*command, *files], check=True, capture_output=True, env=os.environ)
    safe, bold = (np.load(f"{file}.npy") / model(x[:8]).detach().numpy() - 1 for file in files)
    assert abs(safe).max() < 0.01 and abs(bold).min() > 0.2


@pytest.mark.parametrize(
    ("cpu", "portable", "is_full"),
    [
        ("avx512_vnni", True, False),
        ("neon", True, False),
        ("avx2", False, False),
        ("avx_vnni", False, True),
    ],
)
def test_only_the_option_gives_up_other_cpus(tmp_path, monkeypatch, cpu, portable, is_full):
    monkeypatch.setattr(pipeline, "instructions", lambda: ("a CPU", [cpu]))
    monkeypatch.setattr(
        Workshop, "speed", lambda *_, **__: type("Speed", (), {"work": 2, "clock": 2})
    )
    torch.manual_seed(0)
    x, options = torch.randn(300, 64), {"portable": portable, "budget": Cosine(0.5)}
    report = quantize(
        exported(nn.Linear(64, 64), x, tmp_path / "m.onnx"), [x], tmp_path / "q.onnx", **options
    )
    (whole,) = (
        w.int() for w in OnnxFile(report.files[0]).weights().values() if w.dtype == torch.int8
    )
    assert bool((whole[1:] + whole[:-1]).abs().max() > 128) == is_full
    assert any("made for this CPU" in note for note in report.notes) == is_full


BRANCHES = """
<ir_version: 9, opset_import: ["": 20, "com.microsoft": 1]>
g (float[N, 64] x) => (float[N, 64] y) <float limit = {1000}> {
    top = ReduceMax <keepdims = 0> (x)
    is_wild = Greater(top, limit)
    z = If(is_wild) <
        then_branch = a () => (float[N, 64] first) { first = MatMul(x, rare) },
        else_branch = b () => (float[N, 64] second) { second = MatMul(x, usual) }>
    y = com.microsoft.FastGelu(z)
}
"""


def test_a_branch_that_no_sample_takes_stays_float_and_a_foreign_operator_is_named(tmp_path):
    model, random = onnx.parser.parse_model(BRANCHES), np.random.default_rng(0)
    for name in ("rare", "usual"):
        weight = random.normal(size=(64, 64)).astype("f")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, file := Path(tmp_path, "m.onnx"))
    x = torch.from_numpy(random.normal(size=(900, 64)).astype("f"))
    report = quantize(file, [x], tmp_path / "q.onnx", goal="size", budget=Cosine())
    assert report.size_ratio < 0.7, report
    assert "no sample of the search reaches its branch" in [one.why for one in report.kept_float]
    assert "The file runs only in ONNX Runtime, as it has com.microsoft::FastGelu." in report.notes
    old, new = (OnnxFile(one)({"x": x[:4] * 1e4})["y"] for one in (file, report.files[0]))
    assert torch.equal(old, new)
