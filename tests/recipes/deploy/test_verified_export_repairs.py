"""Each repair against eager, through a plain export and ONNX Runtime, at sizes never traced."""

import copy
import math

import onnx
import onnx_ir as ir
import onnxruntime
import onnxscript
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

from torchbook.recipes.deploy.verified_export.repairs import Repairs
from torchbook.recipes.deploy.verified_export.repairs.table import STAGES

pytestmark = pytest.mark.filterwarnings("ignore")
both_exporters = pytest.mark.parametrize("exporter", ["dynamo", "legacy"])
NAN, INF = math.nan, math.inf


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Bundle(nn.Module):
    """Many results in one export, which is far quicker than an export for each."""

    def __init__(self, compute, **layers):
        super().__init__()
        self.compute, self.layers = compute, nn.ModuleDict(layers)

    def forward(self, *inputs):
        return self.compute(*inputs, **self.layers)


class Traced(nn.Module):
    def __init__(self, model, repairs):
        super().__init__()
        self.model, self.tracing = repairs.prepare(model), repairs.tracing

    def forward(self, *inputs):
        with self.tracing():
            return tuple(tree_leaves(self.model(*inputs)))


def exported(model, example, axes, exporter, folder, **options):
    names, file = [f"in{i}" for i in range(len(example))], str(folder / "model.onnx")
    options |= {"input_names": names, "opset_version": 20}
    if exporter == "legacy":
        dynamic = dict(zip(names, axes, strict=True))
        torch.onnx.export(model, example, file, dynamo=False, dynamic_axes=dynamic, **options)
        return ir.load(file)
    shapes = (tuple(dict.fromkeys(one, torch.export.Dim.DYNAMIC) for one in axes),)
    return torch.onnx.export(
        model, example, dynamic_shapes=shapes, optimize=False, verbose=False, **options
    ).model


@pytest.fixture
def check(tmp_path):
    """Exports at the first example, with each axis free that the others vary, and compares all."""

    def check(model, examples, exporter, *, keep_nan=False, rtol=1e-5, atol=1e-5):
        model = (model if isinstance(model, nn.Module) else Bundle(model)).eval()
        axes = [
            [axis for axis in range(same[0].dim()) if len({t.shape[axis] for t in same}) > 1]
            for same in zip(*examples, strict=True)
        ]
        repairs = Repairs(exporter, keep_nan=keep_nan)
        with torch.no_grad():
            traced = Traced(copy.deepcopy(model), repairs).eval()
        graph = exported(traced, examples[0], axes, exporter, tmp_path, **repairs.options)
        repairs.mend(graph)
        if exporter == "dynamo":
            onnxscript.optimizer.optimize(graph)
        proto = ir.to_proto(graph)
        onnx.checker.check_model(proto, full_check=True)
        session = onnxruntime.InferenceSession(
            proto.SerializeToString(), providers=["CPUExecutionProvider"]
        )
        problems = []
        for number, example in enumerate(examples):
            feed = {i.name: example[int(i.name[2:])].numpy() for i in session.get_inputs()}
            actual = iter(session.run(None, feed))
            with torch.no_grad():
                expected = model(*example)
            for name, results in expected.items():
                for theirs in tree_leaves(results):
                    ours, exact = torch.from_numpy(next(actual)), not theirs.is_floating_point()
                    limits = {"rtol": 0, "atol": 0} if exact else {"rtol": rtol, "atol": atol}
                    try:
                        torch.testing.assert_close(ours, theirs, equal_nan=True, **limits)
                    except AssertionError as error:
                        problems.append(f"{name}, example {number}: {error}")
        assert not problems, "\n".join(problems)
        return repairs.applied

    return check


def with_edges(x, edges):
    places = torch.randperm(x.numel())[: len(edges)]
    return x.flatten().index_put((places,), torch.tensor(edges, dtype=x.dtype)).view_as(x)


def test_a_stage_has_one_rewrite_for_an_operator():
    for stage in STAGES:
        names = [name for repair in stage for name in repair.calls]
        assert len(names) == len(set(names))


def test_an_unknown_exporter_is_refused():
    with pytest.raises(ValueError, match="jit"):
        Repairs("jit")


@both_exporters
def test_a_healthy_model_keeps_its_graph(exporter, tmp_path):
    def compute(x, conv, encoder):
        tokens = F.max_pool2d(conv(x).relu(), 2).flatten(2).transpose(1, 2)
        return encoder(tokens).reshape(-1, tokens.shape[2] // 2).clamp(0, 1).amax(1)

    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = Bundle(compute, conv=nn.Conv2d(3, 4, 3), encoder=nn.TransformerEncoder(layer, 1)).eval()
    repairs, example = Repairs(exporter), (torch.randn(2, 3, 8, 8),)
    graphs = [
        exported(one, example, [[0]], exporter, tmp_path)
        for one in (model, Traced(copy.deepcopy(model), repairs).eval())
    ]
    repairs.mend(graphs[1])
    assert repairs.applied == []
    assert [n.op_type for n in graphs[0].graph] == [n.op_type for n in graphs[1].graph]


@both_exporters
def test_linear_algebra(check, exporter):
    def compute(a, b, singular):
        positive = a @ a.transpose(1, 2)
        return {
            "inverse": (torch.linalg.inv(a), a[0].inverse()),
            "solve": (torch.linalg.solve(a, b), torch.linalg.solve(a, b[0, :, 0])),
            "from the right": torch.linalg.solve(a[0], b.transpose(1, 2), left=False),
            "triangular": torch.linalg.solve_triangular(a / 8, b, upper=True, unitriangular=True),
            "cholesky": torch.cholesky_solve(b, torch.linalg.cholesky(positive, upper=True), True),
            "determinants": (torch.logdet(a * 1e20), tuple(torch.linalg.slogdet(singular))),
            "float64": singular.double().det(),
            "info": torch.linalg.inv_ex(singular).info,
            "power": torch.linalg.matrix_power(a, -2),
        }

    def example(batch, size):
        a = torch.linalg.qr(torch.randn(batch, size, size)).Q * (1 + torch.rand(batch, 1, size))
        a[0] = torch.eye(size).roll(1, 0)  # every pivot is zero until rows are swapped
        singular = a.clone()
        singular[-1, :, -1] = 0
        return a.contiguous(), torch.randn(batch, size, 2), singular.contiguous()

    applied = check(compute, [example(2, 3), example(1, 1), example(3, 12)], exporter)
    assert "rewrote matrix inverse or factorisation as elimination" in applied


@both_exporters
def test_scatters_with_repeated_indices(check, exporter):
    def compute(base, source, index):
        spread = index[:, None].expand(-1, 2)
        return {
            **{
                f"{how}, {own}": base.scatter_reduce(0, spread, source, how, include_self=own)
                for how in ("sum", "prod", "mean", "amax", "amin")
                for own in (True, False)
            },
            "integer mean": (base * 9).long().scatter_reduce(0, spread, (source > 0) * -7, "mean"),
            "index_add": base.t().clone().index_add_(-1, index, source.t(), alpha=2),
            "index_reduce": base.index_reduce(0, index, source, "mean", include_self=False),
            "index_put": base.index_put((index - 4, index % 3), source[:, 0], accumulate=True),
            "scatter": base.scatter(0, spread, 2.0, reduce="multiply"),
        }

    def example(rows, count):
        return torch.randn(rows, 3), torch.randn(count, 3), torch.randint(0, 4, (count,))

    alone = torch.randn(4, 3), torch.tensor([[-INF, INF, 1]]), torch.tensor([2])
    check(compute, [example(5, 6), example(7, 19), alone, example(4, 0)], exporter)


@both_exporters
def test_searching(check, exporter):
    def compute(bounds, values):
        ordered, order = bounds.sort()
        return {
            "left": torch.searchsorted(ordered, values),
            "right": torch.searchsorted(ordered[0], values, side="right", out_int32=True),
            "sorter": torch.searchsorted(bounds, values, sorter=order, right=True),
            "unsorted": torch.searchsorted(bounds, values),
            "number": torch.searchsorted(ordered[0], 0.5),
            "integers": torch.bucketize(values.clamp(-9, 9), ordered[0].long()),
        }

    def example(rows, bounds, values):
        edges = with_edges(torch.randn(rows, values).round(), [NAN, INF, -INF])
        return torch.randn(rows, bounds).round(), edges

    check(compute, [example(2, 5, 4), example(1, 1, 6), example(3, 64, 30)], exporter)


@both_exporters
def test_division_and_large_integers(check, exporter):
    def compute(a, b, x):
        return {
            "floor": (torch.div(a, b, rounding_mode="floor"), a // b, a.int() // -7, 10**12 // b),
            "trunc": (a.div(b, rounding_mode="trunc"), a.clone().div_(-3, rounding_mode="trunc")),
            "remainder": (a % b, a % -86400, -5 % b),
            "by a size": a.div(a.shape[1], rounding_mode="floor"),
            "floats": (x // 0.1, x % -0.1, (x * 1e6) % 7),
            "clamp": (a.clamp(0, 2**32), a.clamp(min=b), torch.min(a, b), a.relu(), a.sign()),
            "extremes": (a.max(), tuple(a.min(1)), a.amax((0, -1), keepdim=True)),
            "power": b**6,
        }

    def example(rows, columns, top):
        a = with_edges(torch.randint(-top, top, (rows, columns)), [0, -1, 2**31, 2**24 + 1])
        b = torch.randint(-500, 500, (rows, columns)) * 2 + 1
        return a, b, torch.randn(rows, columns).round(decimals=1)

    examples = [example(2, 3, 99), example(3, 40, 2**32), example(4, 9, 2**62)]
    check(compute, examples, exporter)


@both_exporters
def test_nan_and_infinity_are_kept_when_asked(check, exporter):
    def compute(x, index):
        return {
            "values": (x.amax(-1), x.amin((0, 1)), x.max(), tuple(torch.aminmax(x, dim=1))),
            "places": (tuple(x.max(1)), x.argmin(), x.argmax(-1, keepdim=True)),
            "clamps": (x.clamp(min=0), F.relu(x.clone(), inplace=True), F.relu6(x), x.sign()),
            "pairs": torch.maximum(x, x.flip(0)),
            "pools": (F.max_pool2d(x[None], 2), F.adaptive_max_pool1d(x, 2)),
            "sorts": (tuple(x.sort(stable=True, descending=True)), x.topk(2, 1).values),
            "median": (x.median(-1).values, x.nanmedian(-1).values),
            "scatter": x.scatter_reduce(1, index, x, "amin", include_self=False),
        }

    def example(*shape):
        x = with_edges(torch.randn(shape), [NAN, INF, -INF] * shape[0])
        x[-1, :2, :2] = -INF
        return x, torch.randint(0, 2, shape)

    applied = check(compute, [example(2, 4, 6), example(5, 9, 37)], exporter, keep_nan=True)
    assert "kept NaN and infinity as torch does" in applied


@both_exporters
def test_scans_and_order_statistics(check, exporter):
    def compute(x, tied):
        shares = torch.tensor([0, 0.3, 1])
        return {
            "running": (tuple(tied.cummax(1)), tuple(tied.cummin(0)), x.cumprod(-1)),
            "logcumsumexp": ((x * 200).logcumsumexp(1), x.relu().log().logcumsumexp(0)),
            "stable": (tied.argsort(stable=True), (x > 0).sort(stable=True, descending=True)[1]),
            "median": (tuple(x.median(0, keepdim=True)), x.median(), tuple(x.kthvalue(1))),
            "quantile": (x.quantile(shares, 0, True), x.quantile(0.4, interpolation="nearest")),
        }

    def example(*shape):
        return torch.randn(shape), with_edges(torch.randn(shape).round(), [INF])

    check(compute, [example(3, 4), example(1, 1), example(6, 33)], exporter)


@both_exporters
def test_counting_and_distances(check, exporter):
    def compute(ids, x):
        return {
            "bincount": (ids.bincount(minlength=3), ids.bincount(x[:, 0])),
            "histc": (x.histc(5), x.round().histc(4, -1, 1)),
            "one_hot": (F.one_hot(ids), F.one_hot(ids * 0, x.shape[0])),
            "unique": ids.int().unique(return_counts=True),
            "roll": (x.roll(-x.shape[0] - 1), torch.fft.fftshift(x), torch.fft.ifftshift(x, 0)),
            "isin": torch.isin(ids, torch.tensor([1, 3]), invert=True),
            "runs": ids.unique_consecutive(return_inverse=True, return_counts=True),
            "repeats": (x.repeat_interleave(ids, 0), x.repeat_interleave(2)),
            "cdist": [torch.cdist(x, x.flip(0) + 1, p) for p in (1.0, 2.0, 3.0, INF)],
            "pdist": F.pdist(x),
        }

    def example(count, top):
        return torch.randint(0, top, (count,)), torch.randn(count, 3)

    check(compute, [example(6, 4), example(2, 1), example(17, 6)], exporter)


@both_exporters
def test_elementwise_functions_keep_small_and_extreme_values(check, exporter):
    def compute(a, b):
        return {
            "small": (a.log1p(), a.expm1(), F.logsigmoid(a)),
            "pairs": (a.logaddexp(b), a.hypot(b), a.atan2(b), a.copysign(b), a.fmax(b), a.fmin(b)),
        }

    edges = torch.tensor([0, -0.0, 1e-9, -1e-6, 0.5, -1, 3, -30, 200, 1e30, INF, -INF, NAN])
    pairs = tuple(column.clone() for column in torch.cartesian_prod(edges, edges).t())
    check(compute, [(torch.randn(3), torch.randn(3)), pairs], exporter, atol=1e-30)


@both_exporters
def test_stft_and_its_inverse(check, exporter):
    window = torch.hann_window(12)

    def compute(wave):
        spectrum = torch.stft(wave, 16, 4, 12, window, return_complex=True)
        masked = spectrum * spectrum.abs().sigmoid()
        options = {"center": False, "normalized": True, "onesided": False}
        odd = wave[0].stft(9, 2, return_complex=True, **options)
        return {
            "parts": (torch.view_as_real(spectrum), odd.real, odd.imag),
            "real": torch.stft(wave, 8, pad_mode="constant", return_complex=False),
            "inverse": torch.istft(masked, 16, 4, 12, window, length=wave.shape[-1]),
            "two-sided": torch.istft(odd, 9, 2, **options),
            "longer": torch.istft(spectrum[0], 16, 4, length=60),
        }

    check(compute, [(torch.randn(2, 40),), (torch.randn(1, 23),), (torch.randn(3, 91),)], exporter)


@both_exporters
def test_fourier_transforms_and_complex_arithmetic(check, exporter):
    def compute(x):
        spectrum = torch.fft.rfft2(x, norm="ortho")
        z = torch.polar(x.abs() + 1, x)
        z *= z.conj() + 1j
        mixed = torch.einsum("bij,bkj->bik", z, z / (z - 9))
        return {
            "scaled": torch.fft.irfft2(spectrum * (1 + 2j), s=x.shape[1:], norm="ortho"),
            "resized": torch.fft.ifft(x, n=7, dim=1).imag.clone(),
            "arithmetic": (mixed.transpose(1, 2).imag, z.angle()),
        }

    examples = [(torch.randn(2, 4, 6),), (torch.randn(3, 9, 5),)]
    check(compute, examples, exporter, atol=1e-4)


fails_on_torch_2_11 = pytest.mark.xfail(
    torch.__version__ < "2.12",
    reason="torch.export 2.11 cannot assign to a slice of a dynamic axis, even of a real tensor",
    raises=torch.onnx.OnnxExporterError,
    strict=True,
)


@pytest.mark.parametrize("exporter", [pytest.param("dynamo", marks=fails_on_torch_2_11), "legacy"])
def test_assignment_to_part_of_a_spectrum(check, exporter):
    def compute(x):
        spectrum = torch.fft.rfft2(x, norm="ortho")
        low = torch.zeros(spectrum.shape, dtype=torch.cfloat)
        low[:, :2] = spectrum[:, :2] * (1 + 2j)
        return {"filtered": torch.fft.irfft2(low, s=x.shape[1:], norm="ortho")}

    examples = [(torch.randn(2, 4, 6),), (torch.randn(3, 9, 5),)]
    check(compute, examples, exporter, atol=1e-4)


@both_exporters
def test_attention_rows_that_are_fully_masked(check, exporter):
    def compute(x, padded, attention):
        heads, allowed = x.unflatten(2, (2, 2)).transpose(1, 2), ~padded[:, None, None]
        places = torch.arange(x.shape[1])
        causal = allowed & (places[:, None] >= places)
        bias = torch.zeros_like(causal, dtype=x.dtype).masked_fill(~causal, -INF)
        return {
            "bool": F.scaled_dot_product_attention(heads, heads, heads, causal, scale=0.3),
            "float": F.scaled_dot_product_attention(heads, heads, heads, attn_mask=bias),
            "three axes": F.scaled_dot_product_attention(x, x, x, causal[:, 0]),
            "step by step": attention(x, x + 1, x, padded, need_weights=False)[0],
            "fused": attention(x, x, x, padded, need_weights=False)[0],
        }

    model = Bundle(compute, attention=nn.MultiheadAttention(4, 2, batch_first=True))
    length = 6 if exporter == "dynamo" else 5  # legacy fixes it inside nn.MultiheadAttention
    left = torch.arange(length) < torch.tensor([[0], [2], [6]])
    examples = [(torch.randn(*mask.shape, 4), mask) for mask in (torch.zeros(2, 5).bool(), left)]
    assert "zeroed attention rows that are fully masked" in check(model, examples, exporter)


class OwnEncoder(nn.TransformerEncoder):
    def forward(self, x, padded):
        return 2 * super().forward(x, src_key_padding_mask=padded)


@both_exporters
def test_transformer_encoder_with_padding(check, exporter):
    def compute(x, padded, stock, unchecked, odd):
        places = torch.arange(x.shape[1])
        return {
            "stock": stock(x, src_key_padding_mask=padded),
            "unchecked": unchecked(x, padded),
            "no fast path": odd(x, places[:, None] < places, padded),
        }

    def layer(heads):
        return nn.TransformerEncoderLayer(4, heads, 8, batch_first=True)

    model = Bundle(
        compute,
        stock=nn.TransformerEncoder(layer(2), 1, nn.Linear(4, 4)),
        unchecked=OwnEncoder(layer(2), 1, mask_check=False),
        odd=nn.TransformerEncoder(layer(1), 1),
    )
    right = torch.arange(5) >= torch.tensor([[4], [2], [0]])
    masks = [right, right.flip(1), torch.zeros(2, 5).bool()]
    if exporter == "dynamo":  # the legacy exporter fixes the length inside nn.MultiheadAttention
        masks.append(torch.arange(7) >= torch.tensor([[7], [1]]))
    check(model, [(torch.randn(*mask.shape, 4), mask) for mask in masks], exporter)


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = nn.ModuleList([nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.Dropout()])
        self.turns = 2

    def forward(self, x, shift: float = 1.0):
        for step in self.steps:
            x = step(x)
        value, gate = x.chunk(2, 1)
        for _ in range(self.turns):
            value = value.tanh() * gate.sigmoid() + shift
        return value.view(x.size(0), 2 * x.size(2)) / math.sqrt(x.size(2))


def rounded_thirds(x):
    return torch.div((x * 1e9).long(), x.shape[-1] + 3, rounding_mode="floor")


@both_exporters
def test_scripted_and_traced_parts(check, exporter):
    function, x = torch.jit.script(rounded_thirds), torch.randn(2, 2, 5)

    def compute(x, scripted, traced):
        return {
            "modules": (scripted(x), scripted(x, shift=2.0), traced(x)),
            "function": function(x),
        }

    traced = torch.jit.trace(nn.Sequential(nn.Conv1d(2, 3, 3), nn.Flatten()), x)
    model = Bundle(compute, scripted=torch.jit.script(Gate()), traced=traced)
    stock_call = torch.ScriptFunction.__call__
    applied = check(model, [(x,), (torch.randn(3, 2, 9),)], exporter)
    assert "replayed a scripted module in Python" in applied
    assert torch.ScriptFunction.__call__ is stock_call


def padded_as_same(x, kernel, stride, fill=0.0):
    rows, columns = (max((math.ceil(n / stride) - 1) * stride + kernel - n, 0) for n in x.shape[2:])
    sides = [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2]
    return F.pad(x, sides, value=fill)


class SameConv(nn.Conv2d):
    def forward(self, x):
        x = padded_as_same(x, self.kernel_size[0], self.stride[0])
        return F.conv2d(x, self.weight - self.weight.mean(), self.bias, self.stride)


class SameMax(nn.MaxPool2d):
    def forward(self, x):
        return super().forward(padded_as_same(x, self.kernel_size, self.stride, -INF))


class SameAverage(nn.AvgPool2d):
    def forward(self, x):
        return super().forward(padded_as_same(x, self.kernel_size, self.stride))


class SameConvThenMore(SameConv):
    def forward(self, x):
        return super().forward(x).relu()


class AlwaysPadded(nn.Conv2d):
    def forward(self, x):
        return super().forward(F.pad(x, (0, 1, 0, 1)))


def test_same_padding_is_found_by_what_a_layer_does(check):
    model = Bundle(
        lambda x, **layers: {name: layer(x) for name, layer in layers.items()},
        conv=SameConv(2, 3, 5, 2),
        skipping=SameConv(2, 3, 1, 3),
        maximum=SameMax(3, 2),
        average=SameAverage(3, 2),
        more=SameConvThenMore(2, 3, 3, 2),
        always=AlwaysPadded(2, 3, 3, 2),
    )
    examples = [(torch.randn(2, 2, *size),) for size in ((12, 14), (9, 7), (5, 16))]
    assert check(model, examples, "dynamo") == ["left SAME padding to the runtime"]


@both_exporters
def test_pools_that_follow_the_size(check, exporter):
    def compute(x):
        return {"adaptive": F.adaptive_avg_pool2d(x, 3), "global": F.max_pool2d(x, x.shape[2:])}

    assert check(compute, [(torch.randn(2, 2, 6, 9),), (torch.randn(1, 2, 7, 5),)], exporter) == [
        "rewrote adaptive pooling with windows that follow the size",
        "rewrote a pool over the whole input as a reduction",
        "rewrote a long sum or mean so that its rounding does not add up",
    ]


def test_unpacked_sequences_stop_at_the_longest(check):
    def compute(x, lengths, rnn):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths)
        return {"padded": nn.utils.rnn.pad_packed_sequence(rnn(packed)[0])[0]}

    examples = [(torch.randn(5, 2, 3), torch.tensor(lengths)) for lengths in ([5, 2], [3, 1])]
    applied = check(Bundle(compute, rnn=nn.GRU(3, 2)), examples, "legacy")
    assert "trimmed unpacked sequences to the longest one" in applied


def test_attention_with_two_batch_axes(check):
    def compute(x):
        bias = x[..., 0].unsqueeze(-2).expand(*x.shape[:-1], -1)
        return {"five axes": F.scaled_dot_product_attention(x, x + 1, x, bias)}

    check(compute, [(torch.randn(2, 3, 2, 5, 4),), (torch.randn(3, 2, 2, 7, 4),)], "dynamo")
