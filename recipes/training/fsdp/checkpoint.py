"""Distributed checkpoints that appear whole or not at all."""

import contextlib
import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.optim import Optimizer

from ...environment.scratch_beside import replacing

_EXTRAS = "extras.pt"


def _from_all_ranks(value: Any) -> list[Any]:
    """This also makes the ranks wait for each other."""
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _optimizer_state(model: nn.Module, optimizer: Optimizer) -> Any:
    is_new = not optimizer.state
    state = states.get_optimizer_state_dict(model, optimizer)
    if is_new:  # torch has just made a state by taking a step, which Adam would count
        optimizer.state.clear()
        state["state"] = {}
    return state


def _sync(path: Path) -> None:
    if os.name == "nt":  # it opens no folder, and syncs no file that was opened for reading
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def save_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer, step: int, **extras: Any
) -> Path:
    """Write `folder/step-N`, and return it. Call it on every rank; all must see the same folder.

    Each rank writes its own shards. The checkpoint gets its name only when all have finished, and
    no earlier one is touched. `extras`, such as a scheduler, have a `state_dict`; rank 0's is kept.

    Raises FileExistsError if the step is there already, FileNotFoundError if a rank cannot see the
    folder, and ValueError for a negative step.
    """
    if step < 0:
        raise ValueError(f"step must not be negative, and is {step}")
    final = Path(folder, f"step-{step}")
    if any(_from_all_ranks(final.exists())):
        raise FileExistsError(f"{final} exists already")
    is_first, inside = not dist.is_initialized() or dist.get_rank() == 0, None
    with replacing(final) if is_first else contextlib.nullcontext() as made:
        if made:
            made.mkdir()
            torch.save({name: one.state_dict() for name, one in extras.items()}, made / _EXTRAS)
            _sync(made / _EXTRAS)
            inside = made.relative_to(Path(folder).resolve())  # each node may mount it elsewhere
        draft = Path(folder, _from_all_ranks(inside)[0])
        if not all(_from_all_ranks(draft.exists())):
            raise FileNotFoundError(f"not all ranks see {folder}; it must be on a shared disk")
        state = {
            "model": states.get_model_state_dict(model),
            "optimizer": _optimizer_state(model, optimizer),
        }
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            save(state, checkpoint_id=draft)
        if is_first:
            _sync(draft)
    if is_first:
        _sync(final.parent)
    _from_all_ranks(None)
    return final


def _latest(folder: Path) -> int | None:
    names = (re.fullmatch(r"step-(0|[1-9][0-9]*)", path.name) for path in folder.glob("step-*"))
    return max((int(name[1]) for name in names if name), default=None)


def _template(path: Path, model: nn.Module, optimizer: Optimizer | None) -> dict[str, Any]:
    """What to load into. Torch reads only the keys that it is asked for, and ignores the rest."""
    stored = FileSystemReader(path).read_metadata().planner_data.values()
    state: dict[str, Any] = {"model": states.get_model_state_dict(model)}
    if odd := {keys[1] for keys in stored if keys[0] == "model"} ^ set(state["model"]):
        raise ValueError(f"{path} is of another model: only one of the two has {min(odd)}")
    if optimizer:
        optimizer.zero_grad()  # or torch would make no state to load into, and load none
        optimizer.state.clear()
        state["optimizer"] = made = states.get_optimizer_state_dict(model, optimizer)
        wanted = {keys[2:4] for keys in stored if keys[:2] == ("optimizer", "state")}
        entries: Any = made["state"]
        if lacking := wanted - {(name, key) for name in entries for key in entries[name]}:
            raise ValueError(
                f"{path} is of another optimizer: this has no {' '.join(min(lacking))}"
            )
        updated = {name for name, _ in wanted}  # a weight that never had a gradient has no state
        made["state"] = {name: entry for name, entry in entries.items() if name in updated}
    return state


def load_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    **extras: Any,
) -> int | None:
    """Load the latest checkpoint in `folder`, and return its step, or None if there is none.

    It may have been saved by any number of ranks. Call it on every rank, or in a plain process on a
    model that is not sharded. The format holds pickles, so load only what you trust.

    Everything is restored in place. Raises ValueError if the checkpoint is damaged or does not fit
    them, and FileNotFoundError if the ranks see different checkpoints.
    """
    if Path(folder).is_file() or Path(folder, ".metadata").exists():
        raise ValueError(f"{folder} must be the folder that holds the step-N folders")
    step = _latest(Path(folder))
    if any(other != step for other in _from_all_ranks(step)):
        raise FileNotFoundError(f"the ranks see different checkpoints in {folder}")
    if step is None:
        return None
    path = Path(folder, f"step-{step}")
    if any(one.is_meta for one in model.parameters()):
        raise ValueError("the model is on the meta device; call to_empty() on it first")
    saved_extras = torch.load(path / _EXTRAS, map_location="cpu", weights_only=True)
    if lacking := set(extras) - set(saved_extras):
        raise ValueError(f"{path} was saved without {min(lacking)}")
    state = _template(path, model, optimizer)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            load(state, checkpoint_id=path)
    except CheckpointException as error:  # which is no Exception
        cause, _ = next(iter(error.failures.values()))
        raise ValueError(f"{path} cannot be loaded: {cause}") from error
    states.set_model_state_dict(model, state["model"])
    if optimizer:
        lenient = states.StateDictOptions(strict=False)
        states.set_optimizer_state_dict(model, optimizer, state["optimizer"], options=lenient)
    for name, one in extras.items():
        one.load_state_dict(saved_extras[name])
    return step
