"""One address of the site, and the pieces of MyST Markdown that make up its source."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torchbook.content.ranking import Text


class Part(NamedTuple):
    """A chapter or a list, as the side bar has it."""

    label: str
    name: str
    """The address of its first document, without .html."""

    @property
    def entry(self) -> str:
        return f"{self.label} <{self.name}>"


ERRORS = Part("Errors", "causes/index")
RECIPES = Part("Recipes", "recipes/index")
MANUAL = Part("Manual", "README")


@dataclass(frozen=True)
class Document:
    name: str
    """Its address, without .html."""
    source: str
    summary: str = ""
    kind: str = ""
    """What the search lists it as: page, manual, recipe or cause. Without one it is not listed."""
    text: Text | None = None
    """What it is found by. By default, its title, its headings and its prose."""
    check: str = ""
    """The command that a search offers when this is the best page."""
    suffix: str = ".md"
    part: Part | None = None
    """It is named above the title, and marked in the side bar if the document is not there."""
    in_side_bar: bool = True
    figures: Sequence[str] = ()
    """What each figure among its outputs shows."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Published as they are, by their address."""


def blocks(*parts: str) -> str:
    return "\n\n".join(filter(None, parts)) + "\n"


def literal(text: str) -> str:
    """Plain text on one line, in which nothing is read as Markdown or HTML."""
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", " ".join(text.split()))


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def fenced(kind: str, text: str) -> str:
    fence = "```" + max(re.findall("`+", text), key=len, default="")
    return f"{fence}{kind}\n{text.rstrip()}\n{fence}"


def contents(entries: Iterable[str], caption: str = "") -> str:
    """Puts the entries under this document in the side bar, and in the order of reading."""
    options = [":hidden:", *[f":caption: {caption}"] * bool(caption)]
    return fenced("{toctree}", "\n".join([*options, "", *entries]))
