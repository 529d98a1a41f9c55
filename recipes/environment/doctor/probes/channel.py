"""How a probe reports. Each fact is sent at once, so a crash loses only what comes after it."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import sys
import time
from collections.abc import Iterator


def send(kind: str, value: object) -> None:
    line = "\n@doctor " + json.dumps([kind, value, time.time()], default=str) + "\n"
    os.write(1, line.encode())


def tell(**facts: object) -> None:
    send("facts", facts)


@contextlib.contextmanager
def step(name: str) -> Iterator[None]:
    """Report what the block raises as the failure of step `name`, and go on after it."""
    send("begin", name)
    try:
        yield
    except (Exception, SystemExit) as error:
        causes = [e for e in (error, error.__cause__ or error.__context__) if e is not None]
        text = "\n".join(f"{type(e).__name__}: {e}" for e in causes)
        send("raised", text if len(text) < 4000 else text[:4000].rpartition(" ")[0])
    send("end", name)


class ImportWatch:
    """Reports each import, which tells a slow machine from a hang, and names a module that died."""

    def find_spec(self, name: str, *rest: object) -> None:
        # Python's own modules show progress, but would hide the library that asked for them.
        is_standard = name.partition(".")[0] in getattr(sys, "stdlib_module_names", ())
        send("import", "" if is_standard else name)


def installed(name: str) -> bool:
    found = importlib.util.find_spec(name)
    return found is not None and found.origin not in (None, "namespace")
