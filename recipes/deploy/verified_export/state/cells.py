"""Every place where a model can keep something between calls, and what it holds just now."""

import array
import contextlib
import functools
import hashlib
import inspect
import io
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...compare_models import digest_of, storage_of
from .ownership import is_own_code, is_users_code

MISSING: Any = object()
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic, torch.dtype, torch.device)
_COPIED_ELEMENTS = 2**18
"""A larger tensor, and any parameter, is never read here: the watcher sees who writes to it."""
_LISTED_ITEMS = 256
_TABLES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_", "_state_dict_", "_load_state_dict_")
_LINKS = {
    MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_PYTHONS_HOLDERS = ("types", "argparse", "collections", "functools", "queue", "_thread")


class Step(NamedTuple):
    kind: Literal["attribute", "item", "global", "closure", "default", "link"]
    key: Any


Path = tuple[Step, ...]
_Member = tuple[Step, Any, Any]
"""A step, and the object and the key under which its value is really stored."""


def read(home: Any, key: Any) -> Any:
    try:
        if isinstance(home, dict):
            return dict.get(home, key, MISSING)
        if isinstance(home, type):
            return vars(home).get(key, MISSING)
        return home[key] if isinstance(key, int) else getattr(home, key)
    except (AttributeError, IndexError, ValueError):
        return MISSING


def write(home: Any, key: Any, value: Any) -> None:
    if read(home, key) is value or (isinstance(key, int) and not isinstance(home, dict)):
        return
    if isinstance(home, dict):
        home.pop(key) if value is MISSING else home.__setitem__(key, value)
    elif isinstance(home, type | CellType):
        delattr(home, key) if value is MISSING else setattr(home, key, value)
    else:
        object.__delattr__(home, key) if value is MISSING else object.__setattr__(home, key, value)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def _of_function(function: FunctionType) -> Iterator[_Member]:
    code, scope = function.__code__, function.__globals__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield Step("closure", name), cell, "cell_contents"
    if not is_own_code(code.co_filename):
        return
    defaults = function.__defaults__ or ()
    names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
    yield from ((Step("default", name), defaults, index) for index, name in enumerate(names))
    for name in function.__kwdefaults__ or ():
        yield Step("default", name), function.__kwdefaults__, name
    is_users = is_users_code(code.co_filename)
    for name in dict.fromkeys(name for one in codes_in(code) for name in one.co_names):
        # A library's function leads on to the whole library, so only its own file is followed.
        value = scope.get(name)
        if (
            is_users
            or not callable(value)
            or inspect.getmodule(value) is inspect.getmodule(function)
        ):
            yield Step("global", name), scope, name


def _file_of(kind: Any) -> str:
    module = kind if isinstance(kind, ModuleType) else sys.modules.get(kind.__module__)
    is_pythons = module and module.__name__.partition(".")[0] in sys.stdlib_module_names
    return "<frozen>" if is_pythons else getattr(module, "__file__", None) or "<stdin>"


def _of_class(kind: type) -> Iterator[_Member]:
    is_users = is_users_code(_file_of(kind))
    for name, value in vars(kind).items():
        is_run = name in ("forward", "__call__") or (is_users and isinstance(value, FunctionType))
        is_followed = is_users or not hasattr(value, "__get__")
        if is_run or (is_followed and not name.startswith(("__", "_abc_"))):
            yield Step("attribute", name), kind, name
    yield from ((Step("link", base), (base,), 0) for base in kind.__bases__)


def _is_table_of_plain(value: Any) -> bool:
    if not isinstance(value, dict | list | tuple | deque) or len(value) <= _LISTED_ITEMS:
        return False
    return all(
        isinstance(v, _PLAIN) for v in (value.values() if isinstance(value, dict) else value)
    )


def _attributes(value: Any) -> dict[str, Any]:
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def _is_opened(value: Any) -> bool:
    """Python's own objects, such as loggers and files, hold nothing of the model's."""
    kind = type(value)
    return _file_of(kind) != "<frozen>" or kind.__module__ in _PYTHONS_HOLDERS


def members(value: Any) -> Iterator[_Member]:
    if isinstance(value, (*_PLAIN, Tensor, np.ndarray, *GENERATORS)):
        return
    if isinstance(value, type):
        yield from _of_class(value) if is_own_code(_file_of(value)) else ()
        return
    if isinstance(value, ModuleType):
        names = vars(value) if hasattr(value, "__file__") and is_users_code(_file_of(value)) else ()
        yield from ((Step("global", n), vars(value), n) for n in names if not n.startswith("__"))
        return
    if isinstance(value, dict | list | tuple | deque) and not _is_table_of_plain(value):
        keys = dict.keys(value) if isinstance(value, dict) else range(len(value))
        fields = getattr(type(value), "_fields", None)
        for key in keys:
            yield Step("attribute", fields[key]) if fields else Step("item", key), value, key
    if type(value) in (dict, list, tuple):
        return
    if isinstance(value, FunctionType):
        yield from _of_function(value)
    for name in _LINKS.get(type(value), ()):
        yield Step("link", name), (getattr(value, name),), 0
    if isinstance(value, torch.jit.ScriptModule):
        held = dict(value.named_buffers()) | dict(value.named_parameters())
        yield from ((Step("attribute", name), held, name) for name in held)
    elif isinstance(value, FunctionType) or _is_opened(value):
        for name, member in (attributes := _attributes(value)).items():
            if name in _TABLES and isinstance(value, nn.Module):
                yield from ((Step("attribute", key), member, key) for key in member)
            elif name.startswith(_HOOKS) and isinstance(value, nn.Module):
                # By position, since each registration draws a new key.
                yield from ((Step("link", (name, n)), member, key) for n, key in enumerate(member))
            else:
                yield Step("attribute", name), attributes, name
        for kind in type(value).__mro__:
            if "__slots__" in vars(kind):
                slots = (n for n, one in vars(kind).items() if inspect.ismemberdescriptor(one))
                yield from ((Step("attribute", name), value, name) for name in slots)
        yield Step("link", type(value)), (type(value),), 0


def _is_copied(tensor: Tensor) -> bool:
    return not isinstance(tensor, nn.Parameter) and tensor.numel() <= _COPIED_ELEMENTS


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_generator(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def is_iterator(value: Any) -> bool:
    """One whose position cannot be seen. An iterator class of the user's has attributes."""
    is_one = isinstance(value, Iterator) and not isinstance(value, io.IOBase)
    return is_one and not isinstance(getattr(type(value), "__next__", None), FunctionType)


def mark(value: Any, is_untouched: Callable[[Tensor], bool] = lambda tensor: False) -> Any:
    """Something that is equal for two values if they hold the same, leaving their members aside."""
    if isinstance(value, _PLAIN):
        return value if isinstance(value, str | bytes) else repr(value)
    if isinstance(value, Tensor):
        if not storage_of(value):
            return None
        is_unread = not _is_copied(value) and is_untouched(value)
        return value.shape, value.dtype, value.data_ptr() if is_unread else digest_of(value)
    if isinstance(value, np.ndarray):
        return value.shape, hashlib.sha1(value.tobytes()).digest()
    if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
        state = _generator_state(value)
        return mark(state) if isinstance(state, Tensor) else repr(state)
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, bytearray | array.array):
        return bytes(value)
    if _is_table_of_plain(value):
        return list(value.items() if isinstance(value, dict) else value)
    return value.__code__ if isinstance(value, FunctionType) else type(value)


@dataclass(frozen=True, eq=False)
class Cell:
    path: Path
    holder: Any
    """The object of which it is a member."""
    home: Any
    key: Any
    value: Any
    mark: Any


def cells_of(
    model: nn.Module, is_untouched: Callable[[Tensor], bool] = lambda tensor: True
) -> dict[Path, Cell]:
    """All that `model` can reach, each under its shortest path."""
    cells: dict[Path, Cell] = {}
    opened, stored = {id(model)}, set[tuple[int, Any]]()
    waiting: deque[tuple[Path, Any]] = deque([((), model)])
    while waiting:
        above, holder = waiting.popleft()
        for step, home, key in list(members(holder)):
            if step.kind in ("global", "closure"):  # several functions may share one
                if (id(home), key) in stored:
                    continue
                stored.add((id(home), key))
            value, path = read(home, key), (*above, step)
            cells[path] = Cell(path, holder, home, key, value, mark(value, is_untouched))
            if id(value) not in opened and value is not MISSING:
                opened.add(id(value))
                waiting.append((path, value))
    return cells


def _refill(container: Any, saved: list[Any]) -> None:
    is_dict = isinstance(container, dict)
    now = [x for pair in dict.items(container) for x in pair] if is_dict else list(container)
    if len(now) == len(saved) and all(a is b for a, b in zip(now, saved, strict=True)):
        return
    container.clear()
    if is_dict:
        for key, value in zip(saved[::2], saved[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(saved)


def _put_back(tensor: Tensor, view: Tensor, copy: Tensor | None) -> None:
    if (tensor.data_ptr(), tensor.shape) != (view.data_ptr(), view.shape):
        tensor.data = view
    if copy is not None and digest_of(view) != digest_of(copy):
        with torch.inference_mode(view.is_inference()):
            view.copy_(copy)


def _drop_new_attributes(kind: type, names: set[str]) -> None:
    for name in [name for name in vars(kind) if name not in names and not name.startswith("__")]:
        delattr(kind, name)


def _undoings(value: Any) -> Iterator[Callable[[], object]]:
    """What would give `value` its present contents again."""
    if isinstance(value, Tensor):
        if storage_of(value) and not value.is_quantized:
            copy = value.detach().clone() if _is_copied(value) else None
            yield functools.partial(_put_back, value, value.data, copy)
    elif isinstance(value, np.ndarray):
        yield from [functools.partial(np.copyto, value, value.copy())] * value.flags.writeable
    elif isinstance(value, bytearray | array.array):
        yield functools.partial(value.__setitem__, slice(None), value[:])
    elif isinstance(value, GENERATORS):
        with contextlib.suppress(NotImplementedError):
            yield functools.partial(_set_generator, value, _generator_state(value))
    elif isinstance(value, type):
        if is_users_code(_file_of(value)):
            yield functools.partial(_drop_new_attributes, value, set(vars(value)))
    elif not isinstance(value, (*_PLAIN, ModuleType, torch.jit.ScriptModule)):
        attributes = _attributes(value) if callable(value) or _is_opened(value) else {}
        names = [name for name in attributes if name.startswith((*_TABLES, *_HOOKS))]
        tables = [attributes[name] for name in names] if isinstance(value, nn.Module) else []
        for one in (value, attributes, *tables):
            if isinstance(one, dict):
                yield functools.partial(_refill, one, [x for pair in dict.items(one) for x in pair])
            elif isinstance(one, list | deque | set):
                yield functools.partial(_refill, one, list(one))


class Snapshot:
    """What `model` holds now, with the means to put it back. Weights are not copied."""

    def __init__(self, model: nn.Module) -> None:
        self.cells = cells_of(model)
        self._by_home = {(id(cell.home), cell.key): cell for cell in self.cells.values()}
        held = {id(cell.value): cell.value for cell in self.cells.values()} | {id(model): model}
        self._undoings = {key: list(_undoings(value)) for key, value in held.items()}

    def changes(self, now: dict[Path, Cell]) -> dict[Path, Any]:
        """The marks of the cells that are not as they were. One may have moved to another path."""
        homes = {(id(cell.home), cell.key) for cell in now.values()}
        changes = {}
        for path, cell in self.cells.items():
            is_gone = path not in now and (id(cell.home), cell.key) not in homes
            if is_gone and path[-1].kind in ("attribute", "item"):
                changes[path] = MISSING
        for path, cell in now.items():
            old = self._by_home.get((id(cell.home), cell.key)) or self.cells.get(path)
            if old and old.value is not cell.value and self._is_old_object(cell):
                changes[path] = id(cell.value)
            elif old.mark != cell.mark if old else cell.value is not MISSING:
                changes[path] = cell.mark
        return changes

    def _is_old_object(self, cell: Cell) -> bool:
        """Its mark is only its type, and its members are listed elsewhere."""
        return cell.mark is type(cell.value) and id(cell.value) in self._undoings

    def restore(self, under: Path = ()) -> None:
        """Put back everything, or only what lies `under` one path."""
        cells = [cell for path, cell in self.cells.items() if path[: len(under)] == under]
        for key in {id(cell.value) for cell in cells} if under else self._undoings:
            for undo in self._undoings[key]:
                undo()
        for cell in cells:
            write(cell.home, cell.key, cell.value)

    def remove(self, cell: Cell) -> None:
        """Take away a `cell` that was not there."""
        write(cell.home, cell.key, MISSING)
