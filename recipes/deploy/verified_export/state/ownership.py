"""Whose code a file is: the user's, a library's, or that of torch, Python and the export."""

import inspect
from functools import cache
from pathlib import Path

from ...compare_models import Eager, Place, in_model_code

_OURS = (Path(__file__).parents[1], Path(inspect.getfile(Eager)).parent)


@cache
def is_own_code(file: str) -> bool:
    """Whether `file` may be a model's: the user's or a library's."""
    is_ours = any(Path(file).is_relative_to(folder) for folder in _OURS)
    return file == "<string>" or (in_model_code(file) and not is_ours)


@cache
def is_users_code(file: str) -> bool:
    return file == "<string>" or (is_own_code(file) and Place("", (file, 0)).is_users)
