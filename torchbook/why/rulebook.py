"""Read rules/*.toml into the plain form that both interpreters run: facts.py and the site's.

docs/matching.md describes the format.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import rtoml

from torchbook.why.letters import squeeze

_PIECE = re.compile(r"\{\{(\w+)\}\}")
_ACTIONS = {"replace", "keep", "rows", "words"}

_TABLES: dict[str, dict[str, Any]] = {}
for _file in sorted(Path(__file__).with_name("rules").glob("*.toml")):
    for _name, _table in rtoml.loads(_file.read_text("utf-8")).items():
        if twice := _table.keys() & _TABLES.setdefault(_name, {}).keys():
            raise ValueError(f"{_file} defines {', '.join(twice)} a second time")
        _TABLES[_name] |= _table


def expanded(source: str) -> str:
    """A regular expression with the [patterns] that it names in double braces put in."""
    return _PIECE.sub(lambda piece: _grouped(_TABLES["patterns"][piece[1]]), source)


def _grouped(source: str) -> str:
    """A pattern of several lines may have spaces and comments."""
    return f"(?x:{expanded(source)}\n)" if "\n" in source else f"(?-x:{expanded(source)})"


class Pattern:
    """Compiled when it is first used, as one answer needs few of them."""

    def __init__(self, source: str) -> None:
        self._source = source

    @cached_property
    def compiled(self) -> re.Pattern[str]:
        source = _grouped(self._source) if "\n" in self._source else expanded(self._source)
        return re.compile(source, re.MULTILINE)


class Step(NamedTuple):
    action: str
    patterns: list[Pattern]
    template: str


class Condition(NamedTuple):
    left: str
    operator: str
    right: str


class Case(NamedTuple):
    """If the conditions hold, its value is that of `operand` or else `says`, after the steps."""

    conditions: list[Condition]
    operand: str | None
    says: str
    steps: list[Step]


def condition(text: str) -> Condition:
    match text.split():
        case [name]:
            return Condition(name, "is", "1")
        case ["not", name]:
            return Condition(name, "is", "0")
        case [left, "<" | "<=" | "==" | "in" as operator, right]:
            return Condition(left, operator, right)
    raise ValueError(f"{text!r} is not a condition")


def _step(entry: dict[str, Any]) -> Step:
    (action,) = _ACTIONS & entry.keys()
    sources = entry[action] if action == "rows" else [entry[action]]
    if action == "words":
        words = "|".join(squeeze(word).decode() for word in entry[action])
        action, sources = "keep", [r"\A" * entry.get("at_start", False) + f"(?:{words})"]
    return Step(action, list(map(Pattern, sources)), entry.get("by", entry.get("as", "")))


def _steps(entries: str | Sequence[dict[str, Any]]) -> list[Step]:
    return list(map(_step, _TABLES["steps"][entries] if isinstance(entries, str) else entries))


def _case(entry: dict[str, Any]) -> Case:
    operand = None if "says" in entry else entry.get("from", entry.get("is", "1"))
    steps = _steps([entry] if _ACTIONS & entry.keys() else entry.get("steps", []))
    return Case(list(map(condition, entry.get("if", []))), operand, entry.get("says", ""), steps)


DEFINITIONS = {name: [_case(entry)] for name, entry in _TABLES["texts"].items()}
DEFINITIONS |= {name: list(map(_case, cases)) for name, cases in _TABLES["facts"].items()}
ORDERS: dict[str, list[str]] = _TABLES["orders"]
READINGS: dict[str, list[str]] = _TABLES["readings"]

_WIDE, _NARROW = (_TABLES["cleaning"].pop(name) for name in ("wide", "narrow"))
TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
TO_ASCII |= {ord(wide): ord(narrow) for wide, narrow in zip(_WIDE, _NARROW, strict=True)}
WIDE_RUN = re.compile(f"[\uff01-\uff5e{_WIDE}]+")
CLEANING = {name: _steps(entries) for name, entries in _TABLES["cleaning"].items()}
