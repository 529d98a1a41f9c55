"""A checkpoint of everything that the next step depends on."""

import os
import pickle
from pathlib import Path
from typing import Any

import torch

from ...environment.scratch_beside import replacing
from .generators import Generator, global_states, set_global_states, set_state, state_of

_FORMAT = "reproducibility 1"


def _state(name: str, part: Any) -> Any:
    if isinstance(part, Generator):
        return state_of(part)
    if isinstance(part, dict):
        return part
    if not hasattr(part, "state_dict"):
        raise TypeError(
            f"{name} is a {type(part).__name__}; a part must have a state_dict, or be a random "
            "generator, or be a dict, which is the place for counters"
        )
    return part.state_dict()


def save_run(path: str | os.PathLike[str], /, **parts: Any) -> None:
    """Save `parts` and the global random generators. An interrupted save leaves `path` as it was.

    A part has a `state_dict`, as a model, optimizer, scheduler or scaler has, or is a random
    generator of your own, or a dict of plain values. Save just after an update. Raises TypeError
    for any other part, and for one that could not be loaded again safely.
    """
    states = {name: _state(name, part) for name, part in parts.items()}
    with replacing(path) as draft:
        with draft.open("wb") as file:
            torch.save({"format": _FORMAT, "parts": states, "generators": global_states()}, file)
            file.flush()
            os.fsync(file.fileno())
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(draft):
            raise TypeError(
                f"the checkpoint could not be loaded again, since it holds {min(unsafe)}; "
                "store tensors and Python's own numbers"
            )


def load_run(path: str | os.PathLike[str], /, **parts: Any) -> None:
    """Restore, in place, the parts that `save_run` was given, and the global generators.

    Call it last, after everything is built: making a model draws random numbers. Raises ValueError
    if the file is damaged, was not written by `save_run`, or holds other parts.
    """
    with Path(path).open("rb") as file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
            raise ValueError(f"{path} is damaged, or was not written by save_run") from error
    if not isinstance(saved, dict) or saved.get("format") != _FORMAT:
        raise ValueError(f"{path} was not written by save_run")
    if set(saved["parts"]) != set(parts):
        raise ValueError(f"{path} holds {sorted(saved['parts'])}, and you passed {sorted(parts)}")
    for name, part in parts.items():
        state = saved["parts"][name]
        if isinstance(part, Generator):
            set_state(part, state)
        elif isinstance(part, dict):
            part.clear()
            part.update(state)
        else:
            part.load_state_dict(state)
    set_global_states(saved["generators"])
