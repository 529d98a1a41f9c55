"""Turn `-p NAME VALUE` and `-f FILE` into values of the types that a page declares."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from torchbook.errors import UsageError, nearest

MAX_FILE_BYTES = 1_000_000
_TRUTH = {"true": True, "yes": True, "false": False, "no": False}
# What JSON takes as it stands, and YAML refuses or reads as the end of a line.
_JSON_TO_YAML = {code: f"\\u{code:04x}" for code in [*range(0x7F, 0xA0), 0x2028, 0x2029]} | {9: " "}
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list, such as [3, 4]",
}


def _convert(value: Any, default: Any) -> Any:
    """`value` is text or a list of texts; nothing is guessed from it, so `2.10` can stay text."""
    if isinstance(default, list):
        if isinstance(value, str):
            bare = value.strip().strip("[]()")
            value = yaml.load(f"[{bare}]", yaml.BaseLoader)
        if not isinstance(value, list):
            raise ValueError(value)
        return [_convert(item, default[0] if default else "") for item in value]
    if not isinstance(value, str):
        raise ValueError(value)
    if isinstance(default, bool):
        return _TRUTH[value.strip().lower()]
    # JSON escapes an emoji as two halves, which YAML leaves apart.
    return type(default)(value.encode("utf-16", "surrogatepass").decode("utf-16"))


def _is_null(node: yaml.Node) -> bool:
    if isinstance(node, yaml.SequenceNode):
        return any(map(_is_null, node.value))
    return isinstance(node, yaml.ScalarNode) and not node.style and node.value.lower() == "null"


def read_parameter_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        raw = file.read(MAX_FILE_BYTES + 1)
    if len(raw) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is over 1 MB, the limit for a parameter file.")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is neither UTF-8 nor UTF-16 text; save it as UTF-8.") from None
    if text.lstrip().startswith("{"):
        text = text.translate(_JSON_TO_YAML)
    try:
        root = yaml.compose(text, yaml.BaseLoader)
        values = root and yaml.BaseLoader("").construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}, line {line}, is not YAML or JSON: {error.problem}.") from None
    except yaml.YAMLError:
        raise UsageError(f"{path} holds control characters, so it is not YAML or JSON.") from None
    if root is None:
        return {}
    if not isinstance(values, dict):
        raise UsageError(f"{path} must hold `name: value` lines or one JSON object.")
    counts = Counter(key.value for key, _ in root.value)
    for key, value in root.value:
        if counts[key.value] > 1:
            raise UsageError(f"{path} sets {key.value!r} more than once.")
        if _is_null(value):
            raise UsageError(
                f"{path} gives {key.value!r} a null, which no parameter takes. "
                "Leave it out to keep the default, or put it in quotes if it is text."
            )
    return values


def typed_parameters(
    given: Iterable[tuple[str, Any]], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    valid = "Parameters and their defaults: " + ", ".join(f"{k}={v!r}" for k, v in defaults.items())
    values = {}
    for name, value in given:
        if name not in defaults:
            hint = "".join(f" Did you mean {n!r}?" for n in nearest(name, defaults)[:1])
            raise UsageError(f"this page has no parameter {name!r}.{hint}\n{valid}")
        try:
            values[name] = _convert(value, defaults[name])
        except (ValueError, KeyError, yaml.YAMLError):
            kind = _KINDS[type(defaults[name])]
            raise UsageError(f"{name} must be {kind}, not {value!r}.\n{valid}") from None
    return values
