"""One address for each cause, titled with its message, and the list of them all."""

from collections.abc import Iterator

from tools.site.document import ERRORS, Document, blocks, bullets, fenced, literal
from torchbook.content.catalogue import Page
from torchbook.content.ranking import Text
from torchbook.why.answers import general_situations, in_general
from torchbook.why.layout import how_known
from torchbook.why.store import Cause, causes


def _causes_of(page: Page) -> list[Cause]:
    return [cause for cause in causes().values() if cause.topic == page.topic]


def links_to_causes(page: Page) -> str:
    return bullets(f"[{literal(one.heading)}](../causes/{one.id}.html)" for one in _causes_of(page))


def _program(heading: str, diff: str, program: str, mark: str) -> str:
    """One side of the diff, with the lines that differ marked."""
    lines = [line for line in diff.splitlines() if line[:1] in ("", " ", mark)]
    changed = ",".join(str(n) for n, line in enumerate(lines, 1) if line.startswith(mark))
    options = [f":class: {heading}", *[f":emphasize-lines: {changed}"] * bool(changed)]
    code = fenced("{code-block} python", "\n".join([*options, "", program]))
    return blocks(f"## The {heading} program", code)


def _cause(cause: Cause, page: Page) -> Document:
    answer = in_general(cause)
    situations = [
        (f"**{literal(one.when)}** " if one.when else "") + literal(one.fix)
        for one in general_situations(cause)
    ]
    report = f" [See where it comes from](<{cause.source}>)." if cause.source else ""
    source = blocks(
        f"# {literal(cause.heading)}",
        literal(answer.cause),
        "## The fix",
        bullets(situations) if len(situations) > 1 else situations[0],
        _program("broken", cause.program, cause.broken, "-") if cause.broken else "",
        _program("fixed", cause.program, cause.fixed, "+") if cause.fixed else "",
        "## Read more",
        bullets(
            [
                f"The page on this subject is [{page.title}](../{page.chapter}/{page.topic}.html).",
                f"This cause, `{cause.id}`, is {how_known(cause)}.{report}",
                "If your message differs, [paste it](../search.html) for an answer that fits it.",
            ]
        ),
    )
    text = Text([(1, cause.heading), (1, cause.id)], answer.cause)
    return Document(
        f"causes/{cause.id}",
        source,
        answer.cause,
        "cause",
        text=text,
        part=ERRORS,
        in_side_bar=False,
    )


def cause_documents(book: list[Page]) -> Iterator[Document]:
    yield from (_cause(cause, page) for page in book for cause in _causes_of(page))
    summary = "Each error that the book knows has a page, with its cause and its fix."
    source = blocks(
        "# Errors",
        f"{summary} The quickest way to yours is to [paste it](../search.html).",
        *(blocks(f"## {page.title}", links_to_causes(page)) for page in book if _causes_of(page)),
    )
    yield Document(ERRORS.name, source, summary)
