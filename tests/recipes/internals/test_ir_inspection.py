import io
import logging
import random
import runpy
import warnings
from pathlib import Path

import onnx
import onnx.parser
import pytest
import torch
from torch import nn

from torchbook.recipes.internals.ir_inspection import FORMS, CaptureError, capture, node_table

pytestmark = pytest.mark.filterwarnings(r"ignore:.*torch\.jit.* is (deprecated|not supported)")

ARITY = {"sin": 1, "cos": 1, "tanh": 1, "add": 2, "mul": 2, "sub": 2}


def calls(ir):
    return [node for node in node_table(ir) if node.kind == "call"]


def plain_name(op):
    return next(word for word in op.lower().replace("::", ".").split(".") if word in ARITY)


def random_program(seed, folder):
    """A model with one operation a line, and each line's operation and the lines that it reads."""
    rng, steps = random.Random(seed), {}
    text = ["import torch", "class Net(torch.nn.Module):", "    def forward(self, v3):"]
    for line in range(4, rng.randint(8, 14)):
        op = rng.choice(list(ARITY))
        reads = [line - 1, rng.randrange(3, line)][: ARITY[op]]
        text.append(f"        v{line} = torch.{op}({', '.join(f'v{n}' for n in reads)})")
        steps[line] = op, set(reads)
    path = folder / "a (random) net.py"
    path.write_text("\n".join([*text, f"        return v{max(steps)}", ""]))
    return runpy.run_path(str(path))["Net"]().eval(), str(path), steps


@pytest.mark.parametrize("form", [*FORMS, "script"])
@pytest.mark.parametrize("seed", range(3))
def test_recovers_the_program_that_was_written(seed, form, tmp_path):
    model, path, steps = random_program(seed, tmp_path)
    table = node_table(capture(model, torch.ones(2, 3), form))
    nodes = [node for node in table if node.kind == "call"]
    line_of = {node.name: node.source.line for node in nodes}
    line_of |= {node.name: 3 for node in table if node.kind == "input"}
    found = {
        node.source.line: (plain_name(node.op), {line_of[i] for i in node.inputs if i in line_of})
        for node in nodes
    }
    assert found == steps and len(nodes) == len(steps)
    assert {node.source.file for node in nodes} == {path}
    assert {node.shape for node in nodes} == {None if form in ("fx", "script") else (2, 3)}
    assert [line_of[name] for name in table[-1].inputs] == [max(steps)]


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 4)

    def forward(self, x):
        return self.linear(x)


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Sequential(Inner())

    def forward(self, x):
        return self.stack(x)


@pytest.mark.parametrize("form", FORMS)
def test_names_the_innermost_line_of_the_user_and_the_module(form):
    ir = capture(Outer().eval(), torch.ones(2, 3), form)
    (node,) = calls(ir)
    assert (node.source.code, node.module) == ("return self.linear(x)", "stack.0.linear")
    assert sum(node.kind == "input" for node in node_table(ir)) == 1


def test_a_script_keeps_the_module_and_the_layer_s_line():
    (node,) = calls(capture(Outer(), torch.ones(2, 3), "script"))
    assert (Path(node.source.file).name, node.module) == ("linear.py", "stack.0.linear")


@pytest.mark.parametrize("form", ["fx", "export", "torchscript"])
def test_the_caller_of_the_tracer_is_not_a_source(form):
    (node,) = calls(capture(nn.Sequential(nn.Linear(3, 4)), torch.ones(2, 3), form))
    assert Path(node.source.file).is_relative_to(Path(nn.__file__).parent)


def test_a_saved_trace_keeps_its_lines():
    file = io.BytesIO()
    torch.jit.save(capture(Outer(), torch.ones(2, 3), "torchscript"), file)
    (node,) = calls(torch.jit.load(io.BytesIO(file.getvalue())))
    assert node.source.code == "return self.linear(x)"


class Loop(nn.Module):
    def forward(self, x):
        for _ in range(x.size(0)):
            if x.sum() > 0:
                x = x.sin()
        return x


def test_nested_blocks_match_torchscript_s_own_search():
    script = capture(Loop(), torch.ones(2), "script")
    table, graph = node_table(script), script.inlined_graph
    for op in ("prim::Loop", "prim::If", "aten::sin", "aten::sum", "prim::Constant"):
        assert sum(node.op == op for node in table) == len(graph.findAllNodes(op)) > 0
    by_op = {node.op: node for node in table}
    assert by_op["aten::sin"].block == f"{by_op['prim::If'].name}/block0"
    assert by_op["prim::If"].block == f"{by_op['prim::Loop'].name}/block0"
    assert by_op["aten::sin"].source.code == "x = x.sin()"


class Cond(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))


@pytest.mark.parametrize("form", ["export", "onnx"])
def test_subgraphs_are_listed_under_unique_names(form):
    table = node_table(capture(Cond().eval(), torch.ones(2), form))
    inside = [node for node in table if node.block and node.kind == "call"]
    assert sorted(plain_name(node.op) for node in inside) == ["cos", "sin"]
    assert len({node.block for node in inside}) == 2
    seen = set()
    for node in table:
        assert set(node.inputs) <= seen and node.name not in seen
        assert node.source is None or Path(node.source.file).exists()
        seen.add(node.name)


def test_onnx_scopes_functions_and_omitted_inputs():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18, "my": 1]>
        main (float[N, 2] x, bool c, float top) => (float[N, 2] z) <float top = {6.0}> {
            y = If (c) <
                then_branch = a () => (float[N, 2] t) { t = Clip (x, , top) },
                else_branch = b () => (float[N, 2] t) { t = my.Twice (x) }>
            z = Relu (y)
        }
        <domain: "my", opset_import: ["": 18]>
        Twice (x) => (y) { y = Add (x, x) }
    """)
    onnx.checker.check_model(model)
    rows = [(n.name, n.op, n.inputs, n.block) for n in calls(model)]
    assert rows == [
        ("y", "If", ("c",), ""),
        ("t", "Clip", ("x", "top"), "y/then_branch"),
        ("t#2", "my::Twice", ("x",), "y/else_branch"),
        ("z", "Relu", ("y",), ""),
        ("y#2", "Add", ("x#2",), "my::Twice"),
    ]
    table = {node.name: node for node in node_table(model.graph)}
    assert (table["x"].shape, table["top"].kind) == (("N", 2), "state")
    model.graph.node[1].input[0] = "t"
    with pytest.raises(ValueError, match="z reads 't', which no earlier node makes"):
        node_table(model)


def test_dynamic_sizes_are_names():
    program = torch.export.export(
        Inner(), (torch.ones(2, 3),), dynamic_shapes=[{0: torch.export.Dim("batch")}]
    )
    batch, features = calls(program)[0].shape
    assert isinstance(batch, str) and features == 4


class Branch(nn.Module):
    def forward(self, x):
        return x.sin() if x.sum() > 0 else x


@pytest.mark.parametrize(
    ("form", "cause"),
    [("fx", "control flow"), ("export", "data-dependent"), ("onnx", "data-dependent")],
)
def test_a_failure_is_one_line_and_prints_nothing(form, cause, capsys):
    with pytest.raises(CaptureError, match=f"{form} cannot capture Branch: .*{cause}") as caught:
        capture(Branch().eval(), torch.ones(2), form)
    assert "\n" not in str(caught.value) and caught.value.__cause__
    assert capsys.readouterr() == ("", "")
    assert logging.root.manager.disable == logging.NOTSET


def test_a_doubtful_trace_still_warns():
    with pytest.warns(torch.jit.TracerWarning, match="Python boolean"):
        capture(Branch(), torch.ones(2), "torchscript")


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_the_model_and_the_example_are_left_alone():
    with warnings.catch_warnings(action="ignore"):
        uncopyable = nn.utils.weight_norm(nn.Linear(3, 3))
    model = nn.Sequential(nn.ReLU(inplace=True), uncopyable, nn.BatchNorm1d(3))
    x = -torch.ones(2, 3)
    capture(model, x, "torchscript")
    assert x.eq(-1).all() and model[2].num_batches_tracked == 0


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match=r"Inner is not a graph; pass capture\("):
        node_table(Inner())
    with pytest.raises(TypeError, match="GRU has no single forward"):
        node_table(capture(nn.GRU(2, 2), torch.ones(1, 2), "script"))
    with pytest.raises(ValueError, match="not 'jit'"):
        capture(Inner(), torch.ones(3), "jit")


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is (deprecated|not supported)")
def test_the_graph_inside_a_fork_is_listed():
    def forked(x):
        return torch.jit.wait(torch.jit.fork(torch.neg, x))

    table = node_table(torch.jit.trace(forked, torch.ones(2)))
    (fork,) = (node for node in table if node.op == "prim::fork")
    assert [node.block for node in table if node.op == "aten::neg"] == [f"{fork.name}/Subgraph"]


def test_fx_names_a_called_module_by_its_class():
    traced = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))
    assert [node.op for node in calls(traced)] == ["Linear", "ReLU"]


class Mixed(nn.Module):
    def forward(self, x, y):
        return torch.sin(x).cos() + y


def test_each_kind_of_fx_node_is_named_in_the_forms_own_words():
    graph = torch.fx.symbolic_trace(Mixed()).graph
    ops = ["placeholder", "placeholder", "torch.sin", "Tensor.cos", "operator.add", "output"]
    assert [node.op for node in node_table(graph)] == ops
    program = capture(Mixed(), (torch.ones(2), torch.ones(2)), "export")
    ops = ["aten.sin.default", "aten.cos.default", "aten.add.Tensor"]
    assert [node.op for node in calls(program)] == ops


def test_a_weight_is_state_in_a_program_that_takes_no_input():
    class Table(nn.Linear):
        def forward(self):
            return self.weight + self.bias

    kinds = [node.kind for node in node_table(capture(Table(1, 1), (), "export"))]
    assert kinds == ["state", "state", "call", "output"]


def test_sparse_weights_constants_and_lists_of_subgraphs_are_read():
    graph = onnx.parser.parse_graph(
        "g () => (float y) { c = Constant<value_float = 1.0>()  y = mine.Switch(c, w) }"
    )
    graph.sparse_initializer.add(dims=[3]).values.name = "w"
    case = onnx.parser.parse_graph("case () => (float z) { z = Neg(c) }")
    graph.node[1].attribute.append(onnx.helper.make_attribute("cases", [case]))
    assert [(node.kind, node.op) for node in node_table(graph) if node.kind != "output"] == [
        ("state", "initializer"),
        ("constant", "Constant"),
        ("call", "mine::Switch"),
        ("call", "Neg"),
    ]


def test_an_example_with_a_history_is_captured():
    example = torch.ones(2), torch.ones(2, requires_grad=True) * 2
    assert len(calls(capture(Mixed(), example, "torchscript"))) == 3
