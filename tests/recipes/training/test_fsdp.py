import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from torchbook.recipes.training.ddp import CheckpointError, RankError, launch, sole_run
from torchbook.recipes.training.fsdp import (
    load_checkpoint,
    memory_of,
    save_checkpoint,
    script,
    shard,
)
from torchbook.recipes.training.fsdp.script import _run, main
from torchbook.recipes.training.fsdp.task import BLOCK, Reverser, batch_of, loss_of

GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a GPU for each of 2 ranks")


def network(seed=0, width=8, depth=2):
    torch.manual_seed(seed)
    model = Reverser(width, depth).double()
    model.head.weight = model.symbols.weight
    model.unused = nn.Linear(5, 1).double()
    return model


def with_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def train(model, optimizer, scheduler, steps):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, batch_of(step)[rank::ranks].to(model.places.device)).backward()
        optimizer.step()
        scheduler.step()


def whole(model):
    return {name: one.full_tensor().cpu() for name, one in model.state_dict().items()}


def alone(steps):
    train(*(run := with_optimizer(network())), range(steps))
    return run


def assert_same(found, wanted):
    torch.testing.assert_close(dict(found), dict(wanted), rtol=1e-9, atol=1e-11)


def train_and_save(folder):
    model, optimizer, scheduler = with_optimizer(shard(network(), BLOCK))
    train(model, optimizer, scheduler, range(2))
    save_checkpoint(folder, model, optimizer, 2, scheduler=scheduler)
    used = {name: one for name, one in model.named_parameters() if one.grad is not None}
    return {n: one.grad.full_tensor().cpu() for n, one in used.items()}, memory_of(model, optimizer)


def resume(folder, die_while_saving=False):
    with torch.device("meta"):
        model = network(seed=1)
    shard(model, BLOCK).to_empty(device="cpu" if dist.get_backend() == "gloo" else "cuda")
    model, optimizer, scheduler = with_optimizer(model)
    done = load_checkpoint(folder, model, optimizer, scheduler=scheduler)
    train(model, optimizer, scheduler, range(done, 4))
    if die_while_saving:
        write, calls = torch.save, []

        def write_a_few(*args, **kwargs):
            calls.append(write(*args, **kwargs))
            if len(calls) == 5:
                if dist.get_rank() == 0:
                    signal.pause()  # or it may clear the unfinished save away before it is stopped
                os.kill(os.getpid(), signal.SIGKILL)

        torch.save = write_a_few
    save_checkpoint(folder, model, optimizer, 4, scheduler=scheduler)
    return whole(model)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPUS)])
def test_two_ranks_then_a_killed_save_then_other_ranks_equal_one_process(device, tmp_path):
    (gradients, memory), (_, other) = launch(train_and_save, tmp_path, device=device)
    model, optimizer, _ = alone(2)
    assert_same(gradients, {n: p.grad for n, p in model.named_parameters() if p.grad is not None})
    size = sum(one.nbytes for one in model.parameters())
    assert memory_of(model, optimizer).weights == size
    for one in (memory, other):
        assert one.weights == pytest.approx(size / 2, rel=0.01)
        assert one.gradients == pytest.approx(size / 2, rel=0.01)
        assert one.optimizer == pytest.approx(size, rel=0.03) and one.peak > 2 * size

    with pytest.raises(RankError, match="rank 1 was killed by SIGKILL"):
        launch(resume, tmp_path, True, device=device)
    assert list(tmp_path.glob(".*/*/step-4/*.distcp"))
    opened = network(seed=2)
    assert load_checkpoint(tmp_path, opened) == 2
    assert_same(opened.state_dict(), model.state_dict())

    for weights in launch(resume, tmp_path, ranks=3 if device == "cpu" else 1, device=device):
        assert_same(weights, alone(4)[0].state_dict())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-2", "step-4"]


def refusals(folder):
    with pytest.raises(ValueError, match="no block of that class"):
        shard(network(), nn.Conv2d)
    with pytest.raises(ValueError, match=r"symbols\.weight and head\.weight are one weight"):
        shard(network(), nn.Embedding)
    model, optimizer, _ = with_optimizer(shard(network().float(), BLOCK, dtype=torch.bfloat16))
    private = folder / str(dist.get_rank())
    with pytest.raises(FileNotFoundError, match="shared disk"):
        save_checkpoint(private, model, optimizer, 1)
    (private / f"step-{dist.get_rank()}").mkdir(parents=True)
    with pytest.raises(FileNotFoundError, match="different checkpoints"):
        load_checkpoint(private, model)
    with sole_run(folder), pytest.raises(CheckpointError, match="another run is using"):
        _run(folder, 1, 1)
    stored = model.places.dtype
    return stored, model(batch_of(0)).dtype, model.blocks[0].linear1.weight.to_local().shape


def test_all_ranks_refuse_together_and_a_dtype_is_only_for_computing(tmp_path):
    assert launch(refusals, tmp_path) == [(torch.float32, torch.bfloat16, (16, 8))] * 2
    with pytest.raises(RuntimeError, match="no process group"):
        shard(network(), BLOCK)


def shard_with_no_backend_named(folder):
    dist.destroy_process_group()
    dist.init_process_group(init_method=f"file://{folder}/meeting", rank=0, world_size=1)
    return shard(network(), BLOCK).places.device.type


def test_a_group_with_no_backend_named_takes_the_device_that_the_machine_has(tmp_path):
    wanted = "cuda" if torch.cuda.is_available() else "cpu"
    assert launch(shard_with_no_backend_named, tmp_path, ranks=1) == [wanted]


@pytest.mark.parametrize("steps", [0, 2])
def test_neither_saving_nor_loading_disturbs_the_optimizer(steps, tmp_path):
    saved = alone(steps)
    save_checkpoint(tmp_path, *saved[:2], steps, scheduler=saved[2])
    loaded = with_optimizer(network(seed=1))
    loss_of(loaded[0], batch_of(9)).backward()
    assert load_checkpoint(tmp_path, *loaded[:2], scheduler=loaded[2]) == steps
    for run in (saved, loaded):
        train(*run, range(steps, 4))
        assert_same(run[0].state_dict(), alone(4)[0].state_dict())
        assert run[2].last_epoch == 4


def test_the_latest_is_by_number_and_a_wrong_checkpoint_is_refused(tmp_path):
    model, optimizer, scheduler = alone(1)
    assert load_checkpoint(tmp_path / "none", model) is None
    for step in (10, 9):
        save_checkpoint(tmp_path, model, optimizer, step)
    (tmp_path / "step-11 copy").mkdir()
    assert load_checkpoint(tmp_path, model) == 10
    with pytest.raises(FileExistsError):
        save_checkpoint(tmp_path, model, optimizer, 9)
    with pytest.raises(ValueError, match="negative"):
        save_checkpoint(tmp_path, model, optimizer, -1)
    for cause, arguments, extras in [
        ("another model", (tmp_path, network(depth=1)), {}),
        ("Size mismatch", (tmp_path, network(width=12)), {}),
        ("another optimizer", (tmp_path, model, torch.optim.SGD(model.parameters())), {}),
        ("saved without scheduler", (tmp_path, model), {"scheduler": scheduler}),
        ("to_empty", (tmp_path, network().to("meta")), {}),
        ("holds the step-N", (tmp_path / "step-9", model), {}),
    ]:
        with pytest.raises(ValueError, match=cause):
            load_checkpoint(*arguments, **extras)


def test_the_script_learns_and_resumes(tmp_path, monkeypatch):
    tmp_path /= "检查点"

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["fsdp", str(tmp_path), "--device=cpu", *words])
        return main()

    assert run("--steps=3", "--save-every=2") == 0
    # In a process of its own, because ranks print wherever their fork server was first started.
    script = [sys.executable, "-m", main.__module__.removesuffix(".script"), tmp_path]
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")  # which cannot spell the folder
    printed = subprocess.check_output(
        [*script, "--device=cpu", "--steps=4", "--ranks=1"], text=True
    )
    assert printed.startswith("step 4: loss") and "rank 0 began after step 3" in printed
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-2", "step-3", "step-4"]
    torch.manual_seed(0)
    wanted = Reverser()
    optimizer, start = torch.optim.AdamW(wanted.parameters(), 1e-3), wanted.head.weight.clone()
    for step in range(1, 5):
        optimizer.zero_grad()
        loss_of(wanted, batch_of(step)).backward()
        optimizer.step()
    load_checkpoint(tmp_path, found := Reverser())
    assert (found.head.weight - wanted.head.weight).norm() < 0.01 * (
        wanted.head.weight - start
    ).norm()
    with pytest.raises(SystemExit):
        run("--steps=0")


def test_the_task_is_to_say_each_string_backwards():
    def perfect(batch):
        return 99 * torch.eye(16)[torch.tensor([row[::-1] for row in batch.tolist()])]

    assert loss_of(perfect, batch_of(0)) == 0


def test_one_weight_on_the_meta_device_is_enough_to_be_refused(tmp_path):
    model, optimizer, _ = alone(1)
    save_checkpoint(tmp_path, model, optimizer, 1)
    model.unused.to("meta")
    with pytest.raises(ValueError, match="to_empty"):
        load_checkpoint(tmp_path, model)


def test_the_last_weight_gets_its_optimizer_state_back(tmp_path):
    saved, loaded = (with_optimizer(nn.Linear(2, 1))[:2] for _ in range(2))
    saved[0](torch.ones(2)).backward()
    saved[1].step()
    save_checkpoint(tmp_path, *saved, 1)
    load_checkpoint(tmp_path, *loaded)
    assert_same(loaded[1].state_dict()["state"], saved[1].state_dict()["state"])


@pytest.mark.parametrize(
    ("cause", "status", "printed"), [(ValueError("cause"), 2, "cause"), (OSError(), 1, "traceback")]
)
def test_the_script_tells_bad_input_from_a_crash(monkeypatch, capsys, cause, status, printed):
    def fail(*_, device, ranks):
        assert device == "cuda"
        raise RankError("traceback") from cause

    monkeypatch.setattr(script, "launch", fail)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(sys, "argv", ["fsdp", "folder"])
    assert main() == status and capsys.readouterr().err == f"fsdp: {printed}\n"


def test_a_batch_that_the_ranks_cannot_share_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    monkeypatch.setattr(dist, "get_world_size", lambda: 5)
    with pytest.raises(ValueError, match="equally by 5 ranks"):
        script.train(tmp_path, 1, 1)
