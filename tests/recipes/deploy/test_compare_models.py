"""`compare_models` passes rounding, finds everything else, and names the step."""

import copy
import cProfile
import dataclasses
import inspect
import math
import shutil
from collections import UserDict, namedtuple
from pathlib import Path

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchbook.recipes.deploy.compare_models import (
    Close,
    Eager,
    Fault,
    OnnxFile,
    Outcome,
    Probe,
    Signature,
    compare_models,
    map_tensors,
    outputs_of,
    tensors_in,
    verify,
)
from torchbook.recipes.deploy.compare_models.rounding import without_tf32

pytest.importorskip("onnxruntime")


class Fn(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def compared(first, second, *example):
    return compare_models(Fn(first), Fn(second), examples=[example])


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def onnx_file(path, graph):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> g {graph}')
    onnx.save(model, path)
    return path


W, TABLE = randn(300, 8), randn(20, 3)
SAME = {
    "another order of summation": (lambda x: x @ W, lambda x: x.flip(1) @ W.flip(0)),
    "a sum that cancels": (
        lambda x: (x + 1e3).sum(1) - 3e5,
        lambda x: (x + 1e3).flip(1).sum(1) - 3e5,
    ),
    "another formula": (lambda x: x.softmax(1), lambda x: x.log_softmax(1).exp()),
    "a wider type": (lambda x: F.gelu(x @ W), lambda x: F.gelu(x.double() @ W.double()).float()),
}


@pytest.mark.parametrize("name", SAME)
def test_rounding_is_the_same(name):
    comparison = compared(*SAME[name], randn(4, 300))
    assert (comparison.verdict, comparison.findings) == ("same", [])
    (output,) = comparison.outputs
    assert output.max_abs > 0 and output.error <= output.bound


def test_the_measurements_are_those_of_a_plain_formula():
    x = randn(5, 7)
    wrong = x + randn(7) / 100
    (measured,) = Close()({"y": x}, {"y": wrong}, []).measurements
    assert measured.max_abs == pytest.approx(float((x - wrong).abs().max()))
    assert measured.max_rel == pytest.approx(measured.max_abs / float(x.abs().max()))
    assert measured.cosine == pytest.approx(
        float(F.cosine_similarity(x.flatten(), wrong.flatten(), 0))
    )
    assert measured.error > measured.bound > 0


@pytest.mark.parametrize("seed", range(12))
def test_one_element_a_thousandth_off_is_found_beside_a_huge_column(seed):
    torch.manual_seed(seed)
    scales, x = 10.0 ** torch.randint(-6, 7, (6,)), torch.rand(3, 6) + 0.5
    off = torch.ones(18).index_fill(0, torch.randint(18, (1,)), 1.001).view(3, 6)
    model = Fn(lambda x: x.exp() * scales)
    eager = Eager(model, Signature(model, x))
    probes = [Probe.given(eager.signature.inputs)]
    assert not verify(eager, eager, probes).failures
    (failure,) = verify(eager, lambda inputs: {"y": x.exp() * scales * off}, probes).failures
    assert failure.judgement.fault is Fault.VALUES and "1 of 18 values" in failure.judgement.note


def test_an_unused_half_parameter_loosens_nothing():
    model = Fn(lambda x: x * 2)
    model.unused = nn.Parameter(torch.ones(3).half())
    assert (
        compare_models(model, Fn(lambda x: x * 2.001), examples=[randn(4)]).verdict == "different"
    )


def mean_of_kept(x, mask):
    return (x * mask).sum(1) / mask.sum(1).clamp(min=1)


def mean_of_first(x, mask):
    return mean_of_kept(x, torch.arange(x.shape[1]) < mask.sum(1, keepdim=True))


FULL, IDS = torch.ones(3, 6, dtype=torch.long), torch.tensor([1, 4, 6, 9])
HIDDEN = {
    "padded left": (mean_of_kept, mean_of_first, (randn(3, 6), FULL)),
    "nothing kept": (mean_of_kept, lambda x, m: (x * m).sum(1) / m.sum(1), (randn(3, 6), FULL)),
    "repeated": (
        lambda i: torch.zeros(20).index_add(0, i, W[:4, 0]),
        lambda i: torch.zeros(20).index_copy(0, i, W[:4, 0]),
        (IDS,),
    ),
    "unsorted": (lambda i: TABLE[i], lambda i: TABLE[i.sort().values], (IDS,)),
    "indices": (lambda i: TABLE[i], lambda i: TABLE[i.clamp(max=18)], (IDS,)),
    "negative integers": (lambda n: n // 7, lambda n: n.div(7, rounding_mode="trunc"), (IDS,)),
    "beyond float32": (lambda n: n * 2, lambda n: (n.float() * 2).long(), (IDS,)),
    "zeros": (torch.sign, lambda x: x / x.abs(), (randn(9),)),
    "NaN": (lambda x: x.where(~x.isnan(), 0), lambda x: x + 0, (randn(9),)),
    "constants": (lambda x: (x > 37.5).long() + 1, lambda x: (x >= 37.5).long() + 1, (randn(9),)),
}


@pytest.mark.parametrize("kind", HIDDEN)
def test_a_difference_that_the_example_hides_is_found_by_its_kind_of_values(kind):
    first, second, example = HIDDEN[kind]
    torch.testing.assert_close(first(*example), second(*example))
    comparison = compared(first, second, *example)
    assert comparison.verdict == "different"
    assert any(kind in one for one in comparison.tried)
    assert compared(first, first, *example).verdict == "same"


def test_the_report_says_what_was_not_tried_and_why():
    comparison = compared(torch.relu, torch.relu, randn(4))
    assert "masks (no such input)" in comparison.not_tried
    assert "some NaN (the model has no use for them)" in comparison.not_tried
    assert "Not tried: masks" in str(comparison)


def test_the_order_of_ties_is_a_note_and_a_wrong_order_is_not():
    def last_first(x):
        return x.shape[1] - 1 - x.flip(1).sort(stable=True).indices

    tied = compared(lambda x: x.sort().indices, last_first, randn(3, 8))
    assert tied.verdict == "same" and "leaves part of the result open" in tied.notes[0]
    stable = compared(lambda x: x.sort(stable=True).indices, last_first, randn(3, 8))
    assert stable.verdict == "different"


def test_an_empty_answer_is_an_answer():
    comparison = compared(
        lambda x: x[x > 0], lambda x: x[x > 0] if (x > 0).any() else x[:1], randn(9)
    )
    assert comparison.verdict == "different" and "has (0,)" in comparison.findings[0].cause


def test_a_probe_is_dropped_only_if_the_reference_rejects_it():
    def picky(x):
        assert x.any()
        return x

    assert compared(picky, picky, randn(4)).verdict == "same"
    (finding,) = compared(lambda x: x, picky, randn(4)).findings
    assert finding.id == "compare-interface" and "all zeros" in finding.cause
    model = Fn(picky)
    eager = Eager(model, Signature(model, randn(4)))
    with pytest.raises(AssertionError):
        verify(eager, eager, [Probe.given({"input_0": torch.zeros(4)})])


def test_agreement_on_nothing_but_zeros_is_refused():
    with pytest.raises(ValueError, match="would prove nothing"):
        compared(torch.zeros_like, torch.zeros_like, randn(4))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.slope = nn.Linear(6, 6), 0.1

    def forward(self, x):
        x = self.linear(x)
        return F.leaky_relu(x, self.slope)


@pytest.mark.parametrize("as_file", [False, True])
def test_the_first_step_that_differs_is_named_with_its_line(as_file, tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(Block(), Block(), Block()), randn(2, 6)
    other = copy.deepcopy(model)
    other[1].slope = 0.2
    if as_file:
        torch.onnx.export(other, (x,), other := tmp_path / "other.onnx", dynamo=False)
    for sides in ((model, other), (other, model)):
        comparison = compare_models(*sides, examples=[x])
        (finding,) = comparison.findings
        assert (finding.id, finding.module, finding.file) == ("compare-mismatch", "1", __file__)
        assert finding.line == inspect.getsourcelines(Block.forward)[1] + 2
        assert [layer.differs for layer in comparison.layers] == [False] * 3 + [True] * 3
    assert model.training


def test_two_files_need_no_example_and_rounding_is_told_from_error(tmp_path):
    graph = "(float[N, 64] x) => (float[N, 1] y) <int64[1] a = {{1}}, float k = {{{}}}> {{ {} }}"
    before = "s = Mul(x, k) y = ReduceSum(s, a)"
    first = onnx_file(tmp_path / "a.onnx", graph.format(0.3, before))
    after = onnx_file(tmp_path / "b.onnx", graph.format(0.3, "s = ReduceSum(x, a) y = Mul(s, k)"))
    wrong = onnx_file(tmp_path / "c.onnx", graph.format(0.3003, before))
    same = compare_models(first, after)
    assert same.verdict == "same" and same.outputs[0].max_abs > 0
    (finding,) = compare_models(first, wrong).findings
    assert "differs is mul" in finding.cause and finding.line is None
    x = {"x": randn(2, 64)}
    witness = next(OnnxFile(first).witnesses(x)).outputs["y"]
    assert 0 < (witness - OnnxFile(first)(x)["y"]).abs().max() < 1e-4


def test_a_file_is_tried_at_other_sizes_of_its_free_axes(tmp_path):
    graph = "(float[N] x) => (float[N] y) <float n = {4}> { y = Div(x, n) }"
    comparison = compare_models(
        Fn(lambda x: x / len(x)), onnx_file(tmp_path / "a.onnx", graph), examples=[randn(4)]
    )
    assert comparison.verdict == "different" and "At N " in comparison.findings[0].cause


def test_bfloat16_travels_to_a_file_and_back(tmp_path):
    graph = """(bfloat16[3] x) => (bfloat16[3] y)
        { f = Cast<to = 1>(x) n = Neg(f) y = Cast<to = 16>(n) }"""
    file, x = onnx_file(tmp_path / "a.onnx", graph), randn(3).bfloat16()
    assert compare_models(Fn(torch.neg), file, examples=[x]).verdict == "same"
    assert compare_models(Fn(torch.abs), file, examples=[x]).verdict == "different"


@dataclasses.dataclass(frozen=True)
class Box:
    scores: torch.Tensor
    label: str = "kept as it is"


def test_any_container_is_flattened_named_and_rebuilt():
    a, b, c = torch.arange(3.0).split(1)
    tree = UserDict(pair=namedtuple("Pair", "x y")(a, None), box=Box(b), rest=[{"deep": c}])
    assert list(outputs_of(tree)) == ["pair_0", "box_scores", "rest_0_deep"]
    doubled = map_tensors(tree, lambda tensor: tensor * 2)
    assert type(doubled) is UserDict and doubled["box"].label == "kept as it is"
    assert [float(t) for t in tensors_in([doubled, tree])] == [0, 2, 4, 0, 1, 2]


def test_a_model_that_writes_to_its_weights_is_left_as_it_was():
    model = nn.Embedding(5, 3, max_norm=0.1)
    before = model.weight.clone()
    assert compare_models(model, model, examples=[IDS % 5]).verdict == "same"
    assert torch.equal(model.weight, before)


def test_nan_on_one_side_only_is_an_error_and_a_mismatch_raises_nothing():
    model = Fn(torch.relu)
    eager = Eager(model, Signature(model, torch.ones(2)))
    probes = [Probe.given(eager.signature.inputs)]
    (result,) = verify(eager, lambda _: {"y": torch.tensor([1, math.nan])}, probes).results
    assert result.outcome is Outcome.FAILED and "it is nan, not 1" in result.judgement.note


class Scaled(nn.Module):
    def __init__(self, scales):
        super().__init__()
        self.scales, self.weight = scales, randn(64, 64)

    def forward(self, x):
        return x @ self.weight * self.scales


@pytest.mark.parametrize("small", [(slice(None), 7), (3, slice(None))], ids=["column", "row"])
@pytest.mark.parametrize("rows", [4, 300])
def test_a_small_row_or_column_of_a_large_output_stays_strict(rows, small):
    scales = torch.ones(rows, 64)
    scales[small] = 1e-7
    wrong = scales.clone()
    wrong[small] *= 1.01
    models = (Scaled(one) for one in (scales, wrong))
    assert compare_models(*models, examples=[randn(8, rows, 64)]).verdict == "different"


class Buckets(nn.Module):
    def __init__(self, reverse=False, nudge=0.0):
        super().__init__()
        self.reverse, self.nudge, self.weight, self.bias = reverse, nudge, randn(300, 9), randn(9)

    def forward(self, x):
        y = x.flip(1) @ self.weight.flip(0) if self.reverse else x @ self.weight
        places = torch.arange(1, 10).float().log() / math.log(2) - self.nudge
        return y + self.bias[places.long()]


def test_a_table_made_of_integers_gets_no_excuse_from_rounding_and_breaks_no_witness():
    verdicts = [
        compare_models(Buckets(), other, examples=[randn(400, 300)]).verdict
        for other in (Buckets(reverse=True), Buckets(nudge=1e-6))
    ]
    assert verdicts == ["same", "different"]


def test_a_saturated_lstm_is_no_false_alarm(tmp_path):
    torch.manual_seed(0)
    model, x = nn.LSTM(4, 6).eval(), randn(12, 2, 4) * 100
    torch.onnx.export(model, (x,), tmp_path / "m.onnx", dynamo=False)
    assert compare_models(model, tmp_path / "m.onnx", examples=[x]).verdict == "same"


def tf32_settings():
    backends, found = torch.backends, []
    kernels = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.cudnn]
    for read in (lambda: backends.cudnn.allow_tf32, torch.get_float32_matmul_precision):
        try:
            found.append(read())
        except RuntimeError:
            found.append("mixed")
    return [*found, *(one.fp32_precision for one in kernels)]


@pytest.mark.parametrize("chosen", ["nothing", "by the old switch", "by the new switch"])
def test_a_cuda_reference_runs_without_tf32_and_the_setting_comes_back(chosen):
    at_first = tf32_settings()
    with without_tf32(torch.device("cuda")):  # it also undoes what this test sets
        torch.backends.cudnn.allow_tf32 = True
        if chosen == "by the old switch":
            torch.set_float32_matmul_precision("medium")
        elif chosen == "by the new switch":
            torch.backends.cuda.matmul.fp32_precision = "tf32"
            torch.backends.cudnn.conv.fp32_precision = "ieee"
        before = tf32_settings()
        with without_tf32(torch.device("cuda")):
            with torch.backends.cudnn.flags(enabled=False):
                assert not torch.backends.cudnn.enabled
            assert tf32_settings() == [False, "highest", *["ieee"] * 4]
        assert tf32_settings() == before
    assert tf32_settings() == at_first


def test_no_probe_makes_a_file_divide_an_integer_by_zero(tmp_path):
    graph = "(int64[4] a, int64[4] b) => (int64[4] y) { c = Abs(b) y = Mod(a, c) }"
    file = onnx_file(tmp_path / "m.onnx", graph)
    example = {"a": torch.tensor([5, 6, 7, 8]), "b": torch.tensor([1, 2, 3, 4])}
    comparison = compare_models(file, file, examples=[example])
    assert comparison.verdict == "same" and "negative integers" in comparison.tried


class Forked(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.slope = slope

    def forward(self, x):
        return torch.cond(x.sum() > -40, lambda x: x.tanh(), lambda x: x * self.slope, (x,))


def test_both_branches_of_torch_cond_are_compared():
    found = [compare_models(Forked(2), Forked(slope), examples=[randn(3, 4)]) for slope in (2, 3)]
    assert [comparison.verdict for comparison in found] == ["same", "different"]


def test_a_comparison_can_be_profiled():
    def afterwards():
        pass

    with cProfile.Profile() as profile:
        report = compared(torch.sin, torch.sin, torch.rand(3))
        afterwards()
    assert report.verdict == "same"
    assert afterwards.__code__ in [entry.code for entry in profile.getstats()]


@pytest.mark.parametrize(
    ("dtype", "wanted", "got", "is_rounding"),
    [
        (torch.float32, 4e-36, 0, True),
        (torch.float32, 1e-25, 0, False),
        (torch.float64, 1e-306, 0, True),
        (torch.float16, 3e-5, 0, True),
        (torch.float16, 0.01, 0.005, False),
    ],
)
def test_only_an_underflow_may_vanish(dtype, wanted, got, is_rounding):
    expected, actual = ({"y": torch.tensor([1, small], dtype=dtype)} for small in (wanted, got))
    assert (Close()(expected, actual, []).fault is None) == is_rounding


def test_only_a_constant_that_is_too_large_to_probe_is_listed_as_not_tried():
    def limited(x):
        return x.clamp(min=-0.5).clamp(max=1e9)

    untried = compared(limited, limited, randn(4, 3)).not_tried
    assert [one for one in untried if "beside 1e+09" in one or "beside -0.5" in one] == [
        "values beside 1e+09 (too large)"
    ]


@pytest.mark.parametrize("side", ["reference", "candidate"])
def test_an_output_that_only_one_side_has_is_a_difference(side):
    models = [lambda x: {"boxes": x * 2, "scores": x.sum(1)}, lambda x: {"boxes": x * 2}]
    comparison = compared(*models[:: 1 if side == "reference" else -1], randn(3, 4))
    (finding,) = comparison.findings
    assert (comparison.verdict, finding.id) == ("different", "compare-interface")
    assert (
        finding.cause == f"Only the {side} returns scores. The other outputs match on the probes."
    )


def test_an_output_that_only_some_inputs_bring_is_a_difference():
    def warns(x):
        return {"y": x * 2} | ({} if x.any() else {"is_blank": x.sum()})

    assert compared(lambda x: {"y": x * 2}, warns, randn(3)).verdict == "different"


ARRAY = randn(4, 6).double().numpy()


@pytest.mark.parametrize(
    "example", [ARRAY, {"x": ARRAY, "label": ARRAY[:, 0]}, [ARRAY, IDS], (ARRAY.astype(">f4"),)]
)
def test_examples_may_be_arrays_and_may_have_labels(example):
    torch.manual_seed(0)
    model, x = Block(), torch.zeros(4, 6)
    comparison = compare_models((model, x), (model, x), examples=[example])
    assert comparison.verdict == "same"
    assert compare_models(model, model, examples=[ARRAY.astype("f")]).verdict == "same"
    with pytest.raises(ValueError, match="x is uint8, and the model takes float32"):
        compare_models((model, x), (model, x), examples=[ARRAY.astype("uint8")])


def test_a_model_with_nothing_to_run_on_is_refused_for_that():
    with pytest.raises(ValueError, match=r"linear\.weight is on the meta device"):
        compare_models(Block(), Block().to("meta"), examples=[randn(2, 6)])
    with pytest.raises(ValueError, match=r"empty, with the shape \(0, 6\)"):
        compare_models(Block(), Block(), examples=[randn(0, 6)])
    model = nn.Sequential(Block(), Block())
    model[0].linear.bias.data[2] = math.nan
    with pytest.raises(ValueError, match=r"are NaN or infinite, and the weight 0\.linear\.bias"):
        compare_models(model, model, examples=[randn(2, 6)])


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of maps")
def test_no_file_is_removed_while_it_is_mapped(tmp_path, monkeypatch):
    removed, remove = {}, shutil.rmtree

    def watched(folder, *arguments, **options):
        removed[folder] = str(folder) in Path("/proc/self/maps").read_text()
        remove(folder, *arguments, **options)

    torch.onnx.export(nn.Linear(64, 64), (randn(2, 64),), tmp_path / "m.onnx", dynamo=False)
    monkeypatch.setattr(shutil, "rmtree", watched)
    file, x = OnnxFile(tmp_path / "m.onnx"), {"x": randn(2, 64)}
    assert file.steps(x) and list(file.witnesses(x))
    file.close()
    assert list(removed.values()) == [False, False] and not any(map(Path.exists, removed))


def test_a_tiny_model_is_not_called_too_large_for_a_probe():
    class Masked(nn.Linear):
        def forward(self, x, mask, scale):
            return super().forward(x) * mask[..., None] * scale

    model = Masked(4, 5)
    example = {"mask": torch.ones(2, 3), "x": torch.randn(2, 3, 4), "scale": 2.0}
    reasons = "; ".join(compare_models(model, copy.deepcopy(model), examples=[example]).not_tried)
    assert "the limit on probes was reached" in reasons and "too large" not in reasons
