import collections
import io
import json
import logging
import random
import sys
import threading
import tracemalloc
import warnings
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from torchbook.recipes.training.model_sandbox import (
    Refused,
    Undo,
    call,
    copied,
    copy_of,
    unnoticed,
    unwrapped,
    weights_of,
)

CALLS, OUTSIDE = [], nn.Linear(2, 2)


class Restless(nn.Linear):
    def forward(self, x):
        CALLS.append(random.random())
        print("called")
        self.weight.data += 1
        return super().forward(x) + torch.rand(1)


def test_a_call_of_a_copy_gives_the_models_answer_and_leaves_no_trace(capsys):
    model, x = Restless(2, 2), torch.ones(2)
    before = model.weight.clone(), torch.get_rng_state(), random.getstate()
    with copy_of(model) as twin:
        answer = call(twin, (x,), {})
    assert CALLS == [] and capsys.readouterr().out == "" and random.getstate() == before[2]
    assert torch.equal(model.weight, before[0]) and torch.equal(torch.get_rng_state(), before[1])
    assert torch.equal(answer, model(x))


def test_a_model_that_calls_a_module_outside_itself_is_refused():
    class Leaky(nn.Module):
        def forward(self, x):
            return OUTSIDE(x)

    with pytest.raises(Refused, match="a module from outside"), copy_of(Leaky()) as twin:
        call(twin, (torch.ones(2),), {})


def undone(action, **options):
    undo = Undo(**options)
    try:
        with undo.saving():
            return action()
    finally:
        undo.restore()


class Tally:
    def __init__(self):
        self.count = 0

    def add(self):
        self.count += 1

    @classmethod
    def add_to_all(cls):
        cls.total += 1

    total = 0


def test_containers_arrays_and_objects_are_put_back():
    def make():
        return {
            "list": [[1], [2]],
            "set": {1},
            "queue": collections.deque([1]),
            "tensor": torch.zeros(()),
            "array": np.zeros(()),
            "space": SimpleNamespace(step=0),
        }

    state, tally = make(), Tally()

    def change():
        state["list"][-1].append(3)
        state["set"].add(2)
        state["queue"].append(2)
        state["tensor"].add_(1)
        state["array"].fill(1)
        state["space"].step += 1
        state["space"] = state["new"] = None
        tally.add()

    undone(change)
    assert state == make() and tally.count == 0


def test_globals_and_class_attributes_are_put_back():
    class Holder:
        items: ClassVar = collections.deque()

        def add(self):
            self.items.append(1)

    def change():
        global NEW_NAME
        NEW_NAME = 1
        Tally.add_to_all()

    undone(change)
    undone(Holder().add)
    assert "NEW_NAME" not in globals() and Tally.total == 0 and not Holder.items


def test_the_object_of_a_bound_method_is_put_back_where_no_copy_was_made():
    tally = Tally()
    undone(tally.add, trusts_libraries=True)
    assert tally.count == 0


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (torch.Generator().manual_seed(0), lambda one: torch.rand((), generator=one)),
        (np.random.RandomState(0), lambda one: one.rand()),
        (np.random.default_rng(0), lambda one: one.random()),
        (random.Random(0), lambda one: one.random()),
    ],
)
def test_a_generator_of_the_users_gives_the_same_number_again(generator, draw):
    assert undone(lambda: draw(generator)) == draw(generator)


@pytest.mark.parametrize(
    ("outside", "cause"),
    [
        (io.BytesIO(), "an open file"),
        (iter([1]), "an iterator"),
        (threading.Event(), "Event from outside"),
        (Restless(1, 1), "a module from outside"),
    ],
)
def test_what_cannot_be_put_back_is_refused(outside, cause):
    with pytest.raises(Refused, match=cause):
        undone(lambda: outside)


@pytest.mark.parametrize(
    ("outside", "trusts_libraries"),
    [
        (nn.ReLU(), False),
        (np.broadcast_to(0, 3), False),
        ([threading.Event()], False),
        (threading.Event(), True),
        (json, False),
    ],
)
def test_what_a_call_leaves_alone_is_allowed(outside, trusts_libraries):
    assert undone(lambda: outside, trusts_libraries=trusts_libraries) is outside


def test_a_large_table_is_not_copied():
    table = np.zeros(2**18)
    tracemalloc.start()
    try:
        undone(lambda: table[0])
        assert tracemalloc.get_traced_memory()[1] < table.nbytes
    finally:
        tracemalloc.stop()


def test_a_file_is_not_opened(tmp_path):
    name = str(tmp_path / "log")

    def write():
        with open(name, "w") as file:  # noqa: PTH123
            file.write("step")

    with pytest.raises(Refused, match="opens a file"):
        undone(write)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_other_ranks_may_be_asked_about_but_not_talked_to():
    assert undone(torch.distributed.is_initialized) is False
    with pytest.raises(Refused, match="other ranks"):
        undone(torch.distributed.barrier)


def test_a_nonlocal_variable_may_be_assigned_only_if_the_call_made_it():
    def counter():
        count = 0

        def add():
            nonlocal count
            count += 1
            return count

        return add

    assert undone(lambda: counter()()) == 1
    with pytest.raises(Refused, match="nonlocal"):
        undone(counter())


def test_weights_are_named_as_torch_names_them_and_lazy_ones_are_left_out():
    model = nn.Sequential(nn.LazyLinear(2), nn.Linear(2, 2, bias=False), nn.Linear(2, 2))
    model.scale = nn.Parameter(torch.ones(()))
    expected = [name for name, _ in model.named_parameters() if not name.startswith("0.")]
    assert [name for name, _ in weights_of(model)] == expected


def test_a_model_is_found_inside_its_wrappers():
    model = nn.Linear(2, 2)
    assert unwrapped(torch.compile(nn.DataParallel(model), backend="eager")) is model


def test_a_copy_keeps_torchs_hooks_and_drops_the_users_and_a_patched_forward():
    torch.manual_seed(0)
    layer, x, seen = nn.Linear(2, 2), torch.ones(2), []
    prune.random_unstructured(layer, "weight", 0.5)
    layer.register_forward_pre_hook(lambda *_: seen.append("hook"))
    layer.forward = lambda x: seen.append("forward")
    twin = copied(nn.Sequential(nn.Dropout(), layer), {})
    twin[1].weight_orig.data.fill_(1)
    assert torch.equal(twin(x), nn.functional.linear(x, layer.weight_mask, layer.bias))
    assert seen == [] and not any(inner.training for inner in twin.modules())


def test_a_copy_has_its_own_activations_and_its_lambdas_call_its_own_layers():
    model, first, last = nn.Module(), nn.Linear(1, 1), nn.Linear(1, 1)
    model.layers = nn.ModuleList([first, last])
    last.kept = [first(torch.ones(1)), last(torch.ones(1))]
    last.both = lambda: (first, last)
    twin = copied(model, {})
    assert twin.layers[1].both() == tuple(twin.layers)
    assert twin.layers[1].kept == last.kept and twin.layers[1].kept[1].grad_fn is None


def holding(tensor):
    model = nn.Sequential(nn.Linear(1, 1))
    model.register_buffer("last", tensor)
    return model


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (holding(torch.ones(1).as_subclass(type("Shard", (torch.Tensor,), {}))), "sharded"),
        (nn.Sequential(type("FullyShardedLinear", (nn.Linear,), {})(1, 1)), "sharded"),
        (holding(torch.ones(1, device="meta")), "CPU"),
        (holding(torch.ones(1).expand(2**29)), "2.0 GiB"),
    ],
)
def test_a_model_that_cannot_be_copied_safely_is_refused(model, cause):
    with pytest.raises(Refused, match=cause):
        copied(model, {})


def test_an_unnoticed_block_logs_warns_and_draws_nothing(caplog, capsys, recwarn):
    with unnoticed():
        logging.getLogger().error("inside")
        warnings.warn("inside", stacklevel=1)
        print("inside", file=sys.stderr)
        drawn = np.random.rand()
    logging.getLogger().error("outside")
    assert caplog.messages == ["outside"] and not recwarn and not capsys.readouterr().err
    assert np.random.rand() == drawn


def test_a_block_that_a_profiler_or_a_thread_could_see_is_refused():
    with torch.autograd.profiler.profile(), pytest.raises(Refused, match="profiler"), unnoticed():
        pass
    started, done = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: started.set() or done.wait())
    thread.start()
    try:
        started.wait()
        with pytest.raises(Refused, match="thread"), unnoticed():
            pass
    finally:
        done.set()
        thread.join()
