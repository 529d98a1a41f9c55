"""Checkpoints that survive a kill, and reach ranks that cannot see the file."""

import contextlib
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist
from filelock import FileLock, Timeout

from ...environment.scratch_beside import replacing

__all__ = ["CheckpointError", "Stateful", "check_agreement", "resume", "save", "sole_run"]

FORMAT = 1
_FIELDS = {"run": dict, "step": int, "history": list}
_ADVICE = "It was left as it is; to start afresh, move it or name another checkpoint."


class CheckpointError(RuntimeError):
    """The run cannot be saved or resumed as asked."""


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state_dict: dict[str, Any], /) -> object: ...


def _gathered(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _differences(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> str:
    changed = [name for name in ours if theirs.get(name) != ours[name]]
    return ", ".join(f"{name} {theirs.get(name)} (not {ours[name]})" for name in changed)


def check_agreement(run: Mapping[str, Any]) -> None:
    """Stop every rank unless all describe the same run. Nodes are started one by one."""
    runs = _gathered(run)
    for rank, other in enumerate(runs):
        if differences := _differences(other, runs[0]):
            raise CheckpointError(f"the ranks disagree: rank {rank} has {differences}")


@contextlib.contextmanager
def sole_run(path: Path) -> Iterator[None]:
    """Inside this `with` block, no other run can use this checkpoint file or folder.

    Enter it on every rank. Raises CheckpointError on all of them if a live run has it already.
    """
    real, is_taken = Path(path).resolve(), False
    lock = real / ".run.lock" if real.is_dir() else real.with_name(f".{real.name}.lock")

    def remove_lock() -> None:
        with contextlib.suppress(OSError):  # Windows removes no open file
            lock.unlink()

    with contextlib.ExitStack() as held:
        try:
            if dist.get_rank() == 0:
                lock.parent.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(lock, timeout=0))  # the system frees it after a kill
                held.callback(remove_lock)
        except Timeout:
            is_taken = True
        except (OSError, NotImplementedError):
            pass  # a disk that is read-only, which `save` reports, or has no locks
        if any(_gathered(is_taken)):
            raise CheckpointError(f"another run is using {path}; stop it, or name another place")
        yield


def save(
    path: Path, run: Mapping[str, Any], parts: Mapping[str, Stateful], step: int, history: list[Any]
) -> None:
    """Replace `path` in one step: a kill at any moment leaves the old file or the new one."""
    path = Path(path).resolve()
    state = {name: part.state_dict() for name, part in parts.items()}
    if any(tensor.isnan().any() for tensor in state["model"].values()):
        raise CheckpointError(f"the weights hold NaN at step {step}, so {path} was not written")
    try:
        with replacing(path) as draft, draft.open("wb") as file:
            torch.save(
                {"format": FORMAT, "run": run, "step": step, "history": history, **state}, file
            )
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError
        raise CheckpointError(f"cannot write {path}: {error.__context__ or error}") from error


def _read(path: Path, run: Mapping[str, Any]) -> dict[str, Any] | None:
    try:
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():  # torch.load does not look at the checksums
                raise zipfile.BadZipFile(f"wrong checksum in {damaged}")
        state = torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise CheckpointError(f"cannot be read ({error.strerror})") from error
    except Exception as error:  # a damaged archive or pickle can raise almost anything
        raise CheckpointError(f"is damaged or not a checkpoint ({type(error).__name__})") from error
    if not isinstance(state, dict) or "format" not in state:
        raise CheckpointError("is not a checkpoint of this script")
    if state["format"] != FORMAT:
        raise CheckpointError(f"has format {state['format']}, and this script reads {FORMAT}")
    if lacking := [name for name, kind in _FIELDS.items() if not isinstance(state.get(name), kind)]:
        raise CheckpointError(f"has no usable {lacking[0]}")
    if differences := _differences(state["run"], run):
        raise CheckpointError(f"is of a run with {differences}")
    return state


def resume(
    path: Path, run: Mapping[str, Any], parts: Mapping[str, Stateful]
) -> tuple[int, list[Any]]:
    """Load the newest checkpoint that any rank can see into `parts`; return its step and history.

    So the nodes need no shared disk, and may come back in another order.
    """
    state, problem = None, None
    try:
        state = _read(path, run)
    except CheckpointError as error:
        problem = f"{path}, as rank {dist.get_rank()} sees it, {error}. {_ADVICE}"
    steps, problems = zip(*_gathered((state["step"] if state else -1, problem)), strict=True)
    if problem := next(filter(None, problems), None):
        raise CheckpointError(problem)
    if max(steps) < 0:
        return 0, []
    newest: list[Any] = [state]
    dist.broadcast_object_list(newest, src=steps.index(max(steps)))
    for name, part in parts.items():
        try:
            part.load_state_dict(newest[0][name])
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            reason = " ".join(str(error).split())[:300]
            raise CheckpointError(f"{path} does not fit the {name}: {reason} {_ADVICE}") from error
    return newest[0]["step"], newest[0]["history"]
