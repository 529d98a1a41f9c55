"""The words of each document and section, scored as `torchbook search` scores them."""

import json
import re
import textwrap
import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from docutils import nodes

from tools.site.book_pages import ERRORS_HEADING
from tools.site.document import Document
from tools.site.why_tables import constants, for_json
from torchbook.content import search

_EXCERPT = 200


def _prose(section: nodes.Element) -> Iterator[str]:
    """Its own paragraphs and messages, without its subsections and its code cells."""
    for child in section.children:
        if not isinstance(child, nodes.Element) or "page-links" in child["classes"]:
            continue
        if isinstance(child, nodes.paragraph) or child.get("language") == "text":
            yield "".join(
                text for text in child.findall(nodes.Text) if not isinstance(text.parent, nodes.raw)
            )
        elif not isinstance(child, nodes.section) and child.get("mime_type") != "text/plain":
            yield from _prose(child)


def _stems(text: str) -> Iterator[str]:
    return map(search._stem, search._tokens(text))


def _excerpt(text: str) -> str:
    return textwrap.shorten(text[: 2 * _EXCERPT], _EXCERPT, placeholder=" …")


def _glossary() -> dict[str, Any]:
    """The longest terms come first in the pattern, so that each is read whole."""
    stored = tomllib.loads(Path(__file__).with_name("glossary.toml").read_text("utf-8"))
    english = {term: words for words, terms in stored.items() for term in terms.split()}
    terms = sorted(english, key=len, reverse=True)
    return {"ENGLISH": english, "TERM": re.compile("|".join(map(re.escape, terms)))}


class SearchIndex:
    def __init__(self) -> None:
        self._entries: list[dict[str, Any]] = []
        self._scores: dict[str, dict[int, float]] = {}

    def _add(self, fields: Iterable[tuple[float, str]], **entry: Any) -> int:
        number = len(self._entries)
        self._entries.append(entry)
        for weight, text in fields:
            for stem, count in Counter(_stems(text)).items():
                scores = self._scores.setdefault(stem, {})
                scores[number] = scores.get(number, 0) + weight * count / (count + 1.2)
        return number

    def add(self, document: Document, tree: nodes.document) -> None:
        sections = [(one, " ".join(_prose(one))) for one in tree.findall(nodes.section)]
        (top, opening), *others = sections
        title, summary = top[0].astext(), document.summary or _excerpt(opening)
        headings = " ".join(section[0].astext() for section, _ in others)
        prose = " ".join(text for _, text in sections)
        number = self._add(
            document.fields or [(2, title), (1.5, headings), (1, prose)],
            kind=document.kind,
            address=f"{document.name}.html",
            title=title,
            summary=summary,
            names=[" ".join(search._tokens(name)) for name in document.names],
            keywords=[" ".join(search._tokens(word)) for word in document.keywords],
            stems=list(_stems(" ".join([title, *document.names]))),
        )
        if document.kind not in ("page", "manual"):
            return
        about = " ".join([title, *document.names, *document.keywords])
        self._add([(2, about), (1, opening)], kind="section", within=number)
        for section, text in others:
            if (heading := section[0].astext()) == ERRORS_HEADING:
                continue  # each of these errors is found by its own entry
            self._add(
                [(3, heading), (1, text)],
                kind="section",
                within=number,
                anchor=section["ids"][0],
                title=heading,
                stems=list(_stems(heading)),
                summary=_excerpt(text),
            )

    def tables(self) -> Any:
        # Each word's scores stay text until it is asked for, which spares a phone most parsing.
        scores = {
            stem: json.dumps(list(one.items()), separators=(",", ":"))
            for stem, one in self._scores.items()
        }
        found = {"entries": self._entries, "scores": scores}
        return for_json(constants(search) | _glossary() | found)
