"""The Python process that gdb watches. It runs a job's setup, and then its code."""

import json
import signal
import sys
from pathlib import Path


def run(job: dict[str, str]) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = ""  # as under `python -c`, the code imports from the current folder
    scope = {"__name__": "__main__"}
    exec(compile(job["setup"], "<setup>", "exec"), scope)
    if job["function"]:
        signal.raise_signal(signal.SIGTRAP)  # gdb takes over, now that the libraries are loaded
    exec(compile(job["code"], "<code>", "exec"), scope)


if __name__ == "__main__":
    run(json.loads(Path(sys.argv.pop()).read_bytes()))
