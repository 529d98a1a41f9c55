"""Run one probe in a child process, and keep what it says even if it then crashes or hangs."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

MISSING_LIBRARY = r"([\w.+-]{1,80}): cannot open shared object file"
_RUNNER = Path(__file__).resolve().parent / "probes" / "__main__.py"


class Child:
    """One child process, and what it has said so far."""

    def __init__(self, probe: str, env: Mapping[str, str]) -> None:
        self.facts: dict[str, Any] = {}
        self.failures: dict[str, dict[str, str]] = {}
        self.logs: dict[str, str] = {}
        self.step, self.module, self.heard = "start", "", time.time()
        self.stopped = False
        self.process = subprocess.Popen(
            [sys.executable, "-B", "-u", str(_RUNNER), probe],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.reader = threading.Thread(target=self._listen, daemon=True)
        self.reader.start()

    def _listen(self) -> None:
        stream = self.process.stdout
        assert stream
        with stream:
            for raw in iter(lambda: stream.readline(65536), b""):
                line = raw.decode(errors="replace").replace("\0", "")
                if line.startswith("@doctor "):
                    with contextlib.suppress(ValueError):
                        self._note(*json.loads(line[8:]))
                elif line.strip():  # whole lines only: half a secret would not be recognised
                    log = self.logs.get(self.step, "")
                    if len(log) + len(line) < 8000:
                        self.logs[self.step] = log + re.sub(r"\x1b\[[\d;]*m", "", line)

    def _note(self, kind: str, value: Any, when: float) -> None:
        self.heard = when
        if kind == "facts":
            self.facts.update(value)
        elif kind == "import":
            self.module = value or self.module
        elif kind == "raised":
            self.failures[self.step] = {"how": "raised", "text": value}
        else:
            self.step, self.module = {"begin": value, "end": "start"}.get(kind, "done"), ""

    def stop(self) -> None:
        if self.stopped:
            return
        self.stopped = True
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                self.process.kill()
            else:
                os.killpg(self.process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in a driver, it cannot die
            self.process.wait(0.2)

    def result(self, deadline: float, patience: float) -> dict[str, Any]:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(max(deadline - time.monotonic(), 0))
        status = self.process.poll()
        self.stop()
        self.reader.join(0.2)
        if self.step != "done":
            if status is None:
                how = "hung" if time.time() - self.heard > patience else "slow"
                text = "no answer within the time limit"
            else:
                names = {-number: number.name for number in signal.Signals}
                names[0xC000001D] = "SIGILL"  # Windows has a status for it
                how, text = "crashed", names.get(status, f"exit status {status}")
            text += f"; the last import was {self.module}" if self.module else ""
            text += "\n" + self.logs.get(self.step, "")
            self.failures[self.step] = {"how": how, "text": text.strip()}
        missing = {step: re.findall(MISSING_LIBRARY, log) for step, log in dict(self.logs).items()}
        missing_by_step = {step: names[0] for step, names in missing.items() if names}
        return {**self.facts, "missing": missing_by_step, "failures": dict(self.failures)}
