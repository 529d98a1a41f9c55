"""Validate parameters inside the page, so that plain papermill is as safe as `torchbook run`."""

import ast
import inspect
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torchbook.errors import UsageError, nearest
from torchbook.inputs import places
from torchbook.inputs.example_data import split_columns
from torchbook.inputs.model_spec import is_model_spec, is_pretrained, split_spec


class ParameterError(UsageError):
    pass


@dataclass(frozen=True)
class Rule:
    description: str
    accepts: Callable[[Any], bool]
    locate: Callable[[Any], Any] = lambda value: value
    """For a value that names a file: that value with the file's real place, or an OSError."""
    is_input: bool = False
    """Whether it names a model or a file of the reader's, which the page may fail on."""


def _range(low: float | None, high: float | None) -> str:
    if low is None:
        return "" if high is None else f" up to {high}"
    return f" from {low}" + (" up" if high is None else f" to {high}")


def _within(value: float, low: float | None, high: float | None) -> bool:
    return (low is None or value >= low) and (high is None or value <= high)


def integer(low: int | None = None, high: int | None = None) -> Rule:
    return Rule(
        f"a whole number{_range(low, high)}", lambda v: type(v) is int and _within(v, low, high)
    )


def number(low: float | None = None, high: float | None = None) -> Rule:
    return Rule(
        f"a number{_range(low, high)}",
        lambda v: type(v) in (int, float) and math.isfinite(v) and _within(v, low, high),
    )


def flag() -> Rule:
    return Rule("True or False", lambda v: type(v) is bool)


def text() -> Rule:
    return Rule("text", lambda v: type(v) is str)


def choice(*options: str | int) -> Rule:
    return Rule(
        "one of " + ", ".join(map(repr, options)),
        lambda v: any(type(v) is type(option) and v == option for option in options),
    )


def list_of(item: Rule, length: int | None = None) -> Rule:
    """A list with `length` items, or with at least one."""
    return Rule(
        f"a list of {length or 'one or more'}, each {item.description}",
        lambda v: (
            type(v) is list and len(v) == (length or len(v) or 1) and all(map(item.accepts, v))
        ),
    )


def _optional_path(
    description: str, locate: Callable[[str], str], accepts: Callable[[str], object] = bool
) -> Rule:
    def check(value: Any) -> bool:
        try:
            return type(value) is str and (value == "" or bool(accepts(value)))
        except (OSError, UsageError):
            return False

    description += ', or "" for the page\'s own'
    return Rule(description, check, lambda v: v and locate(v), is_input=True)


def _found(path: str, exists: Callable[[Path], bool] = Path.is_file) -> str:
    if found := places.find(path, exists):
        return found
    raise FileNotFoundError(f"Looked for {' and '.join(map(str, places.candidates(path)))}.")


def _found_model(spec: str) -> str:
    if spec.startswith("hf:"):  # a folder, or else a name on the hub
        return f"hf:{spec[3:] and (places.find(spec[3:], Path.is_dir) or spec[3:])}"
    if is_pretrained(spec):
        return spec
    file, _, function = spec.rpartition(":")
    return f"{_found(file)}:{function}"


def _is_model(spec: str) -> bool:
    return is_pretrained(spec) or bool(split_spec(spec))


def file() -> Rule:
    return _optional_path("an existing file", _found)


def folder() -> Rule:
    """For `output_dir`: it need not exist yet."""
    rule = _optional_path("a folder", str, lambda v: not Path(v).expanduser().is_file())
    return replace(rule, is_input=False)


def existing_folder() -> Rule:
    return _optional_path("an existing folder", lambda v: _found(v, Path.is_dir))


def file_or_folder() -> Rule:
    return _optional_path("an existing file or folder", lambda v: _found(v, Path.exists))


def model() -> Rule:
    return _optional_path(
        "FILE.py:FUNC of an existing file, hf:OWNER/NAME, hf:FOLDER or timm:NAME",
        _found_model,
        _is_model,
    )


def _found_data(value: str) -> Any:
    file = split_columns(value)[0]
    return _found(file, Path.exists) + value.removeprefix(file)


def model_or_path() -> Rule:
    """For DATA, and for a model that may also be an ONNX file."""
    return _optional_path(
        "an existing file or folder, FILE.py:FUNC, or a model's name",
        lambda v: _found_model(v) if is_model_spec(v) else _found_data(v),
        lambda v: not is_model_spec(v) or _is_model(v),
    )


def device() -> Rule:
    import torch

    names = ["cpu"]
    if torch.cuda.is_available():
        names += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    return Rule(f"a device of this machine ({', '.join(names)})", lambda v: v in names)


def _assigned_for_the_page(source: str) -> list[str]:
    """What a cell of parameters assigns, without the names that only help to compute others."""
    try:
        names = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)]
    except SyntaxError:  # a magic
        return re.findall(r"^(\w+) *=", source, re.MULTILINE)
    helpers = {node.id for node in names if isinstance(node.ctx, ast.Load)}
    return [n.id for n in names if n.id not in helpers and not n.id.startswith("PAPERMILL_")]


def _papermill_hint(value: Any, rule: Rule) -> str:
    """papermill's -p guesses a type from the text, and often another than was meant."""
    if isinstance(value, str) and (value.lower() in ("true", "false") or value.startswith("[")):
        return " It arrived as text: with papermill, pass it as -y 'NAME: VALUE'."
    if type(value) in (int, float, bool) and rule.accepts(str(value)):
        return " With papermill, pass text as -r NAME VALUE."
    return ""


def _problem(name: str, rule: Rule, namespace: dict[str, Any]) -> str | None:
    if name not in namespace:
        return f"{name} is not set: give it a value in the parameters cell, and run that cell."
    value = namespace[name]
    is_literal = isinstance(value, str | int | float | list | tuple | None)
    shown = repr(value) if is_literal else f"a value of type {type(value).__name__}"
    refusal = f"{name} must be {rule.description}, not {shown}."
    if not rule.accepts(value):
        return refusal + _papermill_hint(value, rule)
    try:
        namespace[name] = rule.locate(value)
    except OSError as error:
        return f"{refusal} {error}"
    if namespace[name] != value:
        print(f"{name} is {namespace[name]}")
    return None


def _check(rules: Mapping[str, Rule], namespace: dict[str, Any], source: str) -> None:
    problems = []
    for name in _assigned_for_the_page(source):
        if name not in rules:
            hint = "".join(f" Did you mean {n!r}?" for n in nearest(name, rules)[:1])
            problems.append(f"This page has no parameter {name!r}.{hint}")
    problems += filter(None, (_problem(name, rule, namespace) for name, rule in rules.items()))
    if problems:
        raise ParameterError(f"{' '.join(problems)} The parameters are: {', '.join(rules)}.")


def check_parameters(**rules: Rule) -> None:
    """Stop the page unless each named variable meets its rule and no other was set as a parameter.

    A variable that names a file outside the current folder is given the file's full path.
    In a kernel, the check is repeated whenever the parameters have been set again.
    """
    namespace = inspect.stack(0)[1].frame.f_globals
    check = partial(_check, rules, namespace)
    if "get_ipython" not in namespace:
        return check("")
    from torchbook.page.session import session_of

    files = [name for name, rule in rules.items() if rule.is_input]
    return session_of(namespace["get_ipython"]()).adopt(list(rules), files, check)
