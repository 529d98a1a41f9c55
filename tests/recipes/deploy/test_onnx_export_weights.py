"""Weights go from the model to the file, and on to another file, without being held twice."""

import random
import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import psutil
import pytest
import torch
from torch import nn

from torchbook.recipes.deploy.compare_models import Signature, page_out, paging
from torchbook.recipes.deploy.onnx_export import save, save_anew, saving, to_onnx
from torchbook.recipes.deploy.onnx_inspect import OnnxFileError, check_file, load_graph

TYPES = [np.float32, np.float16, np.int64, np.uint8, np.bool_]


def model_of(arrays):
    weights = [ir.val(name, const_value=ir.tensor(one, name=name)) for name, one in arrays.items()]
    nodes = [ir.node("Identity", [weight]) for weight in weights]
    for node, (name, one) in zip(nodes, arrays.items(), strict=True):
        output = node.outputs[0]
        output.name, output.shape = f"{name}.out", ir.Shape(one.shape)
        output.dtype = ir.tensor(one).dtype
    outputs = [node.outputs[0] for node in nodes]
    graph = ir.Graph([], outputs, nodes=nodes, initializers=weights, opset_imports={"": 20})
    graph.name = "weights"
    return ir.Model(graph, ir_version=10)


def stored(file):
    onnx.checker.check_model(file, full_check=True)
    return {one.name: onnx.numpy_helper.to_array(one) for one in onnx.load(file).graph.initializer}


@pytest.mark.parametrize("seed", range(20))
def test_onnx_reads_back_what_was_saved_and_saved_anew(seed, tmp_path, monkeypatch):
    rng, values, arrays = random.Random(seed), np.random.default_rng(seed), {}
    monkeypatch.setattr(saving, "SINGLE_FILE_BYTES", 2**31 if seed % 2 else 1)
    for number in range(rng.randint(1, 6)):
        shape = [rng.choice([0, 1, 7, 40, 129]) for _ in range(rng.randint(0, 2))]
        arrays[f"w{number}"] = np.asarray(values.uniform(0, 9, shape)).astype(rng.choice(TYPES)).T
    arrays["heavy"] = values.normal(size=(33, 17)).T
    first = save(model_of(arrays), tmp_path / "first.onnx")
    np.testing.assert_equal(stored(first[0]), arrays)
    second = save_anew(first, tmp_path / "second.onnx")
    np.testing.assert_equal(stored(second[0]), arrays)
    assert {*tmp_path.iterdir()} == {first[0], *second}


def test_a_weight_that_is_not_stored_as_raw_bytes_is_read_too(tmp_path):
    proto = ir.to_proto(model_of({"w": np.zeros(600, np.float32)}))
    proto.graph.initializer[0].CopyFrom(onnx.helper.make_tensor("w", 1, [600], range(600)))
    onnx.save(proto, file := tmp_path / "listed.onnx")
    assert load_graph(file).graph.initializers["w"].const_value.numpy().tolist() == [*range(600)]


def test_no_part_of_a_file_passes_for_the_whole(tmp_path):
    (file,) = save(model_of({"w": np.ones(300, np.float32)}), tmp_path / "whole.onnx")
    for length in range(len(data := file.read_bytes())):
        file.write_bytes(data[:length])
        with pytest.raises(OnnxFileError):
            check_file(file)


def test_copying_a_file_holds_only_a_few_weights_at_a_time(tmp_path):
    arrays = {f"w{n}": np.full(100_000, n, np.float32) for n in range(40)}
    files = save(model_of(arrays), tmp_path / "first.onnx")
    tracemalloc.start()
    try:
        save_anew(files, tmp_path / "second.onnx")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < files[0].stat().st_size / 4


@pytest.mark.parametrize("exporter", ["dynamo", "legacy"])
def test_a_trace_shares_its_weights_with_the_model(exporter):
    model, x = nn.Linear(100, 90).eval(), torch.randn(2, 3, 100)
    traced = to_onnx(model, Signature(model, x), {"input": x}, exporter)
    (matrix,) = (v for v in traced.graph.initializers.values() if v.const_value.size == 9000)
    assert np.shares_memory(matrix.const_value.numpy(), model.weight.detach().numpy())


@pytest.mark.skipif(not psutil.LINUX, reason="reads the process's maps")
def test_weights_that_are_paged_out_keep_their_values_and_ties(monkeypatch):
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50), nn.Linear(50, 3).bfloat16())
    model[1].weight = nn.Parameter(model[0].weight.detach())
    before = {name: one.clone() for name, one in model.state_dict().items()}
    addresses = [weight.data_ptr() for weight in model.parameters()]
    page_out(model)
    assert addresses == [weight.data_ptr() for weight in model.parameters()], "they are light"

    monkeypatch.setattr(paging, "PAGED_BYTES", 1)
    page_out(model)
    for weights in (model.state_dict(), before):
        weights["2.bias"] += 1
    paging.make_room()
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert model[0].weight.data_ptr() == model[1].weight.data_ptr()
    maps = psutil.Process().memory_maps(grouped=False)
    spans = [range(*(int(end, 16) for end in m.addr.split("-"))) for m in maps if m.path[0] == "/"]
    assert all(any(one.data_ptr() in span for span in spans) for one in model.parameters())
