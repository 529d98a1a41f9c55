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
from .session import FIXES_TO_TRY, WATCHED_SECONDS, Session, check_settings


def main(
    argv: Sequence[str] | None = None,
    *,
    name: str = "profile",
    explain: Callable[[BaseException], str] | None = None,
) -> int:
    """Run the command, and return its exit status.

    The script takes over this process. If it crashes, what `explain` says of the error is shown.
    """
    parser = parser_for(
        name,
        "Run an unchanged training script, say where its time goes, and try fixes on copies.",
        steps=f"how many steady steps to time (default: all, for up to {WATCHED_SECONDS} s)",
    )
    parser.add_argument(
        "--try",
        dest="fixes",
        metavar="FIX,...",
        default=",".join(FIXES_TO_TRY),
        help="which fixes to try, or none (default: %(default)s)",
    )
    options = parser.parse_args(argv)
    if not options.words:
        parser.error("give a script, or -m and a module.")
    program = Program(options.words[0], options.is_module, options.words[1:])
    fixes = None if options.fixes == "none" else [one for one in options.fixes.split(",") if one]
    file = options.report and options.report.expanduser().absolute()
    try:
        check_settings(options.steps, fixes)
        program.enter("profile")
        if file:
            check_destination(file, Report().to_dict().keys(), kind="profile")
    except (ValueError, OSError) as error:
        parser.error(str(error))

    is_a_rank = "TORCHELASTIC_RUN_ID" in os.environ
    if is_a_rank and os.environ.get("RANK") != "0":
        return run(program).status
    session = Session(options.steps, fixes, sys.stderr)
    ending = run(program, before_exit=session.finish)
    if os.getpid() != session.process:  # the script has forked
        return ending.status
    status, interrupted = ending.status, isinstance(ending.error, KeyboardInterrupt)
    if ending.error and explain and not interrupted and (answer := explain(ending.error)):
        session.say(f"\n{answer}")
    session.say(f"\n{session.report}")
    try:
        if file:
            write_report(session.report.to_dict(), file)
    except OSError as error:
        session.say(f"{name}: {file} was not written: {error.strerror}")
        status = status or 2
    if interrupted:
        end_as_interrupted()
    # torchrun would answer status 1 by killing the other ranks, or by starting them all again.
    return status or int(bool(session.report.findings) and not is_a_rank)
