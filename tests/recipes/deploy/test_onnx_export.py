import dataclasses
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

from torchbook.recipes.deploy.onnx_export import (
    Nodes,
    as_branch,
    export,
    is_read_by_another,
    quietly,
    save,
    save_anew,
    share_weights_of_branches,
    strip_source_paths,
    tidy,
)

onnxruntime = pytest.importorskip("onnxruntime")
EXPORTERS = ["dynamo", "legacy"]


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    extras: dict


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(20, 30)

    def forward(self, batch, unused, *, gain=1.0):
        scores = self.linear(batch["x"]).relu() * gain + batch["linear"][0]
        return Result(scores, {"again": scores, "echo": batch["x"], "nothing": None})


def nested_example(rows):
    batch = {"x": torch.randn(rows, 20), "linear": [torch.randn(rows, 1)]}
    return {"unused": torch.zeros(2, dtype=torch.int64), "batch": batch, "gain": 3.0}


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_one_clean_file_with_every_input_and_output_in_order(exporter, tmp_path):
    model, path = Nested().eval(), tmp_path / "我的 models" / "net.onnx"
    options = {"dynamic": {"batch": {0: "rows"}}, "more_examples": [nested_example(1)]}
    assert export(model, nested_example(2), path, exporter=exporter, **options) == [path]
    assert list(path.parent.iterdir()) == [path]
    assert b".py" not in path.read_bytes()

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    inputs = {one.name: one.shape for one in session.get_inputs()}
    assert inputs == {"unused": [2], "batch_x": ["rows", 20], "batch_linear_0": ["rows", 1]}
    assert [one.name for one in session.get_outputs()] == ["scores", "extras_again", "extras_echo"]
    unseen = nested_example(7)
    tensors = [unseen["unused"], unseen["batch"]["x"], *unseen["batch"]["linear"]]
    scores, _, echo = session.run(
        None, {n: t.numpy() for n, t in zip(inputs, tensors, strict=True)}
    )
    torch.testing.assert_close(torch.from_numpy(scores), model(**unseen).scores)
    assert torch.equal(torch.from_numpy(echo), unseen["batch"]["x"])


class Branches(nn.Module):
    def forward(self, x):
        return x + 1 if x.shape[0] % 2 else x - 1


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_file_that_is_wrong_at_another_size_never_replaces_the_old_one(exporter, tmp_path):
    (path := tmp_path / "net.onnx").write_text("older")
    options = {"dynamic": {0: {0: "n"}}, "more_examples": [torch.randn(5)], "exporter": exporter}
    with pytest.raises(AssertionError, match=r"for input \(5,\), output 0 differs"):
        export(Branches().eval(), torch.randn(4), path, **options)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("net.onnx", "older")]


def test_an_opset_that_was_not_written_is_an_error(tmp_path):
    with pytest.raises(RuntimeError, match="opset 11"):
        export(nn.LayerNorm(4).eval(), torch.randn(2, 4), tmp_path / "net.onnx", opset=11)


def test_heavy_weights_go_to_a_second_file_that_is_listed(tmp_path, monkeypatch):
    monkeypatch.setattr("torchbook.recipes.deploy.onnx_export.saving.SINGLE_FILE_BYTES", 1000)
    model = nn.Linear(40, 40).eval()
    files = export(model, torch.randn(1, 40), tmp_path / "net.onnx", exporter="legacy")
    assert len(files) == 2 and set(files) == set(tmp_path.iterdir())
    weights = [onnx.numpy_helper.to_array(t) for t in onnx.load(files[0]).graph.initializer]
    assert any(torch.equal(torch.tensor(array), model.weight) for array in weights)


@pytest.mark.skipif(sys.platform == "win32", reason="needs links")
def test_a_link_stays_and_the_weights_go_beside_its_target(tmp_path, monkeypatch):
    monkeypatch.setattr("torchbook.recipes.deploy.onnx_export.saving.SINGLE_FILE_BYTES", 1000)
    (link := tmp_path / "latest.onnx").symlink_to(real := tmp_path / "disk" / "v1.onnx")
    for _ in range(2):
        files = export(nn.Linear(40, 40).eval(), torch.randn(1, 40), link, exporter="legacy")
    assert link.is_symlink() and files[0] == real and {*files} == {*real.parent.iterdir()}
    onnx.checker.check_model(onnx.load(real))


@pytest.mark.skipif(sys.platform == "win32", reason="needs links")
@pytest.mark.parametrize(
    ("name", "mode"), [("net.pt", 0o644), ("kept.onnx", 0o444), ("models--a/blobs/b.onnx", 0o644)]
)
def test_a_link_to_what_is_not_ours_is_refused(name, mode, tmp_path):
    (real := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    real.write_text("theirs")
    real.chmod(mode)
    (link := tmp_path / "net.onnx").symlink_to(real)
    with pytest.raises(PermissionError, match="name another output"):
        export(nn.ReLU().eval(), torch.ones(2), link)
    assert link.is_symlink() and real.read_text() == "theirs"


class Conditional(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))


def test_source_paths_go_from_subgraphs_too():
    model = torch.onnx.export(Conditional().eval(), (torch.ones(2),), verbose=False).model_proto
    onnx.helper.set_model_props(model, {"labels": "cat, dog"})
    assert Path(__file__).name.encode() in model.SerializeToString()
    strip_source_paths(model)
    assert b".py" not in model.SerializeToString()
    assert model.metadata_props[0].value == "cat, dog"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic": {"x": {0: "n"}}}, "no tensor input 'x'; it has input"),
        ({"dynamic": {0: {2: "n"}}}, "no axis 2"),
        ({"dynamic": {0: {0: "n", 1: "n"}}}, "tied, but have the sizes 2 and 3"),
        ({"dynamic": {0: {1: "n", -1: "m"}}}, "two names"),
        ({"dynamic": {0: {0: "a b"}}}, "like a Python variable"),
        ({"dynamic": {0: {0: "n"}}}, "n would be tested at 2 only"),
        ({"more_examples": [torch.ones(5, 3)]}, "only dynamic axes may differ"),
        ({"more_examples": [(torch.ones(2, 3), 1)]}, "same arguments"),
        ({"exporter": "script"}, "dynamo"),
    ],
)
def test_bad_input_names_the_cause(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export(nn.ReLU().eval(), torch.ones(2, 3), tmp_path / "net.onnx", **options)
    assert not list(tmp_path.iterdir())


def test_outputs_use_the_names_of_the_dynamic_axes(tmp_path):
    options = {"dynamic": {0: {0: "rows", 1: "columns"}}, "more_examples": [torch.randn(4, 5)]}
    (path,) = export(nn.Tanh().eval(), torch.randn(2, 3), tmp_path / "net.onnx", **options)
    (output,) = onnx.load(path).graph.output
    assert [dim.dim_param for dim in output.type.tensor_type.shape.dim] == ["rows", "columns"]


def test_the_exporters_library_is_not_parsed_and_is_left_as_it_was(tmp_path, monkeypatch):
    traced, parsed = pytest.importorskip("onnxscript").TracedOnnxFunction, []
    stock = traced.function_ir
    counting = property(lambda function: parsed.append(function) or stock.fget(function))
    monkeypatch.setattr(traced, "function_ir", counting)
    export(nn.Linear(3, 2).eval(), torch.randn(2, 3), tmp_path / "net.onnx", exporter="dynamo")
    assert not parsed and traced.function_ir is counting


def parsed(graph, ir_version=9):
    header = f'<ir_version: {ir_version}, opset_import: ["": 18]> g '
    return ir.from_proto(onnx.parser.parse_model(header + graph))


def outputs_of(model, **feed):
    data = ir.to_proto(model).SerializeToString()
    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    return [one.tolist() for one in session.run(None, {k: np.array(v) for k, v in feed.items()})]


def test_a_value_passes_only_if_every_check_is_met():
    model = parsed("(bool a, bool b, double[2] x) => (double[2] y) { y = Identity(x) }")
    nodes, (a, b, x) = Nodes(model.graph), model.graph.inputs
    scaled = nodes.add("Mul", x, nodes.add("Constant", 2, 3))
    result = nodes.after([nodes.check(a, "first"), nodes.check(b, "second")], scaled)
    result.type = x.type
    model.graph.outputs[0] = result
    tidy(model)
    assert outputs_of(model, a=True, b=True, x=[1.0, 2.0]) == [[2, 6]]
    for name, met in {"first": (False, True), "second": (True, False)}.items():
        with pytest.raises(Exception, match=name):
            outputs_of(model, a=met[0], b=met[1], x=[1.0, 2.0])


def test_two_models_under_an_if_keep_their_answers_and_share_a_weight():
    whole = parsed("(bool flag, double[2] x) => (double[2] y) { y = Identity(x) }")
    branches = {}
    for name, operation in {"then_branch": "Add", "else_branch": "Mul"}.items():
        graph = "(double[2] x) => (double[2] y) <double[2] w = {3, 4}> { y = OPERATION(x, w) }"
        part = parsed(graph.replace("OPERATION", operation), ir_version=10)
        branch = branches[name] = as_branch(part, whole, f"{name}/")
        assert [*branch.initializers, branch.outputs[0].name] == [f"{name}/w", f"{name}/y"]
        assert branch.outputs[0].shape is None
    result = Nodes(whole.graph).add("If", whole.graph.inputs[0], **branches)
    result.type = whole.graph.inputs[1].type
    whole.graph.outputs[0] = result
    share_weights_of_branches(whole)
    assert len(whole.graph.initializers) == 1 and whole.ir_version == 10
    assert outputs_of(whole, flag=True, x=[1.0, 2.0]) == [[4, 6]]
    assert outputs_of(whole, flag=False, x=[1.0, 2.0]) == [[3, 8]]


def test_a_saved_model_loses_every_note_and_can_be_saved_anew_with_an_edit(tmp_path):
    def negated(model):
        model.graph[0].op_type = "Neg"
        return model

    model = parsed("(double[1] x) => (double[1] y) { y = Identity(x) }")
    for part in (model.graph[0], *model.graph.inputs, *model.graph.outputs):
        part.doc_string = "model.py"
    files = save(model, tmp_path / "a.onnx")
    assert b".py" not in files[0].read_bytes()
    (file,) = save_anew(files, tmp_path / "b.onnx", negated)
    assert outputs_of(ir.load(file), x=[2.0]) == [[-2]]


def test_an_empty_file_or_a_folder_reads_no_weights(tmp_path):
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "folder.onnx").mkdir()
    assert not is_read_by_another(tmp_path / "net.onnx.data", tmp_path / "net.onnx")


def test_both_streams_are_silent_below_python_and_come_back(capfd):
    with quietly():
        os.write(1, b"inside")
        os.write(2, b"inside")
    os.write(1, b"out")
    os.write(2, b"err")
    assert capfd.readouterr() == ("out", "err")


def test_a_model_in_training_mode_is_refused_before_it_runs(tmp_path):
    model = nn.BatchNorm1d(2)
    model.register_forward_pre_hook(lambda *_: pytest.fail("it ran"))
    with pytest.raises(ValueError, match="training mode"):
        export(model, torch.ones(3, 2), tmp_path / "net.onnx")


def test_the_only_other_model_in_a_folder_may_read_the_weights(tmp_path):
    (tmp_path / "other.onnx").write_bytes(b"location net.onnx.data")
    assert is_read_by_another(tmp_path / "net.onnx.data", tmp_path / "net.onnx")


def test_a_folder_is_refused_as_the_destination_before_the_model_runs(tmp_path):
    model = nn.ReLU().eval()
    model.register_forward_pre_hook(lambda *_: pytest.fail("it ran"))
    with pytest.raises(IsADirectoryError):
        export(model, torch.ones(2), tmp_path)
