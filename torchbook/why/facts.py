"""The interpreter of the rules. It knows nothing of errors, and static/why/facts.js is its twin."""

import operator
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

from torchbook.why.rulebook import DEFINITIONS, Condition, Step

PLACEHOLDER = re.compile(r"\{([a-z_]+)\}")
_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "is": lambda left, right: bool(left) == bool(right),
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "in": lambda left, right: left in right,
}


def filled(template: str, value_of: Callable[[str], str | None]) -> str:
    return PLACEHOLDER.sub(lambda name: value_of(name[1]) or "", template)


def _row(template: str, found: re.Match[str]) -> str:
    return filled(template, found.groupdict().get)


def _take(step: Step, text: str) -> str:
    action, patterns, template = step
    if action == "replace":
        by = (lambda found: _row(template, found)) if "{" in template else template
        return patterns[0].compiled.sub(by, text)
    if action == "keep":
        kept = patterns[0].compiled.search(text)
        return kept[kept.re.groups] if kept else ""
    rows = (found for pattern in patterns for found in pattern.compiled.finditer(text))
    return "\n".join(_row(template, found) for found in sorted(rows, key=lambda one: -one.start()))


def through(steps: Iterable[Step], text: str) -> str:
    for step in steps:
        if text:
            text = _take(step, text)
    return text


@cache
def _reader(operand: str) -> Callable[["Facts"], Any]:
    if operand.isdigit():
        return lambda _: int(operand)
    if operand.startswith("-"):
        return lambda facts: -facts.value(operand[1:])
    return operator.attrgetter(operand)


class Facts:
    """What is given about something, and each definition of the rules, worked out when asked."""

    def __init__(self, **given: Any) -> None:
        vars(self).update(given)

    def __getattr__(self, name: str) -> Any:
        value: Any = ""
        for conditions, operand, says, steps in DEFINITIONS[name]:
            if self.meets(conditions):
                value = self.value(operand) if operand else filled(says, self.value)
                value = through(steps, value)
                break
        vars(self)[name] = value
        return value

    def value(self, operand: str) -> Any:
        return _reader(operand)(self)

    def meets(self, conditions: Iterable[Condition]) -> bool:
        return all(
            _OPERATORS[how](_reader(left)(self), _reader(right)(self))
            for left, how, right in conditions
        )

    def said(self, template: str, groups: Mapping[str, str | None]) -> str:
        """Nothing, unless each name in braces is a group or a definition, and has a value."""
        names = PLACEHOLDER.findall(template)
        values = {n: groups.get(n) or (n in DEFINITIONS and self.value(n)) or "" for n in names}
        return filled(template, values.get) if all(values.values()) else ""
