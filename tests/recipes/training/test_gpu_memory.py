import copy
import os
import subprocess
import sys
from collections import UserDict

import pytest
import torch
from torch import nn

from torchbook.recipes.training.gpu_memory import (
    NeedsRealStep,
    estimate_step,
    measure_step,
    measure_up_to,
    read_oom,
)

MiB, GiB = 2**20, 2**30


def mlp():
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.Tanh())


def convolutions():
    return nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(True), nn.MaxPool2d(2))


@pytest.mark.parametrize(
    ("make", "shape", "options"),
    [
        (mlp, (2, 64), {}),
        (mlp, (2, 64), {"batch_size": 1000}),
        (mlp, (40, 64), {"accumulate": 3, "optimizer": torch.optim.SGD}),
        (convolutions, (3, 8, 32, 32), {"batch_size": 16}),
        (lambda: nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), (8, 40, 32), {}),
    ],
)
def test_the_estimate_matches_the_allocator(make, shape, options):
    model, example = make(), torch.randn(shape)
    measured = measure_step(model, example, **options)
    assert estimate_step(model, example, **options).peak == pytest.approx(measured, rel=0.1)


def test_the_parts_match_a_count_by_hand():
    model = nn.Sequential(nn.Linear(100, 200, bias=False), nn.Tanh())
    estimate = estimate_step(model, torch.zeros(1, 100), batch_size=5000)
    weights, output = 100 * 200 * 4, 5000 * 200 * 4
    assert estimate.at_peak["weights"] == weights
    assert estimate.at_peak["optimizer state"] == pytest.approx(2 * weights, abs=8)
    assert estimate.at_peak["inputs"] == 5000 * 100 * 4
    assert estimate.at_peak["activations"] == pytest.approx(output, abs=64)
    assert estimate.timeline["gradients"][[0, -1]].tolist() == [0, weights]
    assert estimate.peak == sum(estimate.timeline.values()).max()
    assert [name for name, _ in estimate.phases] == ["forward", "backward", "optimizer"]
    assert estimate.phases[0][1] == 0


def test_accumulation_keeps_gradients_through_the_next_forward_pass():
    once, twice = (estimate_step(mlp(), torch.zeros(4000, 64), accumulate=n) for n in (1, 2))
    assert twice.peak - once.peak == pytest.approx(once.at_peak["weights"], rel=0.01)


def test_a_model_that_would_never_fit():
    with torch.device("meta"):
        model = nn.Linear(2**20, 2**20, bias=False)
    assert estimate_step(model, torch.zeros(1, 2**20)).at_peak["weights"] == 4 * 2**40
    with pytest.raises(ValueError, match="not on meta"):
        measure_step(model, torch.zeros(1, 2**20))


def test_frozen_and_shared_weights():
    layer = nn.Linear(50, 50, bias=False)
    model = nn.Sequential(nn.Linear(50, 50, bias=False).requires_grad_(False), layer, layer)
    at_peak = estimate_step(model, torch.zeros(1, 50)).at_peak
    assert at_peak["weights"] == 2 * layer.weight.nbytes
    assert at_peak["optimizer state"] == pytest.approx(2 * layer.weight.nbytes, abs=8)


def test_only_tensors_of_the_batch_are_resized():
    def loss(model, x, table):
        return model(x).sum() + table.sum()

    example = {"x": torch.zeros(2, 64), "table": torch.zeros(7)}
    for one in (example, tuple(example.values())):
        estimate = estimate_step(mlp(), one, batch_size=10, loss=loss)
        assert estimate.at_peak["inputs"] == (10 * 64 + 7) * 4


@pytest.mark.parametrize("function", [estimate_step, measure_step])
def test_the_model_and_the_random_state_are_untouched(function):
    model = nn.Sequential(convolutions(), nn.Dropout()).eval()
    example = torch.randn(2, 8, 8, 8)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    function(model, example)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert not model.training
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), state)


def test_a_recurrent_model_is_refused_where_its_kernel_hides_memory():
    x = torch.zeros(5, 8, 4)
    with pytest.raises(ValueError, match="use measure_step"):
        estimate_step(nn.LSTM(4, 32), x)
    gru = nn.GRU(4, 32)
    assert estimate_step(gru, x).peak == pytest.approx(measure_step(gru, x), rel=0.02)


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x / 255 if x.max() > 1 else x).relu()


def test_a_model_that_branches_is_measured_at_growing_batches():
    model, x = Branching(4, 4), torch.rand(1, 500, 4)
    with pytest.raises(NeedsRealStep, match="shapes alone"):
        estimate_step(model, x)
    real = measure_step(model, x, batch_size=20)
    whole = measure_up_to(model, x, batch_size=20)
    assert (whole.peak, list(whole.peaks)) == (real, [2, 4, 8, 16, 20])
    for most_bytes, sizes in [(0, [2, 4]), (whole.peaks[8], [2, 4, 8])]:
        extended = measure_up_to(model, x, batch_size=20, most_bytes=most_bytes)
        assert list(extended.peaks) == sizes and 0.99 * real < extended.peak <= real
    assert list(measure_up_to(model, x, batch_size=1).peaks) == [1]


def test_measuring_is_silent():
    """In a new process, because the profiler reads its log level only when it first starts."""
    code = f"""import sys; sys.path[:] = {sys.path!r}
import torch
from {measure_step.__module__} import measure_step
measure_step(torch.nn.Linear(4, 2), torch.zeros(1, 4))"""
    env = {name: value for name, value in os.environ.items() if name != "KINETO_LOG_LEVEL"}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (mlp(), {"batch_size": 0}, "batch_size must be at least 1"),
        (mlp(), {"accumulate": 0}, "accumulate must be at least 1"),
        (nn.ReLU(), {}, "no parameter to train"),
        (nn.LazyLinear(2), {}, "lazy"),
        (mlp(), {"loss": lambda model, x: model(x)[model(x) > 0].sum()}, "use measure_step"),
    ],
)
def test_what_cannot_be_estimated(model, options, message):
    with pytest.raises(ValueError, match=message):
        estimate_step(model, torch.zeros(2, 64), **options)


@pytest.mark.parametrize(
    "details",
    [
        " (GPU 0; 8.00 GiB total capacity; 6.00 GiB already allocated; 3.00 MiB free; "
        "512.00 MiB cached)",
        " (GPU 0; 8.00 GiB total capacity; 6.00 GiB already allocated; 3.00 MiB free; "
        "6.50 GiB reserved in total by PyTorch)",
        ". GPU 1 has a total capacty of 8.00 GiB of which 3.00 MiB is free. Process 7 has 1.00 GiB "
        "memory in use. Of the allocated memory 6.00 GiB is\nallocated by PyTorch, and 512.00 MiB "
        "is reserved by PyTorch but unallocated.",
    ],
)
def test_every_wording_of_the_message(details):
    reading = read_oom(f"step 3\nCUDA out of memory. Tried to allocate 20.00 MiB{details}")
    sizes = reading.requested, reading.capacity, reading.tensors, reading.cached, reading.free
    assert sizes == (20 * MiB, 8 * GiB, 6 * GiB, 512 * MiB, 3 * MiB)
    assert reading.outside == 1536 * MiB - 3 * MiB


@pytest.mark.parametrize(
    ("requested", "tensors", "cached", "free", "cause", "advice"),
    [
        (30, 1, 0, 18, "one huge tensor", "shape"),
        (1, 1, 0, 18, "memory was free", "older than the GPU"),
        (1, 5, 0, 0.5, "other processes", "nvidia-smi"),
        (4, 10, 8, 1, "fragmentation", "expandable_segments"),
        (12, 10, 8, 1, "too much in use", "Accumulate"),
        (0.1, 18.5, 0.5, 0, "too much in use", "Accumulate"),
    ],
)
def test_the_cause_on_a_card_of_20_gib(requested, tensors, cached, free, cause, advice):
    reading = read_oom(
        f"Tried to allocate {requested} GiB (GPU 0; 20 GiB total capacity; {tensors} GiB already "
        f"allocated; {free} GiB free; {cached} GiB cached)"
    )
    assert reading.cause == cause
    assert advice in reading.advice


def test_a_message_without_its_numbers():
    with pytest.raises(ValueError, match="not a whole"):
        read_oom("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_cuda():
    model, example = mlp().cuda(), torch.randn(2, 64)
    estimate = estimate_step(model, example, batch_size=500_000)
    assert estimate.peak == pytest.approx(measure_step(model, example, batch_size=500_000), rel=0.1)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_layer_under_weight_norm_is_estimated():
    layer = nn.utils.weight_norm(nn.Linear(50, 50, bias=False))
    state = estimate_step(layer, torch.zeros(1, 50)).at_peak["optimizer state"]
    assert state == pytest.approx(2 * sum(one.nbytes for one in layer.parameters()), abs=16)


def test_an_empty_example_cannot_be_resized():
    with pytest.raises(ValueError, match="at least one sample"):
        estimate_step(mlp(), torch.zeros(0, 64), batch_size=4)


def test_a_sparse_gradient_takes_only_the_rows_that_were_read():
    table = nn.Embedding(10_000, 8, sparse=True)
    estimate = estimate_step(table, torch.zeros(4, dtype=torch.int64), optimizer=torch.optim.SGD)
    assert estimate.timeline["gradients"].max() <= 4 * 8 * 4


def test_a_mapping_that_is_no_dict_holds_keyword_arguments():
    estimate = estimate_step(nn.Linear(4, 2), UserDict(input=torch.zeros(1, 4)), batch_size=10)
    assert estimate.at_peak["inputs"] == 10 * 4 * 4


@pytest.mark.parametrize(
    ("last", "message"), [(nn.LSTM(4, 4), "fused recurrent"), (nn.LazyLinear(2), "lazy parameters")]
)
def test_one_layer_among_others_is_enough_to_be_refused(last, message):
    with pytest.raises(ValueError, match=message):
        estimate_step(nn.Sequential(nn.Linear(4, 4), last), torch.zeros(2, 4))


def test_a_model_on_meta_is_estimated_as_on_the_cpu():
    def loss(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x).sum()

    x = torch.zeros(500, 64)
    assert estimate_step(mlp().to("meta"), x, loss=loss) == estimate_step(mlp(), x, loss=loss)
    with pytest.raises(NeedsRealStep):
        estimate_step(nn.LSTM(4, 4, device="meta"), torch.zeros(2, 4))
    assert estimate_step(nn.RNN(4, 4, device="meta"), torch.zeros(2, 4)).peak > 0


def test_a_model_whose_outputs_have_no_gradient_needs_a_loss():
    model = nn.Linear(2, 2)
    model.register_forward_hook(lambda module, args, output: output.argmax(-1))
    with pytest.raises(ValueError, match="pass loss="):
        estimate_step(model, torch.zeros(1, 2))
