"""Start the worker, pass on its progress, and end it if it is stuck."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from torchbook.errors import UsageError

Job = dict[str, Any]
Event = dict[str, Any]
Tell = Callable[[str | None, str], object]
GRACE_SECONDS = 20
"""The worker keeps the time limit itself. It is killed only if it is stuck where it cannot."""
LOADING_SECONDS = 600
_IDLE_SHARE = 0.02


def kill_tree(worker: psutil.Process) -> None:
    """The worker dies last, so it may call this on itself."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in worker.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
    if sys.platform != "win32":  # a process whose parent has died is only in the worker's group
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.pid, signal.SIGKILL)
    with contextlib.suppress(psutil.NoSuchProcess):
        worker.kill()


@contextlib.contextmanager
def _worker(job: Job) -> Iterator[tuple[psutil.Popen, "queue.Queue[str]"]]:
    """The worker and its lines, an empty one at the end. Afterwards all that it started is dead."""
    # Probes are small, and threads that spin between them crawl on a busy machine.
    env = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ, "TMPDIR": job["scratch"]}
    # The pipes carry ASCII, but the user's code may print what the terminal's encoding lacks.
    encoding = env.get("PYTHONIOENCODING", "").partition(":")[0]
    env["PYTHONIOENCODING"] = f"{encoding}:backslashreplace"
    process = psutil.Popen(
        [sys.executable, "-P", "-m", "torchbook.worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env=env,
    )
    lines: queue.Queue[str] = queue.Queue()

    def read() -> None:
        for line in process.stdout or []:
            lines.put(line)
        lines.put("")

    try:
        print(json.dumps(job), file=process.stdin, flush=True)
        threading.Thread(target=read, daemon=True).start()
        yield process, lines
    finally:
        kill_tree(process)
        process.wait()


def _next_line(process: psutil.Popen, lines: "queue.Queue[str]", patience: float) -> str | None:
    """None once the worker has computed for `patience` on every core, or idled for that long.

    Time that it spends waiting for a busy processor does not count.
    """
    start = sum(process.cpu_times()[:2])
    busy, allowed = start, patience * (os.cpu_count() or 1)
    while True:
        idle_until = time.monotonic() + patience
        while time.monotonic() < idle_until:
            with contextlib.suppress(queue.Empty):
                return lines.get(timeout=1)
            if (used := sum(process.cpu_times()[:2])) - start > allowed:
                return None
        if used - busy < _IDLE_SHARE * patience:
            return None
        busy = used


def supervise(job: Job, start: float) -> Event:
    """The worker's result, or else {"lost": why, "exporter": the one that was at work}.

    Progress goes to standard error, with the time since `start`. Bad input raises `UsageError`.
    """
    exporter, limit = None, job.get("time_limit", LOADING_SECONDS)
    with _worker(job) as (process, lines):
        while True:
            patience = limit + GRACE_SECONDS if exporter else max(limit, LOADING_SECONDS)
            line = _next_line(process, lines, patience)
            if line is None:
                return {"lost": f"gave no sign of life for {patience:g} s", "exporter": exporter}
            if not line:
                status = int(process.wait())
                how = f"died of {signal.Signals(-status).name}" if status < 0 else None
                return {"lost": how or f"exited with {status}", "exporter": exporter}
            event: Event = json.loads(line)
            if "error" in event:
                raise UsageError(event["error"])
            if "failure" in event:
                return {"lost": f"failed with {event['failure']}", "exporter": exporter, **event}
            if "message" not in event:
                return event
            exporter = event["exporter"]
            if event["message"]:
                print(f"[{time.monotonic() - start:5.1f} s] {event['message']}", file=sys.stderr)
