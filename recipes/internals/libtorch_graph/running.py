"""Call walk_graph from Python."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.jit import _pickle
from torch.utils._pytree import tree_map_only

from .building import LibtorchError, build, run_command

STAGES = ("plain", "inlined", "frozen")


@dataclass(frozen=True)
class Node:
    """One node of a TorchScript graph: its kind, such as `aten::add`, and its values' names."""

    depth: int
    """How many `if`s and loops it lies inside."""
    branch: int
    """Which block of its owner it lies in: 1 is an `else`."""
    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def _existing(file: str | Path) -> Path:
    if not (path := Path(file).expanduser()).is_file():
        raise FileNotFoundError(f"{path} is not a file; write one with torch.jit.save")
    return path


def _walk_graph(*words: str | Path, timeout: float) -> str:
    try:
        return run_command([build(), *words], timeout)
    except LibtorchError as error:
        if "constants.pkl" not in str(error):
            raise
        hint = "The file holds no code, as after torch.save; C++ needs one from torch.jit.save."
        raise LibtorchError(f"{error}\n{hint}") from None


def cpp_nodes(file: str | Path, stage: str = "inlined", *, timeout: float = 120) -> list[Node]:
    """The nodes of a TorchScript file's forward as C++ sees them, each followed by its blocks.

    `stage` is "plain", "inlined" or "frozen", and another raises ValueError. Raises
    FileNotFoundError without the file, and LibtorchError if the C++ program cannot be built, fails,
    or runs for over `timeout` seconds.
    """
    if stage not in STAGES:
        raise ValueError(f"stage must be one of {', '.join(STAGES)}, not {stage!r}")
    table = _walk_graph("nodes", _existing(file), stage, timeout=timeout)
    rows = [row.split("\t") for row in table.splitlines()]
    return [
        Node(int(depth), int(branch), kind, tuple(inputs.split()), tuple(outputs.split()))
        for depth, branch, kind, inputs, outputs in rows
    ]


def cpp_forward(file: str | Path, *arguments: Any, timeout: float = 120) -> Any:
    """What a TorchScript file returns in a process without Python: on the CPU, in eval mode.

    Raises FileNotFoundError without the file, and LibtorchError if the C++ program cannot be built,
    fails, or runs for over `timeout` seconds.
    """
    path = _existing(file)
    plain = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), arguments)
    # libtorch cannot unpickle Python's integers beyond 32 bits, so they travel as tensors.
    plain = tree_map_only(int, lambda n: n if abs(n) < 2**31 else torch.tensor(n), plain)
    with tempfile.TemporaryDirectory() as scratch:
        inputs, output = Path(scratch, "inputs.pt"), Path(scratch, "output.pt")
        torch.save(plain, inputs)
        _walk_graph("run", path, inputs, output, timeout=timeout)
        # C++ wraps its lists and dicts in these helpers, which return their argument.
        lists = [
            getattr(_pickle, f"build_{kind}list") for kind in ("tensor", "int", "double", "bool")
        ]
        with torch.serialization.safe_globals([*lists, _pickle.restore_type_tag]):
            return torch.load(output, weights_only=True)
