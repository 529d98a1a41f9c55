"""MODEL: how users hand over a model, as `FILE.py:FUNC` or by name, and its dynamic axes."""

import contextlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torchbook.errors import UsageError
from torchbook.files import DATA
from torchbook.inputs.own_code import last_own_line
from torchbook.inputs.places import working_folders
from torchbook.inputs.reloading import UserModules

_USER_MODULES = UserModules()


class InputError(UsageError):
    """A file of the user's cannot be used."""


def is_pretrained(spec: str) -> bool:
    return spec.startswith(("hf:", "timm:"))


def is_model_spec(spec: str) -> bool:
    """Whether `spec` is meant as a MODEL, and not as the name of an ONNX file."""
    return is_pretrained(spec) or bool(re.search(r"\.py(:\w*)?$", spec))


def is_example(value: Any) -> bool:
    import torch

    return isinstance(value, torch.Tensor | tuple | list | Mapping)


def split_spec(spec: str) -> tuple[Path, str]:
    file, _, function = spec.rpartition(":")
    if not file.endswith(".py") or not function.isidentifier():
        raise InputError(f"{spec!r} is not of the form FILE.py:FUNC, such as net.py:build.")
    return Path(file).expanduser(), function


def dynamic_axes(words: Iterable[str]) -> dict[str, dict[int, str]]:
    """Read `INPUT:AXIS=NAME,...` words. Without a name, axis 0 is `batch` and any other its own."""
    inputs: dict[str, dict[int, str]] = {}
    for word in filter(None, words):
        name, _, listed = word.partition(":")
        for one in listed.split(","):
            match = re.fullmatch(r"\s*(-?\d+)\s*(?:=\s*(\w+)\s*)?", one)
            if not name or match is None:
                raise InputError(
                    f"dynamic axes are INPUT:AXIS=NAME, as in x:0=batch, not {word!r}."
                )
            label = match[2] or (
                "batch" if match[1] == "0" else re.sub(r"\W", "_", f"size_{name}_{match[1]}")
            )
            if inputs.setdefault(name, {}).setdefault(int(match[1]), label) != label:
                raise InputError(f"axis {match[1]} of {name} is given two names.")
    return inputs


def _script(spec: str) -> Path:
    return split_spec(spec)[0].resolve()


def _in_its_folder(folders: list[Path], action: Callable[[], Any]) -> Any:
    if not folders:
        return action()
    try:
        with contextlib.chdir(folders[0]):
            return action()
    except FileNotFoundError as error:
        if not (others := [one for one in folders[1:] if (one / str(error.filename)).exists()]):
            raise
    return _in_its_folder(others, action)


def _as_a_script(path: Path, action: Callable[[], Any], can_repeat: bool = True) -> Any:
    """A script may parse its command line and open files, when it is imported or called."""
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        return _in_its_folder(working_folders(path)[: None if can_repeat else 1], action)
    except (Exception, SystemExit) as error:
        raise _blamed(error, path) from error
    finally:
        sys.argv = arguments


def _blamed(error: BaseException, script: Path) -> InputError:
    """The error, with the last line of the user's files that it passed through."""
    where = script.name
    if frame := last_own_line(error):
        file = Path(frame.filename)
        name = file.relative_to(script.parent) if file.is_relative_to(script.parent) else file
        where = f"{name.as_posix()}, line {frame.lineno},"
    return InputError(f"{where} raised {type(error).__name__}: {error}")


def load_function(spec: str) -> Callable[..., Any]:
    """Import FILE, with its folder on the path, and return FUNC."""
    path, function = _script(spec), split_spec(spec)[1]
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    with _USER_MODULES.current(path.parent):
        free = path.stem.isidentifier() and path.stem not in sys.modules
        name = path.stem if free else "_user_model"
        module_spec = importlib.util.spec_from_file_location(name, path)
        assert module_spec and module_spec.loader, "a .py file has a loader"
        module = sys.modules[name] = importlib.util.module_from_spec(module_spec)
        _as_a_script(path, partial(module_spec.loader.exec_module, module))
    if not callable(found := getattr(module, function, None)):
        raise InputError(f"{path.name} defines no function {function!r}.")
    return found  # type: ignore[no-any-return]


def call_function(spec: str) -> Any:
    return _as_a_script(_script(spec), load_function(spec))


def each_from(spec: str, values: Iterable[Any]) -> Iterator[Any]:
    """The `values` that FUNC returned. If that is a generator, the user's code runs only now."""
    script, end = _script(spec), object()
    step = partial(next, _as_a_script(script, partial(iter, values)), end)
    while (value := _as_a_script(script, step, can_repeat=False)) is not end:
        yield value


def load_pretrained(
    spec: str,
    dtype: str = "float32",
    progress: Callable[[str], object] | None = None,
    sentence_embedding: bool = True,
) -> Any:
    """Any MODEL as a `Pretrained`. A model by name gets examples from the book's own data."""
    import torch
    from PIL import Image
    from scipy.io import wavfile

    from torchbook.recipes.deploy import pretrained_models

    if not is_pretrained(spec):
        return pretrained_models.Pretrained(*call_spec(spec))
    with Image.open(DATA / "cat.png") as cat:
        # Nearly square, as some processors scale the shorter side up to 800 pixels.
        photos = [cat.crop((60, 0, 390, 300)), cat.crop((110, 30, 350, 270))]
    recordings = [wavfile.read(DATA / f"speech_{name}.wav") for name in ("short", "long")]
    sounds = [(samples / 2**15, rate) for rate, samples in recordings]
    try:
        options = {"dtype": getattr(torch, dtype), "progress": progress}
        options["sentence_embedding"] = sentence_embedding
        return pretrained_models.load_pretrained(spec, photos=photos, sounds=sounds, **options)
    except (OSError, ValueError, ImportError) as error:
        raise InputError(str(error)) from error


def _fault_of(result: Any) -> str:
    import torch

    def kind(value: Any) -> str:
        return f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")

    match result:
        case [torch.nn.Module()] | torch.nn.Module():
            return "it returned the model without an example"
        case [torch.nn.Module(), *examples]:
            number, bad = next((n, e) for n, e in enumerate(examples, 1) if not is_example(e))
            advice = ", which torch.as_tensor converts" * hasattr(bad, "__array__")
            return f"example {number} is of type {kind(bad)}{advice}"
        case [first, *_]:
            return f"its first value is of type {kind(first)}, and no torch.nn.Module"
    return f"it returned a value of type {kind(result)}"


def call_spec(spec: str) -> tuple[Any, list[Any]]:
    """The model and its examples."""
    import torch

    if is_pretrained(spec):
        pretrained = load_pretrained(spec)
        return pretrained.model, pretrained.examples
    match result := call_function(spec):
        case [torch.nn.Module() as model, *examples] if examples and all(map(is_example, examples)):
            return model, examples
    function = split_spec(spec)[1]
    raise InputError(
        f"{function}() must return (model, example), where the example is a tensor, a tuple of "
        f"arguments or a dict of keyword arguments; {_fault_of(result)}."
    )
