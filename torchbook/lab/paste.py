"""`torchbook why` for the index: the answer as HTML, with a link to its page."""

from html import escape

from torchbook.content.catalogue import Page, find_page
from torchbook.errors import UsageError
from torchbook.page.output import emit
from torchbook.why.answers import Answer, answers_to
from torchbook.why.excerpts import Frame
from torchbook.why.guesses import guess
from torchbook.why.layout import EXAMPLE, as_text, how_known, place_of


def _link(page: Page) -> str:
    return f'<a href="{page.chapter}/{page.topic}.ipynb">{escape(page.title.replace("`", ""))}</a>'


def _code(text: str) -> str:
    return f'<pre style="margin:0 0 1em 1em">{escape(text)}</pre>'


def _place(sentence: str, frame: Frame | None) -> str:
    lines = "\n".join(place_of(frame))
    return f"<p>{escape(sentence)}:</p>{_code(lines)}" if frame else f"<p>{escape(sentence)}.</p>"


def _as_html(answer: Answer) -> str:
    known, frame = answer.known, answer.frame
    parts = [
        f"<p><b>{answer.id}</b> ({how_known(known)})</p>",
        f"<p>{escape(answer.cause)}</p>",
    ]
    if frame:
        parts.append(_place("The last line of your own code in the traceback", frame))
    if answer.installed:
        parts.append(f"<p>{escape(answer.installed)}</p>")
    parts.append(f"<ol>{''.join(f'<li>{escape(fix)}</li>' for fix in answer.fixes)}</ol>")
    parts.append(f"<p>Read more: {_link(find_page(known.topic))}</p>")
    if known.program:
        parts.append(f"<details><summary>{EXAMPLE}</summary>{_code(known.program)}</details>")
    return "".join(parts)


def look_up(text: str) -> None:
    """Show what the book knows about the errors in a message or a log."""
    if not text.strip():
        raise UsageError("there is nothing to look up. Paste an error between the quotes.")
    if answers := answers_to(text):
        plain = "\n\n".join(as_text(answer, answer.known.topic) for answer in answers)
        markup = "<hr>".join(map(_as_html, answers))
    else:
        plain = "No known cause matches this."
        markup = f"<p>{plain}</p>"
        guesses = guess(text)
        if guesses.call:
            markup += _place(guesses.call, guesses.frame)
        if links := "".join(f"<li>{_link(page)}</li>" for page in guesses.pages):
            markup += f"<p>{guesses.heading}:</p><ul>{links}</ul>"
        if guesses.check:
            before, command, after = escape(guesses.check).split("`")
            markup += f"<p>{before}<code>{command}</code>{after}</p>"
    # The classes keep Jupyter from typesetting what lies between two dollar signs.
    markup = f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'
    emit({"text/html": markup, "text/plain": plain})
