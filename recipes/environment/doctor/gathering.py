"""Run all the probes side by side, under one time limit."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Mapping
from typing import Any

from .child import Child
from .probes import PROBES
from .redaction import without_secrets


def gather(*, env: Mapping[str, str] | None = None, time_limit: float = 13) -> dict[str, Any]:
    """Examine the running Python, and return the facts as plain data, keyed by probe.

    `env` adds to the environment variables that the probes see. They run side by side, and are
    stopped after `time_limit` seconds. Raises ValueError unless that is above 0 and at most 3600. A
    probe that raises, crashes or hangs raises nothing here: that is recorded under its "failures".
    """
    if not 0 < time_limit <= 3600:
        raise ValueError(f"the time limit must be above 0 and at most 3600 s, not {time_limit}")
    deadline = time.monotonic() + time_limit
    child = {**os.environ, **(env or {})}
    child.update(ORT_DISABLE_TELEMETRY="1", CUDA_CACHE_DISABLE="1", PYTHONDONTWRITEBYTECODE="1")
    with contextlib.suppress(OSError):  # importing torchvision makes this folder unless it exists
        child["TORCHINDUCTOR_CACHE_DIR"] = tempfile.gettempdir()
    with contextlib.ExitStack() as cleanup:
        probes = {}
        for name in PROBES:
            probes[name] = Child(name, child)
            cleanup.callback(probes[name].stop)
        found = {name: probe.result(deadline, time_limit / 2) for name, probe in probes.items()}
    return without_secrets(found, child)
