import contextlib
import importlib.util
import os
import signal
import sys

import numpy as np
import onnx
import psutil
import pytest
import torch
import torch.nn.functional as F

from torchbook.recipes.deploy.onnx_compare import Mismatch
from torchbook.recipes.deploy.onnx_inspect import OnnxFileError, summarize
from torchbook.recipes.deploy.other_runtimes import ConversionError, convert, tensorrt_findings
from torchbook.recipes.deploy.other_runtimes.children import run_tool
from torchbook.recipes.deploy.other_runtimes.profiles import profile_of


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


ON_CPU = [
    pytest.param("openvino", marks=needs("openvino")),
    pytest.param("mnn", marks=needs("MNN")),
    pytest.param("ncnn", marks=[needs("ncnn"), needs("pnnx")]),
]
ON_GPU = pytest.param(
    "tensorrt",
    marks=[
        pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
        needs("tensorrt"),
    ],
)
NET = """(float[1, 3, H, W] z, float[1, 4, H, W] a)
    => (float[1, 4, H, W] rest, float[1, 4, 1, 1] mean) {
    c = Conv<pads = [1, 1, 1, 1], kernel_shape = [3, 3]>(z, w)
    r = Relu(c)  rest = Sub(r, a)  mean = GlobalAveragePool(r)
}"""
WEIGHT = np.random.default_rng(0).standard_normal((4, 3, 3, 3)).astype("f")
# Records every attempt to reach out, in any Python child, and stops it.
WATCH = """
import os, sys
def watch(event, arguments):
    reports = ("openvino_telemetry.main", "MNN.tools.utils.log")
    if event in ("socket.connect", "socket.getaddrinfo", "os.system", "urllib.Request") or (
        event == "import" and arguments[0] in reports
    ):
        print(event, file=open(os.environ["WATCH_LOG"], "a"))
        raise RuntimeError(event)
sys.addaudithook(watch)
print("watching", os.environ.get("ORT_DISABLE_TELEMETRY"), file=open(os.environ["WATCH_LOG"], "a"))
"""


@pytest.fixture
def file(tmp_path):
    def write(graph, opset=18):
        header = f'<ir_version: 10, opset_import: ["": {opset}, "mine": 1]> g '
        model = onnx.parser.parse_model(header + graph)
        if graph == NET:
            model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
        if "mine." not in graph:
            del model.opset_import[1]
        onnx.save(model, tmp_path / "模型 1.onnx")
        return tmp_path / "模型 1.onnx"

    return write


@pytest.mark.parametrize("runtime", [*ON_CPU, ON_GPU])
def test_matches_pytorch_at_an_unseen_size_and_calls_nobody(file, tmp_path, monkeypatch, runtime):
    (tmp_path / "watch").mkdir()
    (tmp_path / "watch" / "sitecustomize.py").write_text(WATCH)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "watch"), prepend=os.pathsep)
    monkeypatch.setenv("WATCH_LOG", str(log := tmp_path / "watch" / "log"))
    source = file(NET)
    before = source.read_bytes()

    converted = convert(source, runtime, tmp_path / "输出 1")
    assert converted.checked_at == ("H=32, W=32", "H=37, W=39", "H=64, W=96")
    z, a = torch.randn(1, 7, 41, 35, generator=torch.Generator().manual_seed(0)).split([3, 4], 1)
    hidden = F.conv2d(z, torch.from_numpy(WEIGHT), padding=1).relu()
    difference, mean = converted.run({"a": a, "z": z})
    assert np.allclose(difference, hidden - a, atol=1e-4)
    assert np.allclose(mean, hidden.mean((2, 3), keepdim=True), atol=1e-4)

    assert set(log.read_text().splitlines()) == {"watching 1"}
    assert set(converted.folder.iterdir()) == set(converted.files)
    assert {path.name for path in tmp_path.iterdir()} == {source.name, "输出 1", "watch"}
    assert source.read_bytes() == before


@pytest.mark.parametrize("runtime", ON_CPU[:2])
def test_narrowed_integers_are_refused_and_small_ones_come_back_as_declared(
    file, tmp_path, runtime
):
    source = file("(int64[N] x) => (int64[N] y) <int64 k = {3}> { y = Mul(x, k) }")
    (tmp_path / "empty").mkdir()
    with pytest.raises(Mismatch, match=r"integers beyond .* pass small_integers=True"):
        convert(source, runtime, tmp_path / "empty")
    converted = convert(source, runtime, tmp_path / "empty", small_integers=True)
    (result,) = converted.run(np.arange(5))
    assert result.dtype == np.int64 and result.tolist() == [0, 3, 6, 9, 12]
    with pytest.raises(ValueError, match="x is beyond 2"):
        converted.run(np.array([-(2**24) - 1]))


@needs("MNN")
def test_a_conversion_that_succeeds_and_is_wrong_leaves_nothing(file, tmp_path):
    source = file("(float[4] x) => (float[4] y) { y = Round(x) }")
    halves = np.array([0.5, 1.5, 2.5, 3.5], "f")  # ONNX rounds these to even, and MNN up
    with pytest.raises(Mismatch, match=r"mnn converted and ran it, but .* 2 of 4 values"):
        convert(source, "mnn", tmp_path / "out", examples=[halves])
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("runtime", ON_CPU)
def test_an_operator_that_the_runtime_lacks_is_named(file, tmp_path, runtime):
    source = file("(float[5] x) => (float[5] y) { y = ai.onnx.ml.Binarizer(x) }")
    model = onnx.load(source)
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    onnx.save(model, source)
    with pytest.raises(ConversionError, match="Binarizer"):
        convert(source, runtime, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("code", "timeout", "cause"),
    [
        ("import os; os.kill(os.getpid(), 9)", 60, f"crashed .{signal.strsignal(9)}"),
        ("import time; time.sleep(60)", 0.2, r"stopped after 0\.2 s"),
        (
            "print('Error: no such layer'); print('bye'); exit(1)",
            60,
            "failed: Error: no such layer$",
        ),
    ],
)
def test_a_tool_that_dies_or_hangs(tmp_path, code, timeout, cause):
    with pytest.raises(ConversionError, match=cause):
        run_tool("The tool", [sys.executable, "-c", code], tmp_path, timeout)


def test_a_tool_that_is_stopped_takes_its_children_along(tmp_path):
    child = "import os, time; print(os.getpid(), flush=True); time.sleep(60)"
    code = f"import subprocess, sys; subprocess.run([sys.executable, '-S', '-c', {child!r}])"
    with pytest.raises(ConversionError, match="stopped") as stopped:
        run_tool("The tool", [sys.executable, "-S", "-c", code], tmp_path, 3)
    with contextlib.suppress(psutil.NoSuchProcess):
        orphan = psutil.Process(int(stopped.value.log))
        psutil.wait_procs([orphan], timeout=2)
        assert orphan.status() == psutil.STATUS_ZOMBIE


def test_an_engines_profile_covers_the_ranges_and_what_is_tried(file):
    inputs = summarize(file(NET)).inputs
    tried = [[(1, channels, *size) for channels in (3, 4)] for size in [(32, 32), (64, 96)]]
    assert profile_of(inputs, tried, {})["z"] == ((1, 3, 32, 32), (1, 3, 32, 32), (1, 3, 64, 96))
    least, _, greatest = profile_of(inputs, tried, {"H": (8, 40), "W": (48, 640)})["a"]
    assert (least, greatest) == ((1, 4, 8, 32), (1, 4, 64, 640))
    for ranges, cause in [({"N": (1, 2)}, "no free axis"), ({"H": (9, 8)}, "least, greatest")]:
        with pytest.raises(ValueError, match=cause):
            profile_of(inputs, tried, ranges)


def test_bad_arguments_change_nothing(file, tmp_path, monkeypatch):
    source = file(NET)
    for taken in (source, tmp_path):
        with pytest.raises(FileExistsError, match="in use"):
            convert(source, "mnn", taken)
    with pytest.raises(ValueError, match="Choose from openvino"):
        convert(source, "tengine", tmp_path / "out")
    monkeypatch.setitem(sys.modules, "MNN", None)
    with pytest.raises(ModuleNotFoundError, match="pip install MNN"):
        convert(source, "mnn", tmp_path / "out")
    source.write_bytes(source.read_bytes()[:200])
    for work in (tensorrt_findings, lambda path: convert(path, "mnn", tmp_path / "out")):
        with pytest.raises(OnnxFileError, match="truncated"):
            work(source)
    assert list(tmp_path.iterdir()) == [source]


def one_node(node):
    inputs = "float[1, 2, 9, 9] x, float[1, 2, 9, 9, 9] cube, float[N, 2] free, int64[1] given"
    constants = "int64[1] one = {1}, int64[1] most = {3839}, int64[1] many = {3840}, float s = {1}"
    constants += ", int8 zero = {0}, int8 three = {3}"
    return f"({inputs}) => (float[] y) <{constants}> {{ {node} }}"


@pytest.mark.parametrize(
    ("node", "allowed", "rejected", "problem"),
    [
        ("y = {}(x)", "Relu", "Det", "not supported"),
        ("y = {}(x)", "Abs", "mine.Abs", "plugin"),
        ('y = Resize<mode = "{}">(x, , s)', "cubic", "area", "mode=area"),
        ("y = Resize<antialias = {}>(x, , s)", 0, 1, "antialias=1"),
        ('y = ScatterND<reduction = "{}">(x, one, x)', "none", "add", "reduction=add"),
        ("y, i = TopK(x, {})", "most", "many", "K is 3840"),
        ("y = ReduceSum(x, {})", "one", "given", "'given' must be a constant"),
        ("k = {}  y = Squeeze(x, k)", "Constant<value_ints = [0]>()", "Neg(given)", "constant"),
        ("k = Neg({})  y = Unsqueeze(x, k)", "one", "given", "'k' must be a constant"),
        ("k = {}(given)  y = CumSum(x, k)", "Size", "Neg", "'k' must be a constant"),
        ("y = STFT(x, {})", "one", "given", "'given' must be a constant"),
        ("y = Attention(x, x, x{})", "", ", , x, x", "past_key"),
        ("y = Attention<softcap = {}>(x, x, x)", 0.0, 9.0, "softcap=9"),
        ("y = TensorScatter<axis = {}>(x, x)", -2, 1, "axis=1"),
        ("y = MaxPool<kernel_shape = [2, 2], dilations = [1, {}]>(x)", 1, 2, "dilations"),
        ("y = AveragePool<kernel_shape = {}>(x)", "[2]", "[2, 2, 2, 2]", "up to 3-D"),
        ("{} = MaxPool<kernel_shape = [2, 2]>(x)", "y", "y, i", "first output"),
        ("y = QuantizeLinear(x, s, {})", "zero", "three", "zero point"),
        ("r = Relu({})  y = GridSample(r, x)", "x", "cube", "4-D"),
        ("y = EyeLike({})", "x", "free", "fixed shape"),
        ("y = DeformConv<pads = [1, 0, {}, 0]>(x, x, x)", 1, 0, "pads at both ends"),
    ],
)
def test_each_documented_limit_from_both_sides(file, node, allowed, rejected, problem):
    assert tensorrt_findings(file(one_node(node.format(allowed)), opset=24)) == []
    (finding,) = tensorrt_findings(file(one_node(node.format(rejected)), opset=24))
    assert problem in finding.problem


def test_a_constant_in_external_data_is_not_read(file, tmp_path):
    model = onnx.load(file(one_node("y = QuantizeLinear(x, s, far)"), opset=24))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(2048, np.int8), "far"))
    onnx.save(model, tmp_path / "split.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "weights").unlink()
    assert tensorrt_findings(tmp_path / "split.onnx") == []


def test_findings_in_subgraphs_functions_and_the_interface(file):
    graph = """(float[2, 2] x, bool c, int16 odd) => (float y) {
        y = If(c) <then_branch = a () => (float t) { t = Det(x) },
                   else_branch = b () => (float e) { e = mine.Own(x) }>
    }
    <domain: "mine", opset_import: ["": 21]> Own (p) => (q) { q = Bernoulli(p) }"""
    assert [finding.where for finding in tensorrt_findings(file(graph, opset=8))] == [
        "the model",
        "odd",
        "If.then_branch / t",
        "function Own / q",
    ]


def test_the_type_of_an_output_is_checked_too(file):
    graph = "(float[2] x) => (int16[2] y) { y = Cast<to = 5>(x) }"
    assert "y" in [finding.where for finding in tensorrt_findings(file(graph, opset=20))]


def test_a_constant_node_is_a_constant_and_its_value_is_read(file):
    def top(k):
        graph = f"""(float[9000] x) => (float[K] y, int64[K] i) {{
            k = Constant<value_ints = [{k}]>()  y, i = TopK(x, k)
        }}"""
        return [finding.problem for finding in tensorrt_findings(file(graph, opset=20))]

    assert top(3) == [] and "K is 9000" in top(9000)[0]


def test_constants_of_the_last_branch_and_arguments_of_a_function_are_allowed(file):
    graph = """(float[2, 2] x, bool c) => (float y) {
        y = If(c) <then_branch = a () => (float t) { t = ReduceSum(x) },
                   else_branch = b () => (float e) <int64[1] axes = {0}> { e = ReduceSum(x, axes) }>
    }
    <domain: "mine", opset_import: ["": 20]> Own (p, along) => (q) { q = ReduceSum(p, along) }"""
    assert tensorrt_findings(file(graph, opset=20)) == []


@pytest.mark.parametrize(("second", "count"), [("Tanh", 0), ("Relu", 1)])
def test_both_directions_of_an_rnn_need_one_activation(file, second, count):
    node = f'y = RNN<direction = "bidirectional", activations = ["Tanh", "{second}"]>(x, x, x)'
    assert len(tensorrt_findings(file(one_node(node), opset=20))) == count


def test_a_free_last_axis_of_an_output_is_seen(file):
    graph = "(float[2, N] x) => (float[2, N] y, float[2, N] r) { r = mine.Odd(x)  y = EyeLike(r) }"
    assert "EyeLike" in [one.operator for one in tensorrt_findings(file(graph, opset=20))]
