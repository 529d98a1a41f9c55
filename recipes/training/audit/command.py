"""The command line."""

import os
import sys
from collections.abc import Callable, Sequence

from ..script_runner import (
    Program,
    check_destination,
    end_as_interrupted,
    parser_for,
    run,
    write_report,
)
from .report import Report
from .running import torchrun
from .running.mailbox import Mailbox
from .session import STEPS, Session, check_steps


def main(
    argv: Sequence[str] | None = None,
    *,
    name: str = "audit",
    explain: Callable[[BaseException], str] | None = None,
) -> int:
    """Run the command, and return its exit status.

    The script takes over this process. If it crashes, what `explain` says of the error is shown.
    """
    parser = parser_for(
        name,
        "Run an unchanged training script, and name its silent bugs by line.",
        steps=f"how many steps of each optimiser to watch closely (default: {STEPS})",
    )
    parser.set_defaults(steps=STEPS)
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
        program.enter("audit")
        if file:
            check_destination(file, Report().to_dict().keys(), kind="audit")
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
            write_report(report.to_dict(), file)
    except OSError as error:
        session.say(f"{name}: {file} was not written: {error.strerror}")
        status = status or 2
    if not ranks or len(mailbox.read("ended-*")) == ranks:
        mailbox.remove()
    if interrupted:
        end_as_interrupted()
    return status or int(bool(report.findings) and (not ranks or torchrun.may_fail()))
