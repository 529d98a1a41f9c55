"""State that a model keeps to itself is named, however late it would show, unless it is harmless.

The line that writes the state ends in `# writes NAME`.
"""

import dataclasses
import functools
import itertools
import linecache
import logging
import math
import pickle
import random
import re
import time
from collections import Counter, defaultdict, deque, namedtuple
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from torchbook.recipes.deploy.compare_models import Eager, OnnxFile, Signature, carry
from torchbook.recipes.deploy.verified_export import verified_export
from torchbook.recipes.deploy.verified_export.state import find_state, left_as_found, state_finding
from torchbook.recipes.deploy.verified_export.trials import Trials

X = torch.rand(2, 4, generator=torch.Generator().manual_seed(0))
BATCH = {"x": {0: "batch"}}
HARMFUL, HARMLESS = {}, {}
STEPS, SEEN, FIRST, TABLES = 0, [], None, {}
log = logging.getLogger(__name__)


class Net(nn.Module):
    def __init__(self, step, **members):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.step = nn.Linear(4, 4), step
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.step(self, self.fc(x))


def case(table, members=dict, kind=Net):
    def add(step):
        table[step.__name__] = lambda: kind(step, **members())
        return step

    return add


def harmful(members=dict, kind=Net):
    return case(HARMFUL, members, kind)


def harmless(members=dict, kind=Net):
    return case(HARMLESS, members, kind)


def counted():
    return {"calls": 0}


class Meter:
    def __init__(self):
        self.sum, self.count = 0.0, 0

    def update(self, value):
        self.sum += value  # writes meter.sum
        self.count += 1  # writes meter.count

    @property
    def average(self):
        return self.sum / self.count


@dataclasses.dataclass(slots=True)
class Clock:
    ticks: int = 0


class Scheduled(Net):
    made = 0

    def factor(self):
        return min(1, self.calls / 1000)

    def is_due(self):
        return self.calls % 100 == 0

    def halve(self):
        self.gain = self.gain / 2

    def report(self, y):
        if self.calls % 50:
            return
        mean = y.mean().item()
        log.info("call %d: %f", self.calls, mean)


@harmful(lambda: {"last": None})
def moving_average(m, y):
    m.last = y if m.last is None else 0.9 * m.last + 0.1 * y  # writes last
    return m.last


@harmful(lambda: {"previous": torch.zeros(4)})
def difference_from_the_last_frame(m, y):
    change = y - m.previous
    m.previous = y.mean(0)  # writes previous
    return change


@harmful(lambda: {"previous": 0.0})
def rare_scene_cut(m, y):
    is_cut = abs(y.tanh().mean().item() - m.previous) > 5
    m.previous = y.tanh().mean().item()  # writes previous
    return y * 0 if is_cut else y


@harmful(counted)
def very_late_switch(m, y):
    m.calls += 1  # writes calls
    if m.calls > 100000:
        y = y / 2
    return y


@harmful(counted)
def late_and_only_on_rare_values(m, y):
    m.calls += 1  # writes calls
    if y.isinf().all() and m.calls % 977 == 976:
        return -y
    return y


@harmful(counted, Scheduled)
def warm_up_in_a_method(m, y):
    m.calls += 1  # writes calls
    return y * (m.factor() < 1)


@harmful(lambda: {"calls": 0, "gain": 1.0}, Scheduled)
def decay_in_a_method_that_has_not_run(m, y):
    m.calls += 1  # writes calls
    if m.calls == 5000:
        m.halve()
    return y * m.gain


@harmful(lambda: {"calls": 0, "gain": 1.0})
def factor_copied_from_a_counter(m, y):
    m.calls += 1  # writes calls
    m.gain = math.exp(-m.calls / 1e9)
    return y * m.gain


@harmful(counted)
def weights_decay_late(m, y):
    m.calls += 1  # writes calls
    if m.calls % 10000 == 0:
        for weight in m.parameters():
            weight.data.mul_(0.5)
    return y


@harmful(counted)
def stops_working_late(m, y):
    m.calls += 1  # writes calls
    if m.calls > 10**6:
        raise RuntimeError("the licence has run out")
    return y


@harmful(lambda: {"n": nn.Buffer(torch.tensor(0))})
def counter_in_a_buffer(m, y):
    m.n += 1  # writes n
    return torch.where(m.n > 5000, y / 2, y)


@harmful(lambda: {"n": nn.Parameter(torch.zeros(1))})
def parameter_through_data(m, y):
    m.n.data.add_(1)  # writes n
    return y * (m.n < 5000)


@harmful()
def slow_drift_of_a_bias(m, y):
    m.fc.bias.data = m.fc.bias.data + 1e-7  # writes fc.bias
    return y


@harmful(lambda: {"bank": torch.zeros(2**17, 4)})
def large_bank_through_a_view(m, y):
    row = m.bank[7]
    row += y.mean(0)  # writes bank
    return y + m.bank[7]


@harmful(lambda: {"scale": None})
def statistic_of_the_first_input(m, y):
    if m.scale is None:
        m.scale = y.std()  # writes scale
    return y / m.scale


@harmful()
def attribute_that_is_made_later(m, y):
    if not hasattr(m, "origin"):
        m.origin = y.mean(0)  # writes origin
    return y - m.origin


@harmful(lambda: {"peak": 10.0})
def running_maximum_above_the_example(m, y):
    m.peak = max(m.peak, y.abs().max().item())  # writes peak
    return y / m.peak


@harmful(lambda: {"on": False})
def latch(m, y):
    if y.max() > 30:
        m.on = True  # writes on
    return y * 2 if m.on else y


@harmful(lambda: {"warm": False})
def first_call_is_special(m, y):
    if not m.warm:
        m.warm = True  # writes warm
        return y * 0.5
    return y


@harmful(lambda: {"longest": 0, "table": None})
def longest_so_far_beside_a_table(m, y):
    if m.table is None:
        m.table = torch.arange(4)
    m.longest = max(m.longest, len(y))  # writes longest
    return y / m.longest + m.table


@harmful(lambda: {"history": []})
def history_used_once_it_is_full(m, y):
    m.history.append(y.mean(0))  # writes history
    if len(m.history) >= 3000:
        return y - torch.stack(m.history).mean(0)
    return y


@harmful(lambda: {"window": deque(maxlen=500)})
def window_under_another_name(m, y):
    window = m.window
    window.append(1)  # writes window
    return y * 2 if len(window) == window.maxlen else y


@harmful(lambda: {"stats": {"calls": 0}})
def counter_in_a_dict(m, y):
    m.stats["calls"] += 1  # writes stats['calls']
    return y if m.stats.get("calls") < 4000 else -y


@harmful(lambda: {"seen": set()})
def set_of_classes_seen(m, y):
    m.seen.add(int(y.sum(0).argmax()))  # writes seen
    return y if len(m.seen) < 5 else -y


@harmful(lambda: {"total": np.zeros(2)})
def numpy_array(m, y):
    m.total[0] += 1  # writes total
    return y * float(m.total[0] < 9999)


@harmful(lambda: {"meter": Meter()})
def plain_object_with_a_property(m, y):
    m.meter.update(1.0)
    return y * m.meter.average


@harmful(lambda: {"clock": Clock()})
def slots(m, y):
    m.clock.ticks += 1  # writes clock.ticks
    return y + m.clock.ticks // 10**5


@harmful(lambda: {"memory": namedtuple("Memory", "calls")(0)})
def named_tuple(m, y):
    m.memory = m.memory._replace(calls=m.memory.calls + 1)  # writes memory.calls
    return y + m.memory.calls // 10**5


@harmful(kind=Scheduled)
def class_attribute(m, y):
    type(m).made += 1  # writes Scheduled.made
    return y * (m.made < 10**5)


@harmful()
def function_attribute(m, y):
    function_attribute.calls = getattr(function_attribute, "calls", 0) + 1  # writes step.calls
    return y * (function_attribute.calls < 10**5)


@harmful(lambda: {"frames": itertools.count()})
def count(m, y):
    return y * (next(m.frames) < 10**5)  # writes frames


@harmful(lambda: {"gains": itertools.cycle([1] * 999 + [2])})
def cycle(m, y):
    gain = next(m.gains)  # writes gains
    return y * gain


@harmful(lambda: {"gains": (1 + n // 10**5 for n in range(10**9))})
def generator(m, y):
    return y * next(m.gains)  # writes gains


@harmful()
def global_counter(m, y):
    global STEPS
    STEPS += 1  # writes STEPS
    return y * STEPS


@harmful()
def global_statistic_of_the_first_input(m, y):
    global FIRST
    if FIRST is None:
        FIRST = y.mean()  # writes FIRST
    return y - FIRST


@harmful()
def global_list(m, y):
    SEEN.append(0)  # writes SEEN
    return y * (len(SEEN) < 10**5)


@harmful()
def default_argument(m, y, memory=[0]):  # noqa: B006
    memory[0] += 1  # writes memory
    return y * (memory[0] < 10**5)


def make_ticker():
    ticks = 0

    def tick():
        nonlocal ticks
        ticks += 1  # writes ticks
        return ticks

    return tick


@harmful(lambda: {"tick": make_ticker()})
def closure(m, y):
    return y * min(1, 10**5 / m.tick())


@harmful(counted)
def counter_beside_noise(m, y):
    m.calls += 1  # writes calls
    return F.dropout(y, 0.5) * m.calls


@harmless(counted)
def counter_for_a_log(m, y):
    m.calls += 1
    if m.calls % 100 == 0:
        print(f"{m.calls} calls, mean {y.mean():.2f}")
        torch.save(y, f"{m.calls}.pt") if m.calls < 0 else None
    return y


@harmless(counted, Scheduled)
def log_in_methods(m, y):
    m.calls += 1
    m.report(y)
    if m.is_due():
        log.debug("still running")
    return y


@harmless(lambda: {"meter": Meter(), "count": 3, "seconds": 0.0})
def meters_with_the_names_of_other_things(m, y):
    began = time.perf_counter()
    m.meter.update(y.mean().item())
    z = y.relu()
    m.seconds += time.perf_counter() - began
    log.debug("%f", m.meter.average)
    return z.sum(1) * m.count


@harmless(lambda: {"options": {"calls": 0, "gain": 2.0}, "sizes": Counter()})
def counter_beside_a_setting(m, y):
    options = m.options
    options["calls"] += 1
    m.sizes[len(y)] += 1
    return y * options["gain"]


@harmless(lambda: {"n": nn.Buffer(torch.tensor(0)), "peak": nn.Buffer(torch.zeros(()))})
def statistics_in_buffers(m, y):
    m.n += 1
    m.peak.copy_(torch.maximum(m.peak, y.max()))
    return y.to(m.peak.dtype)


@harmless(lambda: {"attention": None})
def attention_for_a_plot(m, y):
    m.attention = y.softmax(-1)
    return m.attention * y


@harmless(lambda: {"maps": defaultdict(list)})
def every_map_is_kept(m, y):
    weights = y.softmax(-1)
    m.maps["first"].append(weights.detach().cpu().numpy())
    return weights * y


@harmless(lambda: {"outputs": []})
def only_the_newest_is_read(m, y):
    m.outputs.append(y.relu())
    return m.outputs[-1] + y


@harmless(lambda: {"skips": []})
def list_cleared_first(m, y):
    m.skips.clear()
    for gain in (1, 2):
        m.skips.append(y * gain)
    return sum(m.skips)


@harmless(lambda: {"scratch": None})
def scratch_memory(m, y):
    if m.scratch is None or len(m.scratch) < len(y):
        m.scratch = torch.zeros(len(y), 4)
    m.scratch[: len(y)] = y
    return m.scratch[: len(y)] * 2


@harmless(lambda: {"hidden": None})
def state_reset_in_each_call(m, y):
    m.hidden = torch.zeros(4)
    for row in y:
        m.hidden = (m.hidden + row).tanh()
    return m.hidden


class Hooked(Net):
    def __init__(self, step):
        super().__init__(step, features={})
        self.fc.register_forward_hook(self.keep)

    def keep(self, module, inputs, output):
        self.features["fc"] = output


@harmless(kind=Hooked)
def features_from_a_hook(m, y):
    return m.features["fc"] + y


@harmless()
def feature_read_on_the_line_that_stores_it(m, y):
    def keep():
        m.feature = y.relu()
        return y

    return keep() + m.feature


class HookedByClosure(Net):
    def __init__(self, step):
        features = []
        super().__init__(step, take=lambda: features)
        self.fc.register_forward_pre_hook(lambda *_: features.clear())
        self.fc.register_forward_hook(lambda module, inputs, output: features.append(output))


@harmless(kind=HookedByClosure)
def features_in_a_closure(m, y):
    return m.take()[0] + y


@harmless(lambda: {"other": nn.Linear(4, 4), "chosen": None})
def layer_chosen_for_this_call(m, y):
    m.chosen = m.other if y.max() > 30 else m.fc
    return m.chosen(y)


@harmful(lambda: {"other": nn.Linear(4, 4)})
def layers_take_turns(m, y):
    m.fc, m.other = m.other, m.fc  # writes fc, other
    return y


@harmless()
def hook_for_one_call(m, y):
    m.found = []
    handle = m.fc.register_forward_hook(lambda module, inputs, output: m.found.append(output))
    m.fc(y)
    handle.remove()
    return m.found[0]


@harmless(lambda: {"table": None, "length": 0})
def table_that_grows_with_the_size(m, y):
    if len(y) > m.length:
        m.length = 2 * len(y)
        m.table = torch.arange(m.length)[:, None].cos()
    return y * m.table[: len(y)]


@harmless(lambda: {"stats": SimpleNamespace(hits=0)})
def global_cache_by_size_that_counts_its_hits(m, y):
    if len(y) in TABLES:
        m.stats.hits += 1
    else:
        TABLES[len(y)] = torch.arange(len(y))[:, None]
    return y + TABLES[len(y)]


@functools.lru_cache
def positions(length):
    return torch.arange(length)[:, None]


@harmless(lambda: {"warned": False, "ids": itertools.count()})
def warns_once(m, y):
    if not m.warned:
        log.debug("call %d uses a cache", next(m.ids))
        m.warned = True
    return y + positions(len(y))


@harmless(lambda: {"norm": nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)).eval()})
def spectral_norm_in_eval_mode(m, y):
    return m.norm(y)


@harmless(lambda: {"norm": nn.BatchNorm1d(4)})
def norm_by_the_batch(m, y):
    return m.norm.train()(torch.cat([y, y + 1]))


@harmless(counted)
def noise_is_not_state(m, y):
    m.calls += 1
    return y + torch.rand(4) + random.random() + np.random.default_rng().random()


def state_of(model):
    with left_as_found(model) as as_found:
        signature = Signature(model.eval(), X, BATCH)
        trials = Trials(Eager(model, signature), [signature.inputs], {}, lambda *_: None)
        trials.maker.add_given("large", {"x": X * 300})
        trials.maker.add_given("negative", {"x": -X})
        trials.maker.add({"batch": 5})
        trials.maker.add({"batch": 1})
        return find_state(trials.eager, trials.probes, as_found)


@pytest.mark.parametrize("name", HARMFUL)
def test_state_is_named_with_the_line_that_writes_it(name):
    state = state_of(HARMFUL[name]())
    assert state and state.variables
    for variable in state.variables:
        written = linecache.getline(*variable.place.line).partition("# writes ")[2]
        assert variable.name in written.strip().split(", ")
    assert pickle.loads(pickle.dumps(state)) == state


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_state_is_left_alone(name):
    assert state_of(HARMLESS[name]()) is None


def test_what_copies_share_with_the_model_is_put_back():
    for name in ("global_counter", "global_list", "global_statistic_of_the_first_input"):
        state_of(HARMFUL[name]())
    state_of(HARMFUL["class_attribute"]()), state_of(HARMFUL["function_attribute"]())
    assert (STEPS, SEEN, FIRST, Scheduled.made, vars(function_attribute)) == (0, [], None, 0, {})
    state_of(model := HARMFUL["closure"]())
    assert model.tick() == 1
    state_of(model := HARMFUL["parameter_through_data"]())
    assert model.n == 0


def test_a_generator_of_its_own_is_randomness():
    model = Net(lambda m, y: y + torch.rand(4, generator=m.noise), noise=torch.Generator())
    found = state_finding(state_of(model), Signature(model, X))
    assert found.id == "export-random" and "`noise`" in found.cause


def test_state_out_of_sight_is_still_refused():
    class Scripted(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self, y):
            self.calls += 1
            return y * self.calls

    state = state_of(Net(lambda m, y: m.inner(y), inner=torch.jit.script(Scripted())))
    assert state.is_shown and not state.variables


def test_without_source_a_counter_cannot_be_shown_harmless():
    scope = {}
    exec("def step(m, y):\n m.calls += 1\n return y * (m.calls < 10**5)", scope)
    model = Net(scope["step"], calls=0)
    assert "source" in state_finding(state_of(model), Signature(model, X)).cause


def test_a_model_that_writes_nothing_is_called_twice_and_its_weights_are_shared():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
    signature = Signature(model, X)
    trials = Trials(Eager(model, signature), [signature.inputs], {}, lambda *_: None)
    trials.maker.add_values()
    with mock.patch.object(F, "linear", wraps=F.linear) as linear:
        assert find_state(trials.eager, trials.probes) is None
    weights = [call.args[1].data_ptr() for call in linear.call_args_list]
    assert weights == [model[0].weight.data_ptr()] * 2


@harmful(lambda: {"mean": nn.Buffer(torch.zeros(4)), "steps": 0})
def corrected_average(m, y):
    m.steps += 1  # writes steps
    m.mean.lerp_(y.mean(0), 0.1)  # writes mean
    return y - m.mean / (1 - 0.9**m.steps)


@pytest.mark.parametrize(
    ("name", "exporter"),
    [
        ("corrected_average", "dynamo"),
        ("difference_from_the_last_frame", "legacy"),
    ],
)
def test_the_advice_gives_a_file_that_follows_the_model(tmp_path, name, exporter):
    model, path = HARMFUL[name]().eval(), tmp_path / "model.onnx"
    (finding,) = verified_export(model, X, path).findings
    assert finding.id == "export-stateful" and not path.exists()
    _, *code, last = finding.fix.split("\n")
    scope = {"torch": torch, "model": model}
    exec(compile("\n".join(line[4:] for line in code), "<string>", "exec"), scope)
    feeds = dict(re.findall(r"--state (\w+)=(\w+)", last))
    start = eval(f"dict({re.search(r'add (.*) to the example', last)[1]})", scope)

    wrapped, example = scope["Stateless"](model), (X, *start.values())
    report = verified_export(wrapped, example, path, state=feeds, exporters=[exporter])
    assert report.verdict == "verified", report
    calls = [{"x": X * n} for n in range(5)]
    for inputs, outputs in carry(OnnxFile(path), feeds, start, calls):
        torch.testing.assert_close(outputs["output"], model(inputs["x"]).detach())
