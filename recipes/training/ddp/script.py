"""Train a classifier on a CSV file. Run the same command again to resume."""

import argparse
import io
import os
import sys
from dataclasses import fields
from pathlib import Path

import torch
import torch.distributed as dist

from .checkpoint import CheckpointError
from .ranks import RankError, check_device, launch, torchrun_group
from .table import DataError
from .task import train_on_table
from .training import Epoch, Settings

__all__ = ["main"]

_HELP = {
    "epochs": "passes over the data, counting those in the checkpoint",
    "batch_size": "samples in one forward pass of one rank",
    "accumulate": "forward passes in one optimiser step",
    "lr": "learning rate",
    "seed": "for the weights, the order of samples and dropout",
    "save_every": "steps between checkpoints, besides the one after each epoch",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ddp", description=__doc__)
    add, defaults = parser.add_argument, Settings()
    add("data", type=Path, help="one sample a row: numbers, then a class from 0 up")
    add("--checkpoint", type=Path, default="checkpoint.pt", help="resumed from, if it exists")
    for name, meaning in _HELP.items():
        value, flag = getattr(defaults, name), "--" + name.replace("_", "-")
        add(flag, type=type(value), default=value, help=f"{meaning} (default {value})")
    add("--device", choices=["cpu", "cuda"], help="gloo or NCCL (default: cuda if there is a GPU)")
    add("--ranks", type=int, help="processes to start, when not under torchrun (default 1)")
    add("--timeout", type=float, default=300, help="seconds to wait for other ranks (default 300)")
    return parser


def _print_epoch(epoch: Epoch) -> None:
    if dist.get_rank() == 0:
        scores = f"held-out loss {epoch.loss:.4f}, accuracy {epoch.accuracy:.2%}"
        print(f"epoch {epoch.number}: {scores} of {epoch.samples}", flush=True)


def _run(data: Path, settings: Settings) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack the letters of a path
        sys.stdout.reconfigure(errors="backslashreplace")
    result = train_on_table(data, settings, on_epoch=_print_epoch)
    if dist.get_rank() == 0:
        print(f"ran from step {result.first_step} to {result.last_step}: {settings.checkpoint}")


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    under_torchrun = "LOCAL_RANK" in os.environ
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    ranks = 1 if options.ranks is None else options.ranks
    if under_torchrun and options.ranks is not None:
        parser.error("torchrun starts the ranks: use its --nproc-per-node in place of --ranks")
    if ranks < 1 or not 0 < options.timeout < 1e9:
        parser.error("--ranks and --timeout must be positive")
    try:
        settings = Settings(**{f.name: getattr(options, f.name) for f in fields(Settings)})
        check_device(device, int(os.environ.get("LOCAL_WORLD_SIZE", ranks)))
    except ValueError as error:
        parser.error(str(error))
    try:
        if under_torchrun:
            with torchrun_group(device=device, timeout=options.timeout):
                _run(options.data, settings)
        else:
            launch(
                _run, options.data, settings, ranks=ranks, device=device, timeout=options.timeout
            )
    except (CheckpointError, DataError, RankError) as error:
        cause = error.__cause__ if isinstance(error, RankError) else error
        bad_input = isinstance(cause, CheckpointError | DataError)
        print(f"ddp: {cause if bad_input else error}", file=sys.stderr)
        return 2 if bad_input else 1
    except KeyboardInterrupt:
        return 130
    return 0
