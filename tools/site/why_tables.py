"""The store of causes and the rules of `torchbook.why`, for static/why to interpret."""

import re
from typing import Any

from tools.site.regex import to_javascript
from torchbook.why import (
    excerpts,
    guesses,
    haystack,
    layout,
    letters,
    matches,
    paste,
    rulebook,
    signature,
)
from torchbook.why.answers import advice, detail_pattern, in_general
from torchbook.why.store import Cause, Situation, causes

_MODULES = (excerpts, guesses, haystack, layout, letters, matches, paste, rulebook, signature)


def for_json(value: Any) -> Any:
    """Bytes become a string with one character for each, and a pattern becomes {$regex: ...}."""
    match value:
        case rulebook.Pattern():
            return for_json(value.compiled)
        case re.Pattern():
            return {"$regex": to_javascript(value)}
        case bytes():
            return value.decode("latin-1")
        case dict():
            return {key: for_json(one) for key, one in value.items()}
        case list() | tuple():
            return [for_json(one) for one in value]
        case set():
            return sorted(value)
    return value


def constants(module: Any) -> dict[str, Any]:
    return {name.lstrip("_"): value for name, value in vars(module).items() if name.isupper()}


def _signature(text: str) -> dict[str, Any]:
    parsed = signature.Signature.parse(text)
    return parsed._asdict() | {
        "spellings": list(map(re.compile, parsed.spellings)),
        "cuts": parsed.cuts(),
    }


def _situation(one: Situation) -> dict[str, Any]:
    sign, unless = (re.compile(rulebook.expanded(p)) if p else None for p in (one.sign, one.unless))
    return {
        "advice": advice(one),
        "sign": sign,
        "unless": unless,
        "only": one.only,
        "within": one.within,
    }


def _cause(cause: Cause) -> dict[str, Any]:
    fields = cause._asdict()
    signatures = [(text, kind == "weak") for kind in ("match", "weak") for text in fields.pop(kind)]
    return fields | {
        "signatures": [(_signature(text), is_weak) for text, is_weak in signatures],
        "details": [{"pattern": detail_pattern(one), "says": one.says} for one in cause.details],
        "situations": list(map(_situation, cause.situations)),
        "heading": cause.heading,
        "how_known": layout.how_known(cause),
        "fixes": in_general(cause).fixes,
    }


def why_tables() -> Any:
    tables = {module.__name__.rpartition(".")[2]: constants(module) for module in _MODULES}
    del tables["rulebook"]["TABLES"], tables["paste"]["CLEANING"]
    tables["rulebook"]["TO_ASCII"] = {chr(a): chr(b) for a, b in rulebook.TO_ASCII.items()}
    lower_case = (c for c in map(chr, range(2**16)) if c == c.lower())
    tables["letters"]["FOLDS"] = {c: c.casefold() for c in lower_case if c != c.casefold()}
    tables["letters"]["KEPT"] = [
        bytes([byte]).translate(letters.LOOKALIKES, letters.NOT_ALPHANUMERIC) for byte in range(256)
    ]
    return for_json(tables | {"causes": list(map(_cause, causes().values()))})
