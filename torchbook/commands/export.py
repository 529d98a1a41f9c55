"""`torchbook export`: check the flags, supervise the worker, and print its report."""

import argparse
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

from torchbook.errors import UsageError
from torchbook.inputs.model_spec import dynamic_axes, is_pretrained, split_spec
from torchbook.worker.checks import check_options
from torchbook.worker.staging import staging
from torchbook.worker.supervisor import supervise

EXIT_STATUS = {"verified": 0, "refused": 1, "restricted": 3}


def _ranges(words: list[str]) -> dict[str, tuple[int, int]]:
    ranges = {}
    for word in words:
        if not (match := re.fullmatch(r"(\w+)=(\d+):(\d+)", word)):
            raise UsageError(f"--range takes NAME=MIN:MAX, as in width=32:1024, not {word!r}.")
        ranges[match[1]] = int(match[2]), int(match[3])
    return ranges


def _state(words: list[str]) -> dict[str, str]:
    if bad := [word for word in words if not re.fullmatch(r"\w+=\w+", word)]:
        raise UsageError(f"--state takes OUTPUT=INPUT, as in output_1=hidden, not {bad[0]!r}.")
    return dict(word.split("=") for word in words)


def _refusal(causes: list[str], failed: bool) -> dict[str, Any]:
    """As the recipe would report it. Importing the recipe here would load torch a second time."""
    cause, topic = " ".join(causes), "verified_export"
    fix = "Raise --time-limit if the model is just slow; a crash may be a lack of memory."
    if failed:
        fix = "Report the traceback above; this is a fault of Torchbook's or of a library."
    finding = {"id": "export-crash", "module": None, "file": None, "line": None}
    findings = [{**finding, "cause": cause, "fix": fix, "topic": topic}]
    lists = ["files", "probes", "repairs", "conditions", "outputs", "notes", "flags"]
    lists += ["tried", "not_tried"]
    empty: dict[str, list[Any]] = {key: [] for key in lists}
    return {
        "report": {"verdict": "refused", **empty, "findings": findings},
        "text": f"Refused: no file was written.\nCause:  {cause}\nFix:    {fix}\nPage:   {topic}",
    }


def _run(job: dict[str, Any]) -> dict[str, Any]:
    """If an exporter takes the worker down, start again without that exporter."""
    start, causes = time.monotonic(), []
    while "lost" in (event := supervise(job, start)):
        during = (
            f"with the {event['exporter']} exporter" if event["exporter"] else "in the eager model"
        )
        when = "" if "failure" in event else f" {during}"
        causes.append(f"The worker {event['lost']}{when}.")
        print(causes[-1], file=sys.stderr)
        remaining = [one for one in job["exporters"] if one != event["exporter"]]
        if remaining in ([], job["exporters"]):
            return _refusal(causes, "failure" in event)
        job = job | {"exporters": remaining}
    # Stopping an exporter midway can leave torch in disorder, so the other gets a clean process.
    stalled = any(one["id"] == "export-timeout" for one in event["report"]["findings"])
    if stalled and event["report"]["verdict"] == "refused" and len(job["exporters"]) > 1:
        retry = supervise(job | {"exporters": job["exporters"][1:]}, start)
        return retry if retry.get("report", {}).get("files") else event
    return event


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The recipe's arguments. A typing error should not wait for torch to load."""
    by_name, words = is_pretrained(arguments.model), arguments.dynamic
    limit = (600 if by_name else 40) if arguments.time_limit is None else arguments.time_limit
    if not 0 < limit < 1e6:
        raise UsageError(f"--time-limit takes seconds above 0, not {limit}.")
    if {"auto", "none"} & {*words} and len(words) > 1:
        raise UsageError("--dynamic auto and --dynamic none stand alone.")
    if words not in (["auto"], ["none"]):
        dynamic_axes(words)
    if (arguments.dtype or arguments.fuse) and not by_name:
        raise UsageError("--dtype and --fuse are for hf: and timm: models.")
    if arguments.check and arguments.dtype == "bfloat16":
        raise UsageError("--check needs float32 or float16, because NumPy has no bfloat16.")
    exporters = ["legacy", "dynamo"] if by_name else ["dynamo", "legacy"]
    return {
        "dynamic": words,
        "ranges": _ranges(arguments.ranges),
        "state": _state(arguments.state),
        "fuse": arguments.fuse,
        "dtype": arguments.dtype or "float32",
        "exporters": [arguments.exporter] if arguments.exporter else exporters,
        "time_limit": limit,
        **check_options(arguments),
    }


def main(arguments: argparse.Namespace) -> int:
    model, output = arguments.model, arguments.output
    if not is_pretrained(model) and not (source := split_spec(model)[0]).is_file():
        raise UsageError(f"{source} does not exist.")
    is_folder = model.startswith("hf:") and output.suffix.lower() != ".onnx"
    if is_folder and output.exists() and not output.is_dir():
        raise UsageError(
            f"-o takes a folder, or a file name that ends in .onnx, not {str(output)!r}."
        )
    if not is_folder and (output.suffix.lower() != ".onnx" or output.is_dir()):
        raise UsageError(f"-o takes a file name that ends in .onnx, not {str(output)!r}.")
    job = {"task": "export", "model": model, "output": str(output), **_options(arguments)}
    with staging(output if is_folder else Path(os.path.realpath(output)).parent) as scratch:
        event = _run(job | {"scratch": str(scratch), "is_folder": is_folder})
    print(json.dumps(event["report"], indent=2) if arguments.json else event["text"])
    return EXIT_STATUS[event["report"]["verdict"]]
