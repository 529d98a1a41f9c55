"""Each cause is planted on a marked line, must be found there, and must go with its fix."""

import logging
import os
import time
import warnings

import pytest
import torch
from torch import nn

from torchbook.recipes.deploy.compare_models import Signature
from torchbook.recipes.internals.torch_compile import Cause, compile_report, listening
from torchbook.recipes.internals.torch_compile.report import _caller

pytestmark = pytest.mark.filterwarnings("ignore")
LOG = logging.getLogger(__name__)
X = torch.linspace(-1, 2, 8).view(2, 4)


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.middle, self.last = nn.Linear(4, 4), middle, nn.Linear(4, 2)

    def forward(self, x):  # start
        return self.last(self.middle(self.first(x)))


def report(model, examples=None, **options):
    model = model if isinstance(model, nn.Module) else Net(model)
    return compile_report(model, examples or [X], **{"backend": "eager"} | options)


def branch(x):
    if x.sum() > 0:  # planted
        return x * 2
    return x / 2


def in_a_loop(x):
    for _ in range(2):
        x = branch(x + 1)
    return x


def asserts(x):
    assert x.sum() < 99, f"too large: {x}"  # planted
    return x


def asserts_in_the_graph(x):
    torch._assert_async(x.sum() < 99)
    return x


def item(x):
    return x * x.max().item()  # planted


def selects(x):
    return x + x[x > 0].sum()  # planted


def prints(x):
    print(end="")  # planted
    return x


def logs(x):
    LOG.debug("here")  # planted
    return x


def warns(x):
    warnings.warn("here", stacklevel=1)  # planted
    return x


def logs_in_eager(x):
    if not torch.compiler.is_compiling():
        LOG.debug("here")
    return x


disabled_tanh = torch.compiler.disable(lambda x: x.tanh())


def disabled(x):
    return disabled_tanh(x)  # planted


@pytest.mark.parametrize(
    ("cause", "broken", "fixed"),
    [
        (Cause.BRANCH, branch, lambda x: torch.where(x.sum() > 0, x * 2, x / 2)),
        (
            Cause.BRANCH,
            branch,
            lambda x: torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: x / 2, [x]),
        ),
        (Cause.BRANCH, asserts, asserts_in_the_graph),
        (Cause.TO_PYTHON, item, lambda x: x * x.max()),
        (Cause.DATA_SHAPE, selects, lambda x: x + torch.where(x > 0, x, 0).sum()),
        (Cause.LOGGING, prints, logs_in_eager),
        (Cause.LOGGING, logs, logs_in_eager),
        (Cause.LOGGING, warns, logs_in_eager),
        (Cause.DISABLED, disabled, torch.tanh),
    ],
)
def test_a_break_is_found_on_its_line_and_its_fix_removes_it(cause, broken, fixed):
    before, after = report(broken), report(fixed)
    (problem,) = before.problems
    assert (problem.kind, problem.cause, problem.file) == ("break", cause, __file__)
    assert problem.code.endswith("# planted") and problem.fix in str(before) and before.graphs > 1
    assert (after.graphs, after.problems, after.verdict) == (1, [], "same")
    torch.testing.assert_close(Net(fixed)(X), Net(broken)(X))


def test_the_setting_for_shapes_that_depend_on_values():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert report(selects).graphs == 1


def test_a_break_in_a_loop_is_reported_once():
    (problem,) = report(in_a_loop).problems
    assert problem.cause is Cause.BRANCH and problem.code.endswith("# planted")


def test_an_unknown_break_keeps_torchs_words_and_gets_no_fix():
    (problem,) = report(lambda x: x + 1 if os.getpid() else x).problems
    assert (problem.cause, problem.fix) == (Cause.OTHER, None) and "getpid" in problem.detail


class Counts(nn.Module):
    def __init__(self, in_a_buffer):
        super().__init__()
        self.in_a_buffer = in_a_buffer
        self.calls = nn.Buffer(torch.tensor(0)) if in_a_buffer else 0

    def forward(self, x):
        if self.in_a_buffer:
            return x / self.calls.add_(1)
        self.calls += 1  # planted
        return x / self.calls


def test_a_counter_recompiles_until_torch_gives_up():
    model = Net(Counts(in_a_buffer=False))
    before, after = report(model), report(Counts(in_a_buffer=True))
    (problem,) = before.problems
    assert (problem.kind, problem.cause) == ("recompile", Cause.NUMBER) and problem.count >= 7
    assert problem.code.endswith("# planted") and before.gave_up and "limit" in str(before)
    assert (after.problems, after.gave_up, after.verdict, before.verdict) == (
        [],
        False,
        "same",
        "same",
    )
    assert model.middle.calls == 0


class Takes(nn.Module):
    def forward(self, x, factor):
        return x * factor  # planted


def test_a_number_as_an_argument_and_a_flag_are_told_apart():
    (problem,) = report(Takes(), [(X, 2), (X, 3)]).problems
    assert problem.cause is Cause.NUMBER and problem.code.endswith("# planted")
    assert not report(Takes(), [(X, torch.tensor(2)), (X, torch.tensor(3))]).problems
    (problem,) = report(Takes(), [(X, 2), (X.double(), 2)]).problems
    assert problem.cause is Cause.OTHER and "dtype mismatch" in problem.detail


def test_new_sizes():
    examples = [torch.ones(size, 4) for size in (2, 3, 5)]
    (problem,) = report(torch.tanh, examples).problems
    assert (problem.cause, problem.count) == (Cause.SIZE, 1) and problem.code.endswith("# start")
    assert not report(torch.tanh, examples, dynamic=True).problems
    (problem,) = report(torch.tanh, [*examples, X[:1]], dynamic=True).problems
    assert problem.cause is Cause.SIZE


def test_a_recompile_that_only_follows_from_a_break():
    causes = [one.cause for one in report(item, [X, -X]).problems]
    assert causes == [Cause.TO_PYTHON, Cause.AFTER_BREAK]
    assert not report(lambda x: x * x.max(), [X, -X]).problems


def test_a_compiler_that_is_wrong_on_one_example_is_caught():
    def faulty(graph, inputs):
        return lambda *args: [one * (1.001 if len(one) == 3 else 1) for one in graph(*args)]

    assert report(torch.tanh, [X], backend=faulty).verdict == "same"
    assert report(torch.tanh, [X, torch.ones(3, 4)], backend=faulty).verdict == "different"


def test_what_cannot_be_compared_is_not_called_the_same():
    for model, options, note in [
        (Net(torch.rand_like), {}, "other outputs on each call"),
        (Takes(), {"examples": [(X, 0)]}, "near zero"),
        (Net(lambda x: x * torch.nan), {}, "are NaN"),
        (Net(torch.tanh), {"disable": True}, "nothing was compiled"),
        (Net(torch.tanh), {"training": True}, "only inference"),
    ]:
        found = report(model, **options)
        assert found.verdict == "not compared" and note in found.note
        assert all(one.grad is None for one in model.parameters())


def test_training_shows_breaks_that_inference_does_not():
    class WhileTraining(nn.Module):
        def forward(self, x):
            return logs(x) if self.training else x

    model = Net(WhileTraining())
    assert not report(model).problems and len(report(model, training=True).problems) == 1


def test_the_times_are_of_calls_after_the_warm_up(monkeypatch):
    clock = [0.0]

    def tick(seconds):
        clock[0] += seconds
        return clock[0]

    def backend(graph, inputs):
        tick(1000)
        return lambda *args: tick(3) and graph(*args)

    monkeypatch.setattr(time, "perf_counter", lambda: tick(1))
    found = report(torch.tanh, [X, X[:1]], backend=backend)
    assert (found.eager, found.compiled, found.speedup) == (1, 4, 0.25)
    assert found.warm_up == 2 * 1000 + 5 * 4


def test_logging_is_left_as_it_was_and_a_log_that_cannot_be_read_is_refused(monkeypatch, capfd):
    report(item, [X, -X])
    torch.compile(Net(logs), backend="eager")(X)
    assert not capfd.readouterr().err
    monkeypatch.setattr(listening.Listener, "emit", lambda *_: None)
    with pytest.raises(RuntimeError, match="did not explain"):
        report(logs)


def test_bad_input_is_refused():
    with pytest.raises(TypeError, match="itself"):
        compile_report(torch.compile(Net(torch.tanh)), [X])
    with pytest.raises(ValueError, match="must be a list"):
        compile_report(Net(torch.tanh), X)
    with pytest.raises(ValueError, match="no output has a gradient"):
        report(nn.Tanh(), training=True)


def test_the_models_own_error_comes_plainly_from_any_example():
    with pytest.raises(RuntimeError, match=r"^mat1 and mat2 shapes cannot be multiplied"):
        compile_report(nn.Linear(4, 2), [X, X.T], backend="eager")


def test_the_clock_waits_for_each_gpu_that_holds_a_weight_or_an_input(monkeypatch):
    def on(index):  # a tensor that only says so
        kind = type("OnGpu", (torch.Tensor,), {"device": torch.device("cuda", index)})
        return X.as_subclass(kind)

    waited, model = [], nn.Identity()
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda one: waited.append(one.index))
    model.register_buffer("far", on(2))
    _caller(model, Signature(model, on(1)), training=False)()
    assert sorted(waited) == [1, 1, 2, 2]
