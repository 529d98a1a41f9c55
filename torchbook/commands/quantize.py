"""`torchbook quantize`: a smaller or faster file that keeps its accuracy."""

import argparse
import json
import os
import time
from pathlib import Path

from torchbook.errors import UsageError
from torchbook.inputs.model_spec import is_model_spec
from torchbook.worker.budgets import budget_options
from torchbook.worker.checks import check_options
from torchbook.worker.staging import staging
from torchbook.worker.supervisor import Job, supervise


def main(arguments: argparse.Namespace) -> int:
    output, source = arguments.output, Path(arguments.model).expanduser()
    is_file = not is_model_spec(arguments.model) and not source.is_dir()
    if output.is_dir() if output.suffix.lower() == ".onnx" else is_file:
        raise UsageError(f"-o takes a file name that ends in .onnx, not {str(output)!r}.")
    if is_file and source.exists() and output.exists() and output.samefile(source):
        raise UsageError(f"{output} is the float file itself; name another output.")
    if arguments.threads is not None and arguments.threads < 1:
        raise UsageError(f"--threads takes 1 or more, not {arguments.threads}.")
    job: Job = {"task": "quantize", "output": str(output), "budget": budget_options(arguments)}
    job |= {"model": arguments.model, "examples": arguments.examples}
    options = {name: getattr(arguments, name) for name in ("goal", "time_limit", "threads")}
    job["options"] = options | {"portable": not arguments.this_cpu}
    job |= check_options(arguments)
    with staging(Path(os.path.realpath(output)).parent) as scratch:
        event = supervise(job | {"scratch": str(scratch)}, time.monotonic())
        if "lost" in event:
            raise UsageError(f"no file was written: the worker {event['lost']}.")
    print(json.dumps(event["report"], indent=2) if arguments.json else event["text"])
    return int(event["report"]["verdict"] != "verified")
