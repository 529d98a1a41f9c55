import gzip
import io
import os
import pickle
import random
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from torchbook.recipes.deploy.onnx_inspect import (
    OnnxFileError,
    Value,
    check_file,
    dataflow,
    example_inputs,
    fix_axes,
    import_runtime,
    load_graph,
    load_model,
    parse_sizes,
    read_structure,
    summarize,
    walk_nodes,
)

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 9000\n"
NESTED = """
<ir_version: 10, opset_import: ["": 18, "local": 1]>
g (float[N, 20] x, bool flag) => (float[N, 20] y) {
    h = MatMul(x, w)
    y = If(flag) <
        then_branch = a () => (float[N, 20] t) { m = MatMul(h, inner)  t = local.Twice(m) },
        else_branch = b () => (float[N, 20] e) { e = Neg(x) }
    >
}
<domain: "local", opset_import: ["": 18]>
Twice (p) => (q) { k = Constant<value = float {2}>()  q = Mul(p, k) }
"""


def matrix(name, side=20):
    return numpy_helper.from_array(np.random.default_rng(0).random((side, side), "f"), name)


def nested():
    """It has a large tensor in the main graph, in a subgraph and in a function."""
    model = onnx.parser.parse_model(NESTED)
    model.graph.initializer.append(matrix("w"))
    model.graph.node[1].attribute[0].g.initializer.append(matrix("inner"))
    model.functions[0].node[0].attribute[0].t.CopyFrom(matrix(""))
    return model


def saved(model, folder, external=False):
    folder.mkdir(exist_ok=True)
    options = {"save_as_external_data": external, "location": "m.data", "convert_attribute": True}
    onnx.save(model, folder / "m.onnx", **options)
    return folder / "m.onnx"


def with_inputs(inputs, folder):
    text = f'<ir_version: 10, opset_import: ["": 18]> g ({inputs}) => (float y) {{y = Identity(a)}}'
    return summarize(saved(onnx.parser.parse_model(text), folder))


def zipped(*names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(name, "x")
    return buffer.getvalue()


@pytest.mark.parametrize("external", [False, True])
def test_counts_what_lies_in_subgraphs_and_functions(tmp_path, external):
    summary = summarize(saved(nested(), tmp_path, external))
    ones = dict.fromkeys(["If", "Neg", "local::Twice", "Constant", "Mul"], 1)
    assert summary.operators == {"MatMul": 2, **ones}
    assert (summary.nodes, summary.subgraphs, summary.functions) == (7, 2, ("local::Twice",))
    assert summary.inputs == (Value("x", "float32", ("N", 20)), Value("flag", "bool", ()))
    assert [(w.name, w.nbytes) for w in summary.weights] == [(n, 1600) for n in ("w", "inner", "k")]
    assert summary.weight_files == (tmp_path / "m.data",) * external
    assert summary.opsets == {"ai.onnx": 18, "local": 1} and not summary.problems
    assert "1,200 values in 3 tensors, 4.8 KB" in str(summary)


def test_scopes_and_undeclared_reads():
    scopes = {node.op_type: scope for scope, node in walk_nodes(nested())}
    assert scopes["If"] == () and scopes["Neg"] == ("If.else_branch",)
    assert scopes["Mul"] == ("function Twice",)
    labels, edges = dataflow(nested().graph)
    named = {f"{labels[start]} {labels[end]}" for start, end in edges}
    assert named == {"x MatMul", "flag If", "MatMul If", "x If", "If y"}


@pytest.mark.parametrize("seed", range(20))
def test_the_structure_is_the_model_less_its_large_tensors(tmp_path, seed):
    chance, model = random.Random(seed), nested()
    for index in range(chance.randrange(8)):
        dtype = chance.choice([onnx.TensorProto.FLOAT, onnx.TensorProto.INT64])
        count, raw = chance.choice([0, 1, 100, 2000, 40_000]), chance.random() < 0.5
        values = np.ones(count, helper.tensor_dtype_to_np_dtype(dtype))
        data = values.tobytes() if raw else values
        model.graph.initializer.append(helper.make_tensor(f"t{index}", dtype, [count], data, raw))
    model.graph.node[0].doc_string = "x" * chance.choice([0, 1000, 20_000])
    model.graph.node[0].attribute.append(helper.make_attribute("list", [0.5] * 999))
    light = read_structure(saved(model, tmp_path))
    assert light.ByteSize() < 40_000 and light.graph.node[0] == model.graph.node[0]
    for ours, theirs in zip(light.graph.initializer, model.graph.initializer, strict=True):
        assert (ours.name, ours.dims, ours.data_type) == (
            theirs.name,
            theirs.dims,
            theirs.data_type,
        )
        assert (ours == theirs) == (theirs.ByteSize() < 1024)
    assert load_model(tmp_path / "m.onnx") == model


def test_the_structure_still_passes_the_checker(tmp_path):
    onnx.checker.check_model(read_structure(saved(nested(), tmp_path)))


def test_embedded_weights_are_not_read(tmp_path):
    model = nested()
    model.graph.initializer.append(matrix("large", 2000))
    path = saved(model, tmp_path)
    summarize(path)
    tracemalloc.start()
    try:
        assert summarize(path).weight_bytes == 16_004_800
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()


def test_inspection_imports_no_torch_and_needs_no_runtime(tmp_path):
    script = f"""
import sys
sys.modules.update(torch=None, onnxruntime=None)
sys.path[:] = {sys.path!r}
from {summarize.__module__} import summarize
print(summarize(sys.argv[1]).nodes)
"""
    words = [sys.executable, "-c", script, saved(nested(), tmp_path)]
    assert subprocess.run(words, capture_output=True, text=True).stdout == "7\n"


def test_sizes_of_packed_sparse_and_text_tensors(tmp_path):
    model, kinds = nested(), onnx.TensorProto
    model.graph.initializer.extend(
        [
            helper.make_tensor("nibbles", kinds.INT4, [5], [1] * 5),
            helper.make_tensor("words", kinds.STRING, [600], [b"abc"] * 600),
        ]
    )
    parts = numpy_helper.from_array(np.ones(2, "f"), "s"), numpy_helper.from_array(np.arange(2))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [1000]))
    sizes = {weight.name: weight.nbytes for weight in summarize(saved(model, tmp_path)).weights}
    assert (sizes["nibbles"], sizes["words"], sizes["s"], sizes["s (indices)"]) == (3, 1800, 8, 16)


def test_a_weight_listed_as_an_input_is_no_input(tmp_path):
    model = nested()
    model.graph.input.append(helper.make_tensor_value_info("w", 1, [20, 20]))
    assert [value.name for value in summarize(saved(model, tmp_path)).inputs] == ["x", "flag"]


def test_names_stay_text(tmp_path):
    model = nested()
    model.graph.input[0].name = "输入\x1b[2J\n"
    model.producer_name = "@@@@"
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString().replace(b"@@@@", b"\xb5\xc4ok"))
    shown = str(summarize(tmp_path / "m.onnx"))
    assert r"输入\x1b[2J\n: float32" in shown and r"\xb5\xc4ok" in shown


IMPOSTORS = [
    (b"", "is empty"),
    (POINTER.encode(), "Git LFS pointer"),
    (POINTER.replace("\n", "\r\n").encode("utf-16"), "Git LFS pointer"),
    (b"\xef\xbb\xbf\n\n<!DOCTYPE html><html>", "HTML page"),
    (b'{"error": "Entry not found"}', "text, which begins .*Entry not found"),
    (zipped("net/data.pkl", "net/version"), "PyTorch checkpoint"),
    (zipped("net/data.pkl", "net/constants.pkl"), "TorchScript"),
    (zipped("net/data.pkl")[:40], "damaged zip"),
    (zipped("model.onnx"), "zip archive. Unpack"),
    (pickle.dumps({"weight": 1}, 2), "pickle"),
    (b'\x08\x01\0\0\0\0\0\0{"w":{"dtype":"F32"}}', "safetensors"),
    (gzip.compress(b"model"), "compressed"),
    (bytes(4096), "zeros"),
    (NESTED.encode(), "ONNX written as text"),
    (nested().SerializeToString().decode("latin-1").encode("utf-16"), "PowerShell"),
    (nested().SerializeToString().replace(b"\n", b"\r\n"), "damaged"),
    (np.random.default_rng(0).bytes(4096), "not an ONNX model"),
]


@pytest.mark.parametrize(("content", "cause"), IMPOSTORS, ids=[cause for _, cause in IMPOSTORS])
def test_names_what_a_file_really_is(tmp_path_factory, content, cause):
    path = tmp_path_factory.mktemp("file") / "m.onnx"
    path.write_bytes(content)
    for read in (summarize, read_structure, check_file, load_model):
        with pytest.raises(OnnxFileError, match=cause) as caught:
            read(path)
        assert "\n" not in str(caught.value)


def test_what_is_no_file(tmp_path):
    (tmp_path / "link").symlink_to("gone")
    for name, cause in {"none": "no such file", "link": "link to a file", ".": "a folder"}.items():
        with pytest.raises(OnnxFileError, match=cause):
            summarize(tmp_path / name)


def test_a_cut_anywhere_is_called_truncation(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> g (float[20] x) => (float[20] y) {y=MatMul(x,w)}'
    )
    model.graph.initializer.append(matrix("w"))
    whole = model.SerializeToString()
    for length in range(1, len(whole)):
        (tmp_path / "m.onnx").write_bytes(whole[:length])
        with pytest.raises(OnnxFileError, match="it is truncated"):
            summarize(tmp_path / "m.onnx")


def test_random_damage_gives_a_summary_or_a_refusal(tmp_path):
    whole, chance, refused = saved(nested(), tmp_path, True).read_bytes(), random.Random(0), 0
    for _ in range(600):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.randrange(256)
        (tmp_path / "m.onnx").write_bytes(damaged)
        try:
            assert str(summarize(tmp_path / "m.onnx")).startswith("file")
        except OnnxFileError:
            refused += 1
    assert 50 < refused < 550


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "is missing"),
        (b"\1" * 4799, "4,799 bytes and needs 4,800"),
        (POINTER.encode(), "LFS"),
    ],
    ids=["absent", "short", "stub"],
)
def test_a_lack_in_the_weights_file(tmp_path, content, cause):
    path = saved(nested(), tmp_path, external=True)
    (tmp_path / "m.data").unlink()
    if content:
        (tmp_path / "m.data").write_bytes(content)
    assert cause in summarize(path).problems[0]
    with pytest.raises(OnnxFileError, match=rf"weights file 'm\.data' .*{cause}"):
        check_file(path)


def test_reads_the_links_of_a_hugging_face_cache(tmp_path):
    saved(nested(), tmp_path / "blobs", external=True)
    (tmp_path / "snapshot").mkdir()
    for name, blob in {"m.onnx": "a1", "m.data": "b2"}.items():
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    assert load_model(tmp_path / "snapshot" / "m.onnx") == nested()


@pytest.mark.parametrize("location", ["../m.data", "link", "ABSOLUTE"])
def test_weights_outside_the_folder_are_refused(tmp_path, location):
    model = read_structure(saved(nested(), tmp_path, external=True))
    entry = model.graph.initializer[0].external_data[0]
    entry.value = location.replace("ABSOLUTE", str(tmp_path / "m.data"))
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "link").symlink_to("../m.data")
    (tmp_path / "inner" / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(OnnxFileError, match="outside the model's folder"):
        load_model(tmp_path / "inner" / "m.onnx")


@pytest.mark.parametrize("what", ["IR version", "opset"])
def test_the_stated_limit_is_where_the_runtime_stops(tmp_path, what):
    runtime = import_runtime()

    def stamped(version):
        header = (version, 18) if what == "IR version" else (10, version)
        text = '<ir_version: {}, opset_import: ["": {}]>'.format(*header)
        model = onnx.parser.parse_model(text + "g (float x) => (float y) { y = Identity(x) }")
        return saved(model, tmp_path)

    with pytest.raises(OnnxFileError, match=f"{what} 99 is newer than ONNX Runtime") as caught:
        check_file(stamped(99))
    limit = int(str(caught.value).partition("up to ")[2].partition(")")[0])
    runtime.InferenceSession(stamped(limit), providers=["CPUExecutionProvider"])
    assert not summarize(stamped(limit)).problems and summarize(stamped(limit + 1)).problems
    with pytest.raises(Exception, match=r"(?i)IR version|opset"):
        runtime.InferenceSession(stamped(limit + 1), providers=["CPUExecutionProvider"])


def test_the_runtime_is_told_to_send_no_telemetry(monkeypatch):
    import_runtime()
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    import_runtime()
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_axes_can_be_fixed_by_name_or_by_place(tmp_path):
    model = load_model(with_inputs("float[N, ?, W] a, float[N] b", tmp_path).path)
    fix_axes(model, parse_sizes("N = 2，a[1]：5"))
    assert [v.shape for v in summarize(saved(model, tmp_path)).inputs] == [(2, 5, "W"), (2,)]
    with pytest.raises(ValueError, match="cannot be 0"):
        fix_axes(model, {"W": 0})


def test_examples_fit_the_inputs(tmp_path):
    summary = with_inputs("float16[N, 3, H, W] a, int64[N, W] b, bool c, string[?] d", tmp_path)
    arrays = example_inputs(summary, {"d[0]": 4}, batch=2, length=5, step=2)
    assert [array.shape for array in arrays.values()] == [(2, 3, 5, 7), (2, 7), (), (4,)]
    assert [array.dtype for array in arrays.values()] == ["float16", "int64", "bool", "object"]
    assert arrays["b"].any(1).all()
    assert not np.array_equal(example_inputs(summary)["a"], example_inputs(summary, seed=1)["a"])


@pytest.mark.parametrize(
    ("inputs", "sizes", "cause"),
    [
        ("float[N] a", "n:2", "no free axis 'n'. Its free axes: 'N'"),
        ("float[N] a", "N", "NAME:SIZE"),
        ("float[N] a", "N:1, N:2", "once each"),
        ("float[N, N] a", "N=99999", "would have"),
        ("float[] a", "", "rank is unknown"),
        ("seq(float[2]) a", "", "sequence of float32"),
    ],
)
def test_examples_that_cannot_be_made(tmp_path, inputs, sizes, cause):
    with pytest.raises(ValueError, match=cause):
        example_inputs(with_inputs(inputs, tmp_path), parse_sizes(sizes))


@pytest.mark.parametrize("key", ["offset", "length"])
def test_a_negative_place_in_the_weights_file_is_refused(key, tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 18]>'
        "g (float[1] x) => (float[1] y) <float[1] w = {1}> { y = Add(x, w) }"
    )
    (weight,) = model.graph.initializer
    weight.ClearField("float_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="w.data")
    weight.external_data.add(key=key, value="-4")
    (tmp_path / "w.data").write_bytes(bytes(8))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(OnnxFileError, match="negative size or offset"):
        summarize(tmp_path / "m.onnx")


def test_a_refusal_counts_the_other_problems(tmp_path):
    model = nested()
    model.ir_version = 99
    path = saved(model, tmp_path, external=True)
    (tmp_path / "m.data").unlink()
    with pytest.raises(OnnxFileError, match=r"is missing.*Problems besides this one: 1\."):
        check_file(path)


def test_the_printed_summary_leaves_nothing_out(tmp_path):
    model = nested()
    helper.set_model_props(model, {f"key{n}": "value" for n in range(14)})
    path = saved(model, tmp_path, external=True)
    (tmp_path / "m.data").unlink()
    summary = summarize(path)
    text = " ".join(str(summary).split())
    facts = ["local 1", "subgraphs 2", "1,200 values in 3 tensors, 4.8 KB", "and 2 more"]
    facts += [f"{count} {name}" for name, count in summary.operators.items()]
    facts += map(str, [*summary.inputs, *summary.outputs, *summary.problems])
    assert summary.problems and [fact for fact in facts if fact not in text] == []


def test_a_size_just_below_a_kilobyte_is_given_in_bytes(tmp_path):
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 18]> g () => (float y) {}')
    model.graph.initializer.append(matrix("y", 15))
    assert "900 bytes" in str(summarize(saved(model, tmp_path)))


@pytest.mark.parametrize("external", [False, True])
def test_a_graph_to_edit_reads_the_same_weights_as_onnx(tmp_path, external):
    model = nested()
    model.graph.initializer.extend([matrix("small", 2), matrix("last", 30)])
    expected = {one.name: numpy_helper.to_array(one).tolist() for one in model.graph.initializer}
    weights = load_graph(saved(model, tmp_path, external)).graph.initializers
    assert {name: one.const_value.numpy().tolist() for name, one in weights.items()} == expected


def test_weights_in_the_last_branch_and_in_a_sparse_constant_are_counted(tmp_path):
    model = nested()
    model.graph.node[1].attribute[1].g.initializer.append(matrix("other"))
    parts = np.float32([1]), np.int64([0])
    sparse = helper.make_sparse_tensor(*map(numpy_helper.from_array, parts), [4])
    model.functions[0].node.append(helper.make_node("Constant", [], ["s"], sparse_value=sparse))
    assert summarize(saved(model, tmp_path)).weight_bytes == 4 * 1600 + 4 + 8


def test_a_subgraphs_own_names_hide_outer_ones_and_its_outputs_are_reads():
    graph = onnx.parser.parse_graph(
        """g (int64 n, float a, float b, float c) => (float y, float z) {
            y, z = Loop(n) <body = h (int64 i, bool go, float a) => (bool go, float b, float c) {
                b = Neg(a)
            }>
        }"""
    )
    labels, edges = dataflow(graph)
    assert [labels[start] for start, end in edges if end == "node 0"] == ["n", "c"]


@pytest.mark.parametrize(
    ("field", "cause"), [("graph", "holds no graph"), ("ir_version", "no IR version")]
)
def test_a_model_without_a_required_field_is_refused(tmp_path, field, cause):
    (model := nested()).ClearField(field)
    if field == "ir_version":
        model.ir_version = 0
    with pytest.raises(OnnxFileError, match=cause):
        summarize(saved(model, tmp_path))


def test_an_exported_program_is_named_as_such(tmp_path):
    (tmp_path / "m.onnx").write_bytes(zipped("model/archive_format"))
    with pytest.raises(OnnxFileError, match=r"torch\.export archive"):
        check_file(tmp_path / "m.onnx")


def test_a_made_up_float_input_is_standard_normal(tmp_path):
    values = example_inputs(with_inputs("float[10000] a", tmp_path))["a"]
    assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=0.05)
