"""Train a sharded model. Run the same command again to resume, on any number of ranks."""

import argparse
import io
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from ..ddp import CheckpointError, RankError, launch, sole_run, torchrun_group
from . import task
from .checkpoint import load_checkpoint, save_checkpoint
from .memory import memory_of
from .sharding import shard


def train(folder: Path, steps: int, save_every: int) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if task.BATCH % ranks:
        raise ValueError(f"a batch of {task.BATCH} cannot be shared equally by {ranks} ranks")
    torch.manual_seed(0)
    model = shard(task.Reverser(), task.BLOCK)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    done = load_checkpoint(folder, model, optimizer) or 0
    device = next(model.parameters()).device
    for step in range(done + 1, steps + 1):
        torch.manual_seed(step * ranks + rank)  # for dropout
        optimizer.zero_grad()
        loss = task.loss_of(model, task.batch_of(step)[rank::ranks].to(device))
        loss.backward()
        optimizer.step()
        if step % save_every == 0 or step == steps:
            path = save_checkpoint(folder, model, optimizer, step)
            dist.all_reduce(total := loss.detach())
            if rank == 0:
                print(f"step {step}: loss {total / ranks:.4f}, saved to {path}", flush=True)
    sizes = vars(memory_of(model, optimizer))
    held = ", ".join(f"{name} {size / 2**20:,.2f}" for name, size in sizes.items())
    print(f"rank {rank} began after step {done}; in MiB: {held}\n", end="", flush=True)


def _run(folder: Path, steps: int, save_every: int) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack the letters of a path
        sys.stdout.reconfigure(errors="backslashreplace")
    if not folder.is_file():  # which load_checkpoint explains
        folder.mkdir(parents=True, exist_ok=True)
    with sole_run(folder):
        train(folder, steps, save_every)


def main() -> int:
    parser = argparse.ArgumentParser(prog="fsdp", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="for the checkpoints, on a disk that every rank sees")
    add("--steps", type=int, default=200, help="counting those already made (default 200)")
    add("--save-every", type=int, default=50, help="steps between checkpoints (default 50)")
    add("--device", choices=["cpu", "cuda"], help="gloo or NCCL (default: cuda if there is a GPU)")
    add("--ranks", type=int, default=2, help="processes to start without torchrun (default 2)")
    options = parser.parse_args()
    if min(options.steps, options.save_every, options.ranks) < 1:
        parser.error("--steps, --save-every and --ranks must be positive")
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    arguments = options.folder, options.steps, options.save_every
    try:
        if "LOCAL_RANK" not in os.environ:
            launch(_run, *arguments, ranks=options.ranks, device=device)
        else:
            with torchrun_group(device=device):
                _run(*arguments)
    except (CheckpointError, RankError, ValueError) as error:
        cause = error.__cause__ if isinstance(error, RankError) else error
        is_bad_input = isinstance(cause, CheckpointError | ValueError)
        print(f"fsdp: {cause if is_bad_input else error}", file=sys.stderr)
        return 2 if is_bad_input else 1
    return 0
