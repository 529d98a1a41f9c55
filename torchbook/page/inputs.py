"""The book's data, the reader's files, and a place to write."""

import atexit
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchbook.files import DATA
from torchbook.inputs.images import open_image
from torchbook.inputs.model_spec import InputError, call_spec

if TYPE_CHECKING:
    from torch import Tensor, nn


def digits() -> tuple["Tensor", "Tensor"]:
    """1,797 real handwritten digits: images (N, 1, 8, 8) in [0, 1], and labels (N,)."""
    import numpy as np
    import torch

    rows = torch.from_numpy(np.loadtxt(DATA / "digits.csv", delimiter=",", dtype=np.int64))
    return rows[:, :64].reshape(-1, 1, 8, 8) / 16, rows[:, 64]


def load_image(path: str = "", longest_side: int | None = None) -> "Tensor":
    """An image as a viewer shows it, (3, H, W) in [0, 1]; the book's cat if `path` is empty."""
    import numpy as np
    import torch
    from PIL import Image

    image = open_image(Path(path).expanduser() if path else DATA / "cat.png")
    if longest_side:
        image.thumbnail((longest_side, longest_side), Image.Resampling.LANCZOS)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 255


def load_model(spec: str) -> tuple["nn.Module", tuple[Any, ...]]:
    """The reader's MODEL: the model in eval mode, and its first example as arguments.

    A model with lazy layers has been run once, which gives them their weights.
    """
    import inspect

    import torch

    model, (example, *_) = call_spec(spec)
    if isinstance(example, dict):
        try:
            bound = inspect.signature(model.forward).bind(**example)
        except TypeError as error:
            raise InputError(f"The example does not fit the model's forward: {error}") from None
        parameters = list(bound.signature.parameters)
        count = max((parameters.index(name) + 1 for name in bound.arguments), default=0)
        bound.apply_defaults()
        if set(bound.kwargs) & set(example):
            raise InputError("Pages pass arguments by position, and this forward takes keywords.")
        example = bound.args[:count]
    arguments = example if isinstance(example, tuple) else (example,)
    model.eval()
    if any(map(torch.nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        with torch.no_grad():
            model(*arguments)
    return model, arguments


def output_folder(output_dir: str = "", name: str = "run") -> Path:
    """An empty folder: `output_dir/name`, numbered if that is taken, or else a temporary one."""
    if not output_dir:
        scratch = tempfile.mkdtemp(prefix="torchbook-")
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        return Path(scratch)
    parent, count = Path(output_dir).expanduser().resolve(), 1
    while True:
        folder = parent / (name if count == 1 else f"{name}-{count}")
        try:
            parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot write in {parent}: {error.strerror}.") from None
        try:
            folder.mkdir()
        except FileExistsError:
            count += 1
        else:
            return folder
