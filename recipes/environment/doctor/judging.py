"""Apply every rule to a machine's facts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .probes import PROBES
from .rules import failures, gpu, onnx_runtime, system, toolkit, versions


def judge(facts: Mapping[str, Any]) -> list[dict[str, str]]:
    """Findings, worst first, from the facts that `gather` returned on this or any other machine.

    Each has an "id", a "severity" ("error", "warning" or "info"), a "message", a "fix" and the
    "topic" of the page that explains it. This machine is not looked at.
    """
    facts = {probe: facts.get(probe, {}) for probe in PROBES}
    unique: dict[tuple[str, ...], dict[str, str]] = {}
    for rule in (gpu, failures, toolkit, onnx_runtime, system, versions):
        for finding in rule.check(facts):
            unique.setdefault((finding["id"], finding["fix"]), finding)
    return sorted(unique.values(), key=lambda f: ["error", "warning", "info"].index(f["severity"]))
