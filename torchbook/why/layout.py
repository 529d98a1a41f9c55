"""An answer as text, for a terminal or for the hint under a notebook's cell."""

import textwrap
import traceback

from torchbook.why.answers import Answer, explain
from torchbook.why.excerpts import Frame
from torchbook.why.store import Cause

_WIDTH, _MARGIN, _LONGEST_QUOTE = 100, 9, 300
_EVIDENCE = {
    "reproduced": "reproduced from real library code",
    "stand-in": "reproduced with a stand-in",
    "quoted": "quoted, not produced here",
    "audited": "a silent bug that torchbook audit finds",
    "finding": "a finding of torchbook {command}",
}
EXAMPLE = "A small program that has the problem with the - lines, and not with the + lines"


def how_known(cause: Cause) -> str:
    return _EVIDENCE[cause.evidence].format(command=cause.command)


def printable(text: str) -> str:
    """Words from a log must not steer the terminal that shows them."""
    return "".join(c if c.isprintable() else "\ufffd" for c in text)


def _wrapped(text: str, mark: str = "") -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH - _MARGIN,
        initial_indent=mark,
        subsequent_indent=" " * len(mark),
        break_long_words=False,
        break_on_hyphens=False,
    )


def place_of(frame: Frame | None) -> list[str]:
    if not frame:
        return []
    lines = [f"{frame.file}, line {frame.line}", *([f"  {frame.code}"] if frame.code else [])]
    return [line[:_LONGEST_QUOTE] for line in lines]


def _example(program: str) -> list[str]:
    lines = [line for line in program.splitlines() if not line.startswith(("  import ", "  from "))]
    return [f"{EXAMPLE}:", *(line for line in lines if line.strip())]


def as_text(answer: Answer, page: str, *, with_example: bool = True) -> str:
    known, numbered = answer.known, len(answer.fixes) > 1
    fields = {
        "Cause": _wrapped(answer.cause),
        "Where": place_of(answer.frame),
        "Here": _wrapped(answer.installed or ""),
        "Fix": [
            line
            for number, fix in enumerate(answer.fixes, 1)
            for line in _wrapped(fix, f"{number}. " * numbered)
        ],
        "Try": _example(known.program) if known.program and with_example else [],
        "From": [known.source] if known.source else [],
        "Page": [page],
    }
    lines = [
        f"  {f'{name}:' * (number == 0):{_MARGIN - 2}}{printable(line)}"
        for name, block in fields.items()
        for number, line in enumerate(block)
    ]
    return "\n".join([f"{answer.id} ({how_known(known)})", *lines])


def hint_for(error: BaseException, *, with_example: bool = True) -> str:
    """The best answer to an exception, to show below it, or nothing."""
    for answer in explain("".join(traceback.format_exception(error)))[:1]:
        return f"Torchbook: {as_text(answer, answer.known.topic, with_example=with_example)}"
    return ""
