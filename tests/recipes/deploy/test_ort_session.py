import ctypes
import gc
import importlib.metadata
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch

from torchbook.recipes.deploy.onnx_inspect import OnnxFileError, import_runtime
from torchbook.recipes.deploy.ort_session import FeedError, ProviderError, Session, named_inputs

runtime = import_runtime()
needs_gpu = pytest.mark.skipif(
    not (
        torch.cuda.is_available() and "CUDAExecutionProvider" in runtime.get_available_providers()
    ),
    reason="needs a GPU, and onnxruntime-gpu",
)
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
PAIR = "(float[N, 3] a, float[N, 3] b) => (float[N, 3] d, bool[N, 3] g) {d=Sub(a,b) g=Greater(a,b)}"
IMAGE = "(float[N, 3, 4, 5] x) => (float[N, 3, 4, 5] y) { y = Neg(x) }"


@pytest.fixture
def file(tmp_path):
    def write(graph, opset=18):
        header = f'<ir_version: 10, opset_import: ["": {opset}, "mine": 1]> g '
        onnx.save(onnx.parser.parse_model(header + graph), tmp_path / "模型 1.onnx")
        return tmp_path / "模型 1.onnx"

    return write


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


@pytest.mark.parametrize("device", DEVICES)
def test_every_form_of_input_gives_numpys_answer(file, device):
    session = Session(file(PAIR), device, threads=1)
    assert session.provider == f"{device.upper()}ExecutionProvider"
    a, b = np.random.default_rng(0).random((2, 5, 3), "f")
    tensor = torch.tensor(a, device=device, requires_grad=True)
    odd_layouts = [np.asfortranarray(a), b[::-1].copy()[::-1]], [a.astype(">f4"), b]
    for inputs in ([a, b], (a, b), {"b": b, "a": a}, [tensor, b], *odd_layouts):
        difference, greater = session.run(inputs)
        assert np.array_equal(difference, a - b) and np.array_equal(greater, a > b)


@pytest.mark.parametrize(
    ("inputs", "advice"),
    [
        (ones(1, 3, 4, 5, dtype="float64"), "'x' is float64, and the file takes float32"),
        (ones(3, 4, 5), r"Add the batch axis"),
        (ones(2, 4, 5, 3), r"transpose\(0, 3, 1, 2\)"),
        (ones(4, 5, 3), r"transpose\(2, 0, 1\)\[None\]"),
        (ones(1, 3, 4, 6), r"takes \[N, 3, 4, 5\]. Axis 3 is fixed at 5"),
        (ones(7), "needs 4 axes"),
        ({"input": ones(1, 3, 4, 5)}, "'x' is missing; 'input' is no input"),
        ([], "Got 0 inputs"),
        ({"x": None}, "is a NoneType"),
        (torch.ones(1, 3, 4, 5).bfloat16(), "NumPy lacks"),
    ],
)
def test_a_misfit_is_explained_even_after_a_good_run(file, inputs, advice):
    session = Session(file(IMAGE))
    session.run(ones(1, 3, 4, 5))
    for _ in range(2):
        with pytest.raises(FeedError, match=advice):
            session.run(inputs)


def test_it_accepts_exactly_what_the_runtime_accepts(file):
    session = Session(file("(int32[N, 2, M] x) => (int32[N, 2, M] y) { y = Neg(x) }"))
    chance, accepted = random.Random(0), 0
    for _ in range(300):
        shape = chance.choices([0, 1, 2, 2, 3], k=chance.choice([0, 2, 3, 3, 3, 4]))
        x = ones(*shape, dtype=chance.choice(["int32", "int32", "int64", "float32"]))
        try:
            (expected,) = session.raw.run(None, {"x": x})
        except Exception:
            with pytest.raises(FeedError):
                session.run(x)
        else:
            accepted += 1
            assert np.array_equal(session.run(x)[0], expected)
    assert 10 < accepted < 200


def test_axes_of_one_name_are_tied_though_the_runtime_would_broadcast(file):
    inputs = [ones(4, 3), ones(1, 3)]
    with pytest.raises(FeedError, match="'N' is 4 in 'a' and 1 in 'b'"):
        Session(file(PAIR)).run(inputs)
    assert Session(file(PAIR), tie_axes=False).run(inputs)[0].shape == (4, 3)


def test_scalars_strings_sequences_and_defaults(file):
    graph = """(float k, string[N] s, seq(float[2]) q, float w) => (float y, string[N] t, int64 n)
        <float w = {2}> { y = Mul(k, w)  t = Identity(s)  n = SequenceLength(q) }"""
    session = Session(file(graph))
    inputs = {"k": np.float32(3), "s": np.array(["猫", "b"]), "q": [ones(2)] * 3}
    assert [output.tolist() for output in session.run(inputs)] == [6, ["猫", "b"], 3]
    assert session.run(inputs | {"w": np.array(5, "f")})[0] == 15


def test_threads_share_a_session(file):
    session = Session(file(IMAGE), threads=1)
    with ThreadPoolExecutor(4) as pool:
        sums = list(pool.map(lambda n: session.run(ones(n, 3, 4, 5))[0].sum(), range(100)))
    assert sums == [-60 * n for n in range(100)]


def test_a_bad_file_is_blamed_on_the_file(file):
    with pytest.raises(OnnxFileError, match="opset 99 is newer"):
        Session(file(IMAGE, opset=99))
    with pytest.raises(OnnxFileError, match=r"mine:Odd.* not a registered"):
        Session(file("(float x) => (float y) { y = mine.Odd(x) }"))


def test_a_failure_inside_the_model_names_the_shapes(file):
    graph = "(float[N] x) => (float[2, 2] y) <int64[2] s = {2, 2}> { y = Reshape(x, s) }"
    with pytest.raises(RuntimeError, match=r"failed on 'x' \[3\]: .*Reshape"):
        Session(file(graph)).run(ones(3))


def test_bad_settings(file):
    with pytest.raises(ValueError, match="'gpu' names no provider"):
        Session(file(IMAGE), "gpu")
    with pytest.raises(ValueError, match="threads"):
        Session(file(IMAGE), threads=0)


def test_a_provider_that_the_build_lacks(file, monkeypatch):
    monkeypatch.setattr(runtime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(ProviderError, match=r"only CPUExecutionProvider.*install onnxruntime-gpu"):
        Session(file(IMAGE), "CUDAExecutionProvider")


@pytest.mark.parametrize("provider", ["cuda:999", "tensorrt:999"])
@pytest.mark.parametrize("cpu_nodes", [True, False])
def test_a_gpu_that_is_not_there_never_becomes_the_cpu(file, provider, cpu_nodes):
    causes = r"lib\w+\.so.* cannot open|this build of ONNX Runtime has only|CUDA failure|[Dd]evice"
    with pytest.raises(ProviderError, match=causes):
        Session(file(IMAGE), provider, cpu_nodes=cpu_nodes)


@needs_gpu
def test_a_node_left_to_the_cpu_can_be_refused(file):
    path = file("(float[N] x) => (float[M] y) { y = Unique(x) }")
    assert Session(path, "cuda").run(ones(3))[0].tolist() == [1]
    with pytest.raises(OnnxFileError, match="CPU"):
        Session(path, "cuda", cpu_nodes=False)


@pytest.mark.parametrize("device", DEVICES)
def test_a_binding_reads_and_writes_the_same_memory(file, device):
    a, b = torch.rand(2, 5, 3, device=device, generator=torch.Generator(device).manual_seed(0))
    bound = Session(file(PAIR), device).bind([a, b])
    gc.collect()
    difference, greater = bound.outputs
    assert torch.equal(difference, a - b)
    a.add_(0.5)
    assert bound.run()[0] is difference
    assert torch.equal(difference, a - b) and torch.equal(greater, a > b)


@pytest.mark.parametrize("device", DEVICES)
def test_a_binding_sees_a_new_value_of_an_input_that_is_read_on_the_cpu(file, device):
    path = file("(float[N] x, int64[1] start, int64[1] end) => (float[M] y) {y=Slice(x,start,end)}")
    start, end = torch.tensor([0], device=device), torch.tensor([2], device=device)
    bound = Session(path, device).bind([torch.arange(5.0, device=device), start, end])
    start += 3
    end += 3
    assert bound.run()[0].tolist() == [3, 4]


def test_a_provider_that_copies_inputs_as_they_are_bound_gets_fresh_ones(file, monkeypatch):
    bind_input, copies = runtime.IOBinding.bind_input, []

    def bind_a_copy(binding, name, device, index, dtype, shape, address):
        copies.append(torch.empty(shape))
        ctypes.memmove(copies[-1].data_ptr(), address, copies[-1].nbytes)
        bind_input(binding, name, device, index, dtype, shape, copies[-1].data_ptr())

    session, x = Session(file(IMAGE)), torch.ones(1, 3, 4, 5)
    monkeypatch.setattr(runtime.IOBinding, "bind_input", bind_a_copy)
    monkeypatch.setattr(session.raw, "get_providers", lambda: ["CUDAExecutionProvider"])
    bound = session.bind(x)
    x.fill_(7)
    assert torch.equal(bound.run()[0], -x)


def test_a_binding_takes_bfloat16(file):
    x = torch.tensor([1.5, -2], dtype=torch.bfloat16)
    session = Session(file("(bfloat16[N] x) => (float[N] y) { y = Cast<to = 1>(x) }"))
    assert session.bind(x).run()[0].tolist() == [1.5, -2]


@pytest.mark.parametrize("first", [[1.0, 0, 0], [0.0, 0, 0]])
def test_a_bound_output_that_changes_size_is_an_error(file, first):
    x = torch.tensor(first)
    bound = Session(file("(float[N] x) => (int64[1, M] y) { y = NonZero(x) }")).bind(x)
    x.fill_(1)
    with pytest.raises(RuntimeError, match=r"(?i)shape"):
        bound.run()


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (ones(1, 3, 4, 5), "takes torch tensors"),
        (torch.ones(1, 4, 5, 3).permute(0, 3, 1, 2), "contiguous"),
        (torch.ones(1, 3, 4, 5).double(), "is float64"),
        (torch.ones(1, 3, 4, 5, device="meta"), "is on meta"),
    ],
)
def test_what_cannot_be_bound(file, x, cause):
    with pytest.raises(FeedError, match=cause):
        Session(file(IMAGE)).bind(x)


CUDA, TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"


def test_the_threads_reach_the_runtime_and_the_cpu_may_always_run_its_nodes(file):
    session = Session(file(IMAGE), threads=3, cpu_nodes=False)
    assert session.raw.get_session_options().intra_op_num_threads == 3


def test_a_last_axis_is_tied_too(file):
    session = Session(file("(float[N] a, float[N] b) => (float[N] y) { y = Add(a, b) }"))
    with pytest.raises(FeedError, match="'N' is 4 in 'a' and 1 in 'b'"):
        session.run([ones(4), ones(1)])


def test_an_input_of_unknown_rank_takes_any_shape(file):
    session = Session(file("(float[] x) => (float[] y) { y = Neg(x) }"))
    assert [session.run(ones(*shape))[0].shape for shape in [(2,), (2, 3)]] == [(2,), (2, 3)]


def test_inputs_are_named_in_the_files_order_as_native_arrays(file):
    inputs = Session(file(PAIR)).summary.inputs
    named = named_inputs({"b": torch.ones(1, 3), "a": ones(2, 3, dtype=">f4")}, inputs)
    assert [(name, one.dtype) for name, one in named.items()] == [("a", "=f4"), ("b", "=f4")]
    with pytest.raises(FeedError, match="'b' is float64"):
        named_inputs([ones(1, 3), ones(1, 3, dtype="float64")], inputs)


def test_an_output_that_is_no_tensor_cannot_be_bound(file):
    session = Session(file("(float[2] x) => (string[2] y) { y = Cast<to = 8>(x) }"))
    with pytest.raises(FeedError, match="cannot be a PyTorch tensor"):
        session.bind(torch.ones(2))


@pytest.fixture
def gpu_build(monkeypatch):
    """A stand-in that runs on the CPU, and notes what it was asked for."""
    asked, real = {}, runtime.InferenceSession

    def start(source, options, providers, **_):
        asked.update(providers=providers, options=options)
        session = real(source, providers=["CPUExecutionProvider"])
        session.get_providers = lambda: asked.get("started", [name for name, _ in providers])
        return session

    monkeypatch.setattr(runtime, "get_available_providers", lambda: [TENSORRT, CUDA, "Abacus"])
    monkeypatch.setattr(runtime, "preload_dlls", lambda: asked.update(preloaded=True))
    monkeypatch.setattr(runtime, "InferenceSession", start)
    return asked


@pytest.mark.parametrize(
    ("provider", "chain"), [("cuda:1", [CUDA]), ("tensorrt:1", [TENSORRT, CUDA])]
)
def test_the_chosen_gpu_gets_the_session_and_what_tensorrt_leaves(file, gpu_build, provider, chain):
    session = Session(file(IMAGE), provider, cpu_nodes=False)
    assert gpu_build["providers"] == [(name, {"device_id": 1}) for name in chain]
    assert gpu_build["options"].get_session_config_entry("session.disable_cpu_ep_fallback") == "1"
    assert gpu_build["preloaded"]
    with pytest.raises(FeedError, match="on cuda:1"):
        session.bind(torch.ones(1, 3, 4, 5))


def test_a_provider_of_another_maker_is_known_once_it_is_available(file, gpu_build):
    assert Session(file(IMAGE), "abacus").provider == "Abacus"
    gpu_build["started"] = ["CPUExecutionProvider"]
    with pytest.raises(ProviderError, match="fell back to the CPU"):
        Session(file(IMAGE), "abacus")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize(
    ("library", "advice"),
    [("libcuda.so.1", "driver"), ("libnvinfer.so.10", "TensorRT:"), ("libcudnn.so.9", "pip")],
)
def test_a_missing_library_is_traced_to_what_supplies_it(
    file, gpu_build, monkeypatch, library, advice
):
    visible = []

    def load(path, mode):
        if "shared" not in path:
            raise OSError(f"{library if visible else 'Provider_GetHost'}: not found")
        if mode == ctypes.RTLD_GLOBAL:
            visible.append(path)

    gpu_build["started"] = ["CPUExecutionProvider"]
    monkeypatch.setattr(ctypes, "CDLL", load)
    with pytest.raises(ProviderError, match=f"{library}: not found.*{advice}"):
        Session(file(IMAGE), "tensorrt")


def test_two_builds_are_blamed_only_if_both_are_installed_and_a_gpu_is_asked_for(file, monkeypatch):
    def distribution(name):
        if name not in installed:
            raise importlib.metadata.PackageNotFoundError(name)

    def refusal(provider):
        with pytest.raises(ProviderError) as raised:
            Session(file(IMAGE), provider)
        return str(raised.value)

    monkeypatch.setattr(runtime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    monkeypatch.setattr(importlib.metadata, "distribution", distribution)
    installed = ["onnxruntime"]
    assert "both installed" not in refusal("cuda")
    installed.append("onnxruntime-gpu")
    assert "both installed" in refusal("cuda") and "gpu" not in refusal("openvino")
