"""The worker. It reads one JSON job from standard input, and writes one JSON event on each line."""

import gc
import importlib
import json
import os
import shutil
import sys
import threading
import traceback
from typing import Any

import psutil

from torchbook.errors import UsageError, is_deliberate
from torchbook.worker.supervisor import kill_tree


def _end_with_supervisor(pipe: int, scratch: str) -> None:
    """The pipe closes when the supervisor dies, even by SIGKILL."""
    os.read(pipe, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    kill_tree(psutil.Process())


def main() -> None:
    job = json.loads(sys.stdin.readline())
    threading.Thread(
        target=_end_with_supervisor, args=(os.dup(0), job["scratch"]), daemon=True
    ).start()
    events = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the user's code prints must not mix with the events
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # Importing and tracing make millions of objects that live on, and each collection visits all.
    gc.set_threshold(50_000, 20, 20)

    def send(**event: Any) -> None:
        sys.stdout.flush()  # the supervisor ends this process as soon as it has the result
        print(json.dumps(event, default=str), file=events, flush=True)

    def tell(exporter: str | None, message: str) -> None:
        send(exporter=exporter, message=message)

    try:
        send(**importlib.import_module(f"torchbook.worker.{job['task']}").run(job, tell))
    except SystemExit as stop:
        frame = traceback.extract_tb(stop.__traceback__)[-1]
        send(error=f"the model ends the program at {frame.filename}:{frame.lineno}: {stop!r}.")
    except (UsageError, ImportError, OSError) as error:
        send(error=str(error))
    except Exception as error:
        if isinstance(error, ValueError) and is_deliberate(error):
            send(error=str(error))
        else:
            traceback.print_exc()
            send(failure=f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
