"""Rewrite a Python regular expression for JavaScript, so that both match the same text.

The two differ in what \\w, \\d, \\s, \\b, the dot and the anchors mean, and JavaScript has no
possessive repeats or inline flags. The result needs the flag `u`. Group N is named `_N`, unless it
has a name.
"""

import re
from collections.abc import Iterable, Iterator
from re import _parser  # type: ignore[attr-defined]
from typing import Any

_WORD = r"\p{L}\p{N}_"
_CATEGORIES = {
    "WORD": _WORD,
    "DIGIT": r"\p{Nd}",
    "SPACE": r"\t-\r\x1c-\x20\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000",
}
_ANCHORS = {
    "AT_BEGINNING": "^",
    "AT_BEGINNING_STRING": "^",
    "AT_END_STRING": "$",
    "AT_END": r"(?=\n?$)",
    "AT_BOUNDARY": f"(?:(?<=[{_WORD}])(?![{_WORD}])|(?<![{_WORD}])(?=[{_WORD}]))",
}
_LINE_ANCHORS = _ANCHORS | {"AT_BEGINNING": r"(?<![^\n])", "AT_END": r"(?![^\n])"}

Items = Iterable[tuple[Any, Any]]


def _character(code: int) -> str:
    return chr(code) if chr(code).isalnum() or chr(code) == " " else f"\\u{{{code:x}}}"


def _set(items: Items, flags: int) -> str:
    members, complements, negated = "", [], False
    for kind, value in items:
        if kind.name == "NEGATE":
            negated = True
        elif kind.name == "CATEGORY":
            category = _CATEGORIES[value.name.rpartition("_")[2]]
            if "_NOT_" in value.name:
                complements.append(f"[^{category}]")
            else:
                members += category
        else:
            low, high = value if kind.name == "RANGE" else (value, value)
            members += _character(low) + f"-{_character(high)}" * (high > low)
            if flags & re.IGNORECASE:
                others = (chr(code).swapcase() for code in range(low, high + 1))
                members += "".join(c for c in others if c.isalpha() and len(c) == 1)
    if not complements:
        return f"[{'^' * negated}{members}]"
    choices = "|".join([*complements, f"[{members}]"])
    return f"(?:(?!{choices})[^])" if negated else f"(?:{choices})"


def _never_skipped(items: Items) -> Iterator[int | None]:
    for kind, value in items:
        if kind.name == "SUBPATTERN":
            yield value[0]
        if kind.name in ("SUBPATTERN", "ASSERT"):
            yield from _never_skipped(value[-1])


class _Writer:
    def __init__(self, pattern: re.Pattern[str], tree: Items) -> None:
        self.names = {number: f"_{number}" for number in range(1, pattern.groups + 1)}
        self.names |= {number: name for name, number in pattern.groupindex.items()}
        # JavaScript reads a reference to a skipped group as empty, where Python fails.
        self.never_skipped = set(_never_skipped(tree))
        self.possessives = 0

    def sequence(self, items: Items, flags: int) -> str:
        return "".join(self.item(kind, value, flags) for kind, value in items)

    def item(self, kind: Any, value: Any, flags: int) -> str:
        match kind.name, value:
            case "LITERAL", _:
                return _set([(kind, value)], flags) if flags & re.I else _character(value)
            case "NOT_LITERAL", _:
                return _set([(_parser.NEGATE, None), (_parser.LITERAL, value)], flags)
            case "IN", _:
                return _set(value, flags)
            case "ANY", _:
                return "[^]" if flags & re.DOTALL else r"[^\n]"
            case "AT", _ if value.name in _ANCHORS:
                return (_LINE_ANCHORS if flags & re.MULTILINE else _ANCHORS)[value.name]
            case "BRANCH", (_, choices):
                return f"(?:{'|'.join(self.sequence(one, flags) for one in choices)})"
            case "SUBPATTERN", (number, added, removed, inside):
                opening = f"?<{self.names[number]}>" if number else "?:"
                return f"({opening}{self.sequence(inside, (flags | added) & ~removed)})"
            case "GROUPREF", _ if value in self.never_skipped and not flags & re.IGNORECASE:
                return f"\\k<{self.names[value]}>"
            case "ASSERT" | "ASSERT_NOT", (direction, inside):
                opening = "<" * (direction < 0) + ("=" if kind.name == "ASSERT" else "!")
                return f"(?{opening}{self.sequence(inside, flags)})"
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT", (least, most, inside):
                limit = "" if most == _parser.MAXREPEAT else most
                repeat = f"(?:{self.sequence(inside, flags)}){{{least},{limit}}}"
                if kind.name != "POSSESSIVE_REPEAT":
                    return f"{repeat}?" if kind.name == "MIN_REPEAT" else repeat
                self.possessives += 1  # a lookahead never gives back what it has matched
                return f"(?=(?<$p{self.possessives}>{repeat}))\\k<$p{self.possessives}>"
        raise NotImplementedError(f"{kind.name} {value}")


def to_javascript(pattern: str | re.Pattern[str], flags: int = 0) -> str:
    compiled = re.compile(pattern, flags)
    try:
        if compiled.flags & re.ASCII:
            raise NotImplementedError("the flag ASCII")
        tree = _parser.parse(compiled.pattern, compiled.flags)
        return _Writer(compiled, tree).sequence(tree, compiled.flags)
    except NotImplementedError as error:
        raise ValueError(f"the site cannot run {compiled.pattern!r}: it uses {error}") from None
