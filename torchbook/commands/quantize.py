"""`torchbook quantize`: a smaller or faster file that keeps its accuracy."""

import argparse
import json
import os
import time
from pathlib import Path

from torchbook.errors import UsageError
from torchbook.inputs.model_spec import is_model_spec
from torchbook.worker.checks import check_options
from torchbook.worker.staging import staging
from torchbook.worker.supervisor import supervise

_PASSED_ON = ("model", "examples", "min_agreement", "min_cosine", "metric", "max_drop")


def main(arguments: argparse.Namespace) -> int:
    output, source = arguments.output, Path(arguments.model).expanduser()
    if output.suffix.lower() != ".onnx" or output.is_dir():
        raise UsageError(f"-o takes a file name that ends in .onnx, not {str(output)!r}.")
    if not is_model_spec(arguments.model) and output.exists() and output.samefile(source):
        raise UsageError(f"{output} is the float file itself; name another output.")
    if bool(arguments.metric) != (arguments.max_drop is not None):
        raise UsageError("--metric and --max-drop go together.")
    if arguments.threads is not None and arguments.threads < 1:
        raise UsageError(f"--threads takes 1 or more, not {arguments.threads}.")
    job = {name: getattr(arguments, name) for name in _PASSED_ON}
    job["options"] = {name: getattr(arguments, name) for name in ("goal", "time_limit", "threads")}
    job |= {"task": "quantize", "output": str(output)}
    job |= check_options(arguments)
    with staging(Path(os.path.realpath(output)).parent) as scratch:
        event = supervise(job | {"scratch": str(scratch)}, time.monotonic())
        if "lost" in event:
            raise UsageError(f"no file was written: the worker {event['lost']}.")
    print(json.dumps(event["report"], indent=2) if arguments.json else event["text"])
    return int(event["report"]["verdict"] != "verified")
