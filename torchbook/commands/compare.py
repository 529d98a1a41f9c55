"""`torchbook compare`: does B still compute what A does?"""

import argparse
import json
import tempfile
import time

from torchbook.errors import UsageError
from torchbook.inputs.model_spec import is_model_spec
from torchbook.worker.budgets import budget_options
from torchbook.worker.supervisor import supervise


def main(arguments: argparse.Namespace) -> int:
    job = {"task": "compare", "sides": [arguments.a, arguments.b], "examples": arguments.examples}
    if (budget := budget_options(arguments)) or arguments.budget:
        if not arguments.examples:
            raise UsageError("a budget is judged on your data, so give --examples DATA.")
        if is_model_spec(arguments.b):
            raise UsageError("with a budget, A is the float model and B is an ONNX file.")
        job["budget"] = budget
    with tempfile.TemporaryDirectory() as scratch:
        event = supervise(job | {"scratch": scratch}, time.monotonic())
    if "lost" in event:
        # Status 1 would say that they differ, which nothing has shown.
        raise UsageError(f"nothing was compared: the worker {event['lost']}.")
    print(json.dumps(event["report"], indent=2) if arguments.json else event["text"])
    return {"same": 0, "undecided": 2}.get(event["report"]["verdict"], 1)
