"""Runs in gdb's own Python, which may be an old one: read the job, run it, and write the result.

Reading every library's symbols is slow, so it reads only those of the library with the breakpoint,
and of those that turn up on the stack.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import re
from pathlib import Path
from typing import Any

gdb: Any = None
"""Exists only inside gdb, and is no package to install."""
_MOST_FRAMES = 200


def _do(command: str) -> str:
    return str(gdb.execute(command, to_string=True))


def _load_symbols(part: str) -> None:
    _do("sharedlibrary " + re.sub(r"[^A-Za-z0-9_-]+", ".*", part))


def _variables(frame: Any) -> dict[str, str]:
    found: dict[str, str] = {}
    block = frame.block()
    while block and not block.is_static:
        for symbol in block:
            if symbol.is_argument or symbol.is_variable:
                found.setdefault(symbol.name, str(symbol.value(frame))[:200])
        block = None if block.function else block.superblock
    return found


def _stack() -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    frame, loaded = gdb.newest_frame(), set()
    while frame and len(rows) < _MOST_FRAMES:
        library = gdb.solib_name(frame.pc())
        if library and library not in loaded:  # its unwinding tables come with its symbols
            loaded.add(library)
            _load_symbols(Path(library).name)
            rows, frame = [], gdb.newest_frame()
            continue
        place, known = frame.find_sal(), {}
        with contextlib.suppress(RuntimeError):
            known = _variables(frame) if place.symtab and not rows else {}
        rows.append(
            {
                "function": frame.name() or "",
                "library": Path(library or gdb.current_progspace().filename).name,
                "file": place.symtab.filename if place.symtab else None,
                "line": place.line or None,
                "variables": known,
            }
        )
        frame = frame.older()
    return rows


def _skip_linker_stubs() -> None:
    places = re.findall(r"^(\d+\.\d+) (.*)", _do("info breakpoints"), re.M)
    stubs = [number for number, text in places if "@plt" in text]
    if 0 < len(stubs) < len(places):
        _do("disable " + " ".join(stubs))


def _signal_of(event: Any) -> str | None:
    if isinstance(event, (gdb.BreakpointEvent, gdb.ExitedEvent)):
        return None
    return getattr(event, "stop_signal", "SIGTRAP")  # gdb names every signal but this


def _run(job: dict[str, str]) -> dict[str, Any]:
    events: list[Any] = []
    gdb.events.stop.connect(events.append)
    gdb.events.exited.connect(events.append)
    _do("handle all nostop noprint pass")
    _do("handle SIGSEGV SIGILL SIGABRT SIGBUS SIGFPE SIGSYS stop print")
    try:
        _do("run")
    except gdb.error as error:
        return {"not_started": str(error)}
    if job["function"] and _signal_of(events[-1]) == "SIGTRAP":
        _load_symbols(job["library"])
        if gdb.Breakpoint(job["function"]).pending:
            why = "no function {function} in a loaded library named like {library}"
            return {"error": why.format(**job)}
        _skip_linker_stubs()
        _do("continue")
    if isinstance(events[-1], gdb.ExitedEvent):
        return {"exit": getattr(events[-1], "exit_code", None)}
    frames, top = _stack(), gdb.newest_frame()
    try:
        instruction = " ".join(top.architecture().disassemble(top.pc())[0]["asm"].split())
    except gdb.error:  # it jumped to where there is no memory
        instruction = ""
    return {"signal": _signal_of(events[-1]), "instruction": instruction, "frames": frames}


if __name__ == "__main__":
    gdb = importlib.import_module("gdb")
    folder = Path(os.environ["DEBUG_CPP_FOLDER"])
    result = _run(json.loads((folder / "job.json").read_bytes()))
    (folder / "result.json").write_text(json.dumps(result))
