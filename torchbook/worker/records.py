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


def staged_event(report: Any, folder: Path) -> dict[str, Any]:
    """The worker's last event, for a report whose files the command will move to `folder`."""
    from torchbook.recipes.deploy.onnx_export import superseded_weights

    moved = dataclasses.replace(report, files=[folder / file.name for file in report.files])
    stale = [old for file in moved.files for old in superseded_weights(file)]
    return {"report": as_json(moved), "text": str(moved), "staged": report.files, "stale": stale}
