"""The pages nearest to an error that no cause matches. They are never an answer."""

import re

from torchbook.content.catalogue import Page, pages
from torchbook.content.search import search
from torchbook.why.matches import names_only_another_library
from torchbook.why.paste import normalise, plain
from torchbook.why.tracebacks import REACH, last_exception

_PAGES, _CHARACTERS = 3, 300
_SAYS_NOTHING = r"^[^:]{0,150}(?:Error|Exception) ?:|\S*[/\\]\S*|\d+"


def guess_pages(text: str) -> list[Page]:
    """By the words of the last exception, or else of the last lines. None for another library."""
    if names_only_another_library(normalise(text[-REACH:])):
        return []
    message = last_exception(text) or plain(text[-REACH:]).strip()[-_CHARACTERS:]
    words = re.sub(_SAYS_NOTHING, " ", message[:_CHARACTERS])
    return search(words, pages(), forgive_typos=False)[:_PAGES]
