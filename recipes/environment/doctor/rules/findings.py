"""A finding: its cause's id, how bad it is, what was seen, the fix and the page to read."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping


def finding(id: str, severity: str, topic: str, message: str, fix: str) -> dict[str, str]:
    return {"id": id, "severity": severity, "message": message, "fix": fix, "topic": topic}


def brief(failure: Mapping[str, str]) -> str:
    return textwrap.shorten(failure["text"], 400, placeholder=" ...")
