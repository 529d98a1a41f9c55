"""A recipe's records as JSON."""

import dataclasses
import math
from typing import Any


def as_json(record: Any) -> dict[str, Any]:
    """JSON has no infinity, so an error that is not finite becomes null."""

    def fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in pairs}

    return dataclasses.asdict(record, dict_factory=fields)


def final_event(report: Any) -> dict[str, Any]:
    """The worker's last event."""
    return {"report": as_json(report), "text": str(report)}
