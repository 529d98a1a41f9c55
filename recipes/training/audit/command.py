"""The command line."""

import argparse
import contextlib
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from .report import Report
from .running import torchrun
from .running.mailbox import Mailbox
from .running.program import Program, run
from .session import STEPS, Session, check_steps


def _parser(name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        name,
        "%(prog)s [--steps N] [--report FILE] (SCRIPT | -m MODULE) [ARGS...]",
        "Run an unchanged training script, and name its silent bugs by line.",
        "Exit status: 1 with findings, 0 without, and the script's own if that failed.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--steps",
        metavar="N",
        type=int,
        default=STEPS,
        help=f"how many steps of each optimiser to watch closely (default: {STEPS})",
    )
    parser.add_argument("--report", metavar="FILE", type=Path, help="also write the report as JSON")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument(
        "words", metavar="SCRIPT ARGS", nargs=argparse.REMAINDER, help="as you give them to python"
    )
    return parser


def _check_destination(file: Path) -> None:
    """Before the training and not after it. Only an earlier report may be replaced."""
    if not file.exists():
        if not os.access(folder := next(p for p in file.parents if p.exists()), os.W_OK | os.X_OK):
            raise ValueError(f"the report cannot be written in {folder}.")
        return
    with contextlib.suppress(OSError, ValueError, AttributeError):
        keys = Report().to_dict().keys()
        if file.is_file() and (not (text := file.read_bytes()) or json.loads(text).keys() == keys):
            return
    raise ValueError(f"{file} exists and is no audit's report, so it is not replaced.")


def _write(report: Report, file: Path) -> None:
    from ...environment.scratch_beside import replacing

    with replacing(file) as draft:
        draft.write_text(json.dumps(report.to_dict(), indent=2) + "\n", "ascii")


def main(
    argv: Sequence[str] | None = None,
    *,
    name: str = "audit",
    explain: Callable[[BaseException], str] | None = None,
) -> int:
    """Run the command line `argv` under the command's `name`, and return its exit status.

    The script takes over this process. If it crashes, what `explain` says of the error is shown.
    """
    parser = _parser(name)
    options = parser.parse_args(argv)
    if not options.words:
        parser.error("give a script, or -m and a module.")
    program = Program(options.words[0], options.is_module, options.words[1:])
    ranks, process = torchrun.local_ranks(), os.getpid()
    # Each machine of a torchrun has a report, and they may share a disk.
    if options.report and ranks and (node := os.environ.get("GROUP_RANK", "0")) != "0":
        options.report = options.report.with_suffix(f".node{node}{options.report.suffix}")
    file = options.report and options.report.expanduser().absolute()
    try:
        check_steps(options.steps)
        program.enter()
        if file:
            _check_destination(file)
        mailbox = torchrun.shared_mailbox() if ranks else Mailbox()
    except (ValueError, OSError) as error:
        parser.error(str(error))

    session = Session(options.steps, mailbox, sys.stderr)
    ending = run(program)
    if os.getpid() != process:  # the script has forked
        return ending.status
    own = session.finish(finished=ending.status == 0)
    if ranks:
        mailbox.post(f"report-{process}", own.to_dict())
        if not torchrun.is_last(mailbox) and not ending.status:
            return 0
    report, status = session.gather(own), ending.status
    interrupted = isinstance(ending.error, KeyboardInterrupt)
    if ending.error and explain and not interrupted and (answer := explain(ending.error)):
        session.say(f"\n{answer}")
    if mailbox.claim("the summary"):
        session.say(f"\n{report.summary()}")
    try:
        if file:
            _write(report, file)
    except OSError as error:
        session.say(f"{name}: {file} was not written: {error.strerror}")
        status = status or 2
    if not ranks or len(mailbox.read("ended-*")) == ranks:
        mailbox.remove()
    if interrupted and os.name == "posix":  # as Python does, so that a shell's loop ends too
        sys.stdout.flush()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return status or int(bool(report.findings) and (not ranks or torchrun.may_fail()))
