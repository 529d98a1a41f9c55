"""`torchbook why`."""

import argparse
import json
import sys

from torchbook.content.catalogue import find_page
from torchbook.errors import UsageError
from torchbook.why.answers import Answer, answers_to
from torchbook.why.layout import as_text, place_of, printable
from torchbook.why.logs import Log, read_logs


def _answers_as_text(answers: list[Answer]) -> str:
    pages = [find_page(answer.known.topic) for answer in answers]
    return "\n\nAlso found: ".join(
        as_text(answer, f"{page.topic}, at {page.path}", with_example=answer is answers[0])
        for answer, page in zip(answers, pages, strict=True)
    )


def _refusal(log: Log) -> str:
    from torchbook.why.guesses import guess  # its search would slow every answer down

    lines, guesses = ["No known cause matches this."], guess(log.text)
    if guesses.call:
        lines += [printable(guesses.call + (":" if guesses.frame else "."))]
        lines += [f"  {printable(line)}" for line in place_of(guesses.frame)]
    if guesses.pages:
        lines += [f"{guesses.heading}:"]
        lines += [f"  {page.topic}: {page.title.replace('`', '')}" for page in guesses.pages]
    advice = guesses.check or "Try `torchbook search WORDS` with what you were doing."
    return "\n".join([*lines, advice])


def main(arguments: argparse.Namespace) -> int:
    records: list[dict[str, object]] = []
    reports: list[tuple[str | None, str]] = []
    for log in read_logs(arguments.text):
        if not log.text or log.text.isspace():
            continue
        answers = answers_to(log.text)
        records += [answer.describe() | {"log": log.file} for answer in answers]
        if not answers:
            reports.append((log.file, _refusal(log)))
        elif not arguments.json:
            reports.append((log.file, _answers_as_text(answers)))
    if not records and not reports:
        raise UsageError("there is nothing to look up. Give a message, a log file, or - for stdin.")
    if arguments.json:
        print(json.dumps(records, indent=2))
    for file, report in reports:
        heading = f"==> {printable(file)} <==\n" if file and [file] != arguments.text else ""
        print(
            heading + report,
            end="\n\n" if heading else "\n",
            file=sys.stderr if arguments.json else sys.stdout,
        )
    return 0 if records else 1
