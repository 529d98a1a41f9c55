"""What can be said of a symptom, or of an error with no known cause. It is never an answer."""

import re
from typing import NamedTuple

from torchbook.content.catalogue import Page, pages, source_of
from torchbook.content.search import search
from torchbook.why.excerpts import Excerpts, Frame
from torchbook.why.facts import Facts

PAGES = 3
_CHECKS = {
    "audit": "To look for silent bugs in your own script, run `torchbook audit train.py`.",
    "profile": "To measure your own script's time and memory, run `torchbook profile train.py`.",
    "doctor": "To examine this machine, run `torchbook doctor`.",
}


class Guesses(NamedTuple):
    pages: list[Page]
    heading: str = ""
    check: str = ""
    """For a symptom, a command that can look for its cause."""
    call: str = ""
    """Which library the user's line at `frame` called."""
    frame: Frame | None = None


def check_offered_by(page: Page) -> str:
    """What to say of the first examining command that the page shows."""
    shown = "\n".join(map(source_of, page.notebook["cells"]))
    command = re.search(f"torchbook ({'|'.join(_CHECKS)})", shown)
    return _CHECKS[command[1]] if command else ""


def guess(text: str) -> Guesses:
    """What rules/unknown.toml makes of a text."""
    asked = Excerpts.at_end_of(text)
    hits = search(asked.query, pages(), forgive_typos=bool(asked.question))[:PAGES]
    judged = [(page, Facts(text=asked, topic=page.topic, weak=weak)) for page, weak in hits]
    fitting = [(page, facts) for page, facts in judged if facts.page_fits]
    if not fitting:
        return Guesses([], "", "", asked.call, asked.frame)
    page, best = fitting[0]
    check = check_offered_by(page) if best.offers_check else ""
    return Guesses([page for page, _ in fitting], best.heading, check, asked.call, asked.frame)
