"""`torchbook compare`: does B still compute what A does?"""

import argparse
import json
import tempfile
import time

from torchbook.errors import UsageError
from torchbook.worker.supervisor import supervise


def main(arguments: argparse.Namespace) -> int:
    job = {"task": "compare", "sides": [arguments.a, arguments.b], "examples": arguments.examples}
    with tempfile.TemporaryDirectory() as scratch:
        event = supervise(job | {"scratch": scratch}, time.monotonic())
    if "lost" in event:
        # Status 1 would say that they differ, which nothing has shown.
        raise UsageError(f"nothing was compared: the worker {event['lost']}.")
    print(json.dumps(event["report"], indent=2) if arguments.json else event["text"])
    return int(event["report"]["verdict"] != "same")
