import contextlib
import itertools
import json
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ChainDataset, Subset

from torchbook.recipes.training.reproducibility import (
    Difference,
    ResumableLoader,
    first_difference,
    load_run,
    record,
    save_run,
    seed_everything,
)

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will", "ignore:Detected call of")
GPU = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
)


class Noisy:
    """Each sample is its index, and a draw from each global generator."""

    def __init__(self):
        self.reads = 0

    def __len__(self):
        return 14

    def __getitem__(self, index):
        self.reads += 1
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(())]).float()


def train(
    folder, *, stop=None, resume=False, seed=0, device="cpu", log=None, fault=None, **options
):
    """Three epochs of four batches, with every kind of randomness and of state."""
    seed_everything(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)).to(
        device
    )
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    loader, progress = ResumableLoader(Noisy(), 4, **options), {"step": 0}
    own = {
        "a": np.random.default_rng(seed),
        "b": np.random.RandomState(seed),
        "c": random.Random(seed),
        "d": torch.Generator().manual_seed(seed),
    }
    run = dict(
        model=model,
        optimizer=optimizer,
        scheduler=scheduler,
        loader=loader,
        progress=progress,
        **own,
    )
    if resume:
        load_run(folder / "run.pt", **run)
    with (
        record(model, optimizer, folder / log, steps_done=progress["step"])
        if log
        else contextlib.nullcontext()
    ):
        while loader.epoch < 3:
            for x in loader:
                progress["step"] += 1
                draws = [own["a"].random(), own["b"].randn(), own["c"].random()]
                draws += [
                    torch.rand((), generator=own["d"]).item(),
                    random.random(),
                    np.random.randn(),
                ]
                if fault and progress["step"] == 6:
                    fault(model, optimizer, x)
                optimizer.zero_grad()
                (model(x.to(device)) - sum(draws)).square().mean().backward()
                optimizer.step()
                if progress["step"] == stop:
                    return save_run(folder / "run.pt", **run)
            scheduler.step()
    return model.state_dict()


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("stop", [1, 4, 7], ids=["early", "last of an epoch", "mid-epoch"])
@pytest.mark.parametrize(
    ("before", "after"),
    [({}, {}), ({"num_workers": 2}, {"num_workers": 1, "persistent_workers": True})],
)
def test_a_resumed_run_ends_on_the_same_bits(stop, before, after, device, tmp_path):
    straight = train(tmp_path, device=device)
    train(tmp_path, stop=stop, device=device, **before)
    resumed = train(tmp_path, resume=True, seed=99, device=device, **after)
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)
    assert not torch.equal(train(tmp_path, seed=99, device=device)["0.bias"], straight["0.bias"])
    assert [path.name for path in tmp_path.iterdir()] == ["run.pt"]


def test_spawned_workers_give_the_same_batches():
    loader = ResumableLoader(Noisy(), 4, num_workers=1, multiprocessing_context="spawn")
    assert torch.equal(torch.cat(list(loader)), torch.cat(list(ResumableLoader(Noisy(), 4))))


def test_each_epoch_has_every_sample_once_in_a_new_order_with_new_noise():
    loader = ResumableLoader(Subset(Noisy(), range(14)), 4)
    epochs = torch.stack(
        [torch.cat(list(one)) for one in (loader, loader, ResumableLoader(Noisy(), 4, seed=1))]
    )
    orders = epochs[..., 0].tolist()
    assert all(sorted(order) == list(range(14)) for order in orders)
    assert len(set(map(tuple, orders))) == 3 and len(epochs[..., 1:].unique()) == 3 * 14 * 3
    in_order = ResumableLoader(range(5), 2, shuffle=False, drop_last=True, collate_fn=list)
    assert list(in_order) == [[0, 1], [2, 3]] and len(in_order) == 2 and len(loader) == 4


def test_resuming_reads_only_what_is_left_and_draws_nothing_from_the_global_generators():
    first, data = ResumableLoader(Noisy(), 4), Noisy()
    list(itertools.islice(first, 3))
    (second := ResumableLoader(data, 4)).load_state_dict(first.state_dict())
    seed_everything(5)
    wanted = Noisy()[0]
    seed_everything(5)
    assert len(list(second)) == 1 and data.reads == 2 and torch.equal(Noisy()[0], wanted)


def nudged(tensor):
    return tensor.nextafter(torch.tensor(torch.inf))


@pytest.mark.parametrize(
    ("fault", "kind", "name"),
    [
        (lambda m, o, x: x.copy_(nudged(x)), "input", ""),
        (lambda m, o, x: torch.rand(8), "output", "2"),
        (lambda m, o, x: m[1].bias.register_hook(nudged), "gradient", "1.bias"),
        (lambda m, o, x: o.param_groups[0].update(lr=0.1), "learning rate", "group 0"),
        (lambda m, o, x: o.state[m[3].bias]["exp_avg"].add_(1), "weight", "3.bias"),
        (lambda m, o, x: m[1].running_var.add_(1), "buffer", "1.running_var"),
    ],
)
def test_a_planted_difference_is_found_at_its_step_and_tensor(fault, kind, name, tmp_path):
    train(tmp_path, log="a")
    train(tmp_path, log="b", fault=fault)
    assert first_difference(tmp_path / "a", tmp_path / "b") == Difference(6, kind, name)


def test_logs_of_equal_other_shorter_and_resumed_runs(tmp_path):
    def against(log, **options):
        train(tmp_path, log=log, **options)
        return first_difference(tmp_path / "straight", tmp_path / log)

    recorded = train(tmp_path, log="straight")
    torch.testing.assert_close(recorded, train(tmp_path), rtol=0, atol=0)
    assert against("again") is None
    assert str(against("other", seed=1)) == "step 0: the weight of 0.weight"
    assert against("extra", fault=lambda m, o, x: m[0](x)).kind == "order"
    assert str(against("short", stop=5)) == "step 6: equal so far, and the second log ends"
    assert against("resumed", resume=True) is None
    assert against("spoilt", resume=True, fault=lambda *_: torch.rand(8)).step == 6
    train(tmp_path, log="shorter", stop=2)
    with pytest.raises(ValueError, match="ends before step 5"):
        first_difference(tmp_path / "shorter", tmp_path / "resumed")


def test_recording_ends_cleanly_and_an_idle_log_proves_nothing(tmp_path):
    model, log = nn.Linear(2, 2), tmp_path / "log"
    optimizer = torch.optim.SGD(model.parameters())
    with record(model, optimizer, log):
        pass
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    with pytest.raises(ValueError, match="share no step"):
        first_difference(log, log)
    with pytest.raises(FileExistsError), record(model, optimizer, log):
        pass
    for text in ("", "hello\n", '["a", 1, 2, 3]\n'):
        log.write_text(text)
        with pytest.raises(ValueError, match="not a log"):
            first_difference(log, log)


def test_a_failed_save_keeps_the_last_checkpoint(tmp_path):
    path, progress = tmp_path / "new" / "run.pt", {"stale": 1}
    save_run(path, progress={"best": 1.0})
    with pytest.raises(TypeError, match="could not be loaded again"):
        save_run(path, progress={"best": np.float64(2)})
    load_run(path, progress=progress)
    assert progress == {"best": 1.0} and list(path.parent.iterdir()) == [path]


def test_bad_checkpoints_are_refused(tmp_path):
    path = tmp_path / "run.pt"
    with pytest.raises(TypeError, match="step is a int"):
        save_run(path, step=3)
    save_run(path, loader=ResumableLoader(range(9), 2))
    with pytest.raises(ValueError, match=r"holds \['loader'\]"):
        load_run(path)
    with pytest.raises(ValueError, match="had batch_size=2, and this has 3"):
        load_run(path, loader=ResumableLoader(range(9), 3))
    for content in (path.read_bytes()[:5000], b"", b"text"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="is damaged"):
            load_run(path)
    torch.save({}, path)
    with pytest.raises(ValueError, match="not written by save_run"):
        load_run(path)


def test_bad_settings_are_refused():
    with pytest.raises(TypeError, match="stream"):
        ResumableLoader(ChainDataset([]), 2)
    with pytest.raises(TypeError, match="takes no sampler"):
        ResumableLoader(range(4), 2, sampler=[])
    with pytest.raises(ValueError, match="positive"):
        ResumableLoader(range(4), 0)
    with pytest.raises(ValueError, match="no batch"):
        ResumableLoader(range(4), 5, drop_last=True)
    with pytest.raises(ValueError, match="seed must be"):
        seed_everything(-1)


def test_a_gpus_generator_is_restored_before_cuda_has_started(tmp_path, monkeypatch):
    """Torch's own lazy start runs here, with a CPU generator standing in for the GPU's."""
    generator = torch.Generator().manual_seed(1)
    fresh = {"_queued_calls": [], "_lazy_seed_tracker": type(torch.cuda._lazy_seed_tracker)()}
    one_gpu = {"default_generators": [generator], "device_count": lambda: 1, "_cudart": object()}
    for name, value in (fresh | one_gpu | {"_initialized": True}).items():
        monkeypatch.setattr(torch.cuda, name, value)
    for name in ("_cuda_init", "_cuda_getDeviceCount"):
        monkeypatch.setattr(torch._C, name, lambda: 1, raising=False)
    save_run(tmp_path / "run.pt")
    wanted = torch.rand(3, generator=generator)

    torch.cuda._initialized = False
    seed_everything(0)
    load_run(tmp_path / "run.pt")
    torch.cuda.init()
    assert torch.equal(torch.rand(3, generator=generator), wanted)


def test_apples_generator_is_saved_and_a_file_without_it_loads(tmp_path, monkeypatch):
    save_run(tmp_path / "without.pt")
    generator = torch.Generator()  # stands in
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: generator)
    save_run(tmp_path / "run.pt")
    wanted = torch.rand(3, generator=generator)
    load_run(tmp_path / "run.pt")
    assert torch.equal(torch.rand(3, generator=generator), wanted)
    saved = torch.load(tmp_path / "without.pt")
    del saved["generators"]["mps"]
    torch.save(saved, tmp_path / "without.pt")
    load_run(tmp_path / "without.pt")


def test_a_link_to_the_checkpoint_stays_a_link(tmp_path):
    save_run(tmp_path / "run.pt", count={"step": 1})
    (tmp_path / "latest.pt").symlink_to("run.pt")
    save_run(tmp_path / "latest.pt", count={"step": 2})
    load_run(tmp_path / "run.pt", count=(count := {}))
    assert count == {"step": 2} and (tmp_path / "latest.pt").is_symlink()


def test_a_loader_that_differs_only_in_its_last_batch_is_refused():
    state = ResumableLoader(range(9), 2).state_dict()
    with pytest.raises(ValueError, match="drop_last"):
        ResumableLoader(range(9), 2, drop_last=True).load_state_dict(state)


def test_a_step_logs_every_module_weight_and_buffer(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    with record(model, optimizer, tmp_path / "log"):
        model(torch.eye(2)).sum().backward()
        optimizer.step()
    entries = map(json.loads, (tmp_path / "log").read_text().splitlines())
    modules, weights = dict(model.named_modules()), dict(model.named_parameters())
    assert {(kind, name) for step, kind, name, _ in entries if step == 1} == {
        *itertools.product(["input", "output"], modules),
        *itertools.product(["gradient", "weight", "optimizer state"], weights),
        *itertools.product(["buffer"], dict(model.named_buffers())),
        ("learning rate", "group 0"),
    }


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    "pack", [lambda x: {"x": x}, lambda x: torch.nested.nested_tensor([torch.ones(3), x])]
)
def test_a_difference_inside_a_dict_or_a_nested_tensor_is_found(pack, tmp_path):
    model, optimizer = nn.Identity(), torch.optim.SGD([torch.zeros(1)])
    model.register_buffer("logged_at_the_start", torch.zeros(1))
    for value in (0, 1):
        with record(model, optimizer, tmp_path / str(value)):
            model(pack(torch.full((2,), float(value))))
    assert first_difference(tmp_path / "0", tmp_path / "1") == Difference(1, "input", "")


def test_logs_that_part_at_their_last_entry(tmp_path):
    def log(name, *steps):
        lines = (json.dumps([step, "weight", "w", "0"]) + "\n" for step in steps)
        (tmp_path / name).write_text("".join(lines))
        return tmp_path / name

    short, long = log("short", 0, 1), log("long", 0, 1, 2)
    assert "the first log ends" in str(first_difference(short, long))
    assert first_difference(long, log("skips", 0, 1, 3)).step == 2
    with pytest.raises(ValueError, match="not a log"):
        first_difference(short, log("mixed", 0, "one"))
