"""A recipe's records as JSON."""

import dataclasses
import math
from pathlib import Path
from typing import Any


def as_json(record: Any) -> dict[str, Any]:
    """JSON has no infinity, so an error that is not finite becomes null."""

    def fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in pairs}

    return dataclasses.asdict(record, dict_factory=fields)


def final_event(report: Any) -> dict[str, Any]:
    """The worker's last event, for a report that leaves the command nothing to move."""
    return {"report": as_json(report), "text": str(report), "staged": []}


def staged_event(report: Any, folder: Path) -> dict[str, Any]:
    """The worker's last event, for one model's files, which the command will move to `folder`."""
    from torchbook.recipes.deploy.onnx_export import published_paths, superseded_weights

    if not report.files:
        return final_event(report)
    path = folder / report.files[0].name
    moved = dataclasses.replace(report, files=published_paths(report.files, path))
    return final_event(moved) | {"staged": report.files, "stale": superseded_weights(path)}
