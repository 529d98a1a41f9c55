"""Generate notebooks/index.ipynb from the pages."""

import base64
import html
import io
import itertools

import nbformat
from nbformat import NotebookNode
from PIL import Image

from torchbook.content.catalogue import CHAPTERS, Page, pages
from torchbook.content.records import KEY, records_in
from torchbook.errors import TorchbookError
from torchbook.files import NOTEBOOKS, write_atomically
from torchbook.lab.stored import KERNEL_METADATA, PASTE_CELL, PASTE_SOURCE
from torchbook.why.store import symptoms

_THUMBNAIL, _PIXELS_PER_POINT = (240, 100), 2
_INTRODUCTION = """\
# Torchbook

Each page reproduces a real PyTorch or ONNX problem, explains it, fixes it and asserts the fix.
Browse {chapters}, or find an error [by symptom](#By-symptom).

## Have an error?

Paste the message, or the whole log, over the example below, and press Ctrl+Enter.
It is looked up on this machine."""
_USING_A_PAGE = """\
## Using a page

- **Read** it as it is stored, or choose *Run > Run All Cells* to check its claims yourself.
- **Try your own** sizes, model or image in its first code cell. Your files may lie beside this
  index. From a terminal, that is `torchbook run TOPIC -p NAME VALUE --html`.
- **Copy** its fix into your project with `torchbook copy RECIPE DEST`."""
_BY_SYMPTOM = """\
## By symptom

Here is one wording of each of {count} errors. Press Ctrl+F to look for a word of yours.
[Pasting the error](#Have-an-error?) is surer, as that knows other wordings too."""


def _prose(id: str, *lines: str) -> NotebookNode:
    """Read-only, so that neither Lab's Find nor a double click turns it into raw Markdown."""
    cell: NotebookNode = nbformat.v4.new_markdown_cell("\n".join(lines), id=id)
    cell.metadata.editable = False
    return cell


def _address(page: Page) -> str:
    return f"{page.chapter}/{page.topic}.ipynb"


def _key_figure(page: Page) -> tuple[str, bytes, str]:
    """The digest, PNG and description of the figure that `key_figure` counts to, or the first."""
    outputs = [output for cell in page.cells("code") for output in cell["outputs"]]
    figures = [output for output in outputs if records_in([output], "figure")]
    if not figures:
        raise TorchbookError(f"{page.topic} has no figure for the index to show.")
    figure = figures[page.metadata.get("key_figure", 1) - 1]
    png = base64.b64decode("".join(figure["data"]["image/png"]))
    return records_in([figure], "figure")[0]["sha256"], png, figure["metadata"]["image/png"]["alt"]


def _thumbnail(png: bytes) -> str:
    width, height = (_PIXELS_PER_POINT * side for side in _THUMBNAIL)
    figure = Image.open(io.BytesIO(png)).convert("RGBA")
    figure.thumbnail((width, height), Image.Resampling.LANCZOS)
    frame, stored = Image.new("RGBA", (width, height)), io.BytesIO()
    frame.paste(figure, ((width - figure.width) // 2, (height - figure.height) // 2))
    frame.quantize(128).save(stored, "PNG", optimize=True)
    return base64.b64encode(stored.getvalue()).decode()


def _chapter(chapter: str, group: list[Page]) -> NotebookNode:
    lines = [f"## {chapter.capitalize()}", "", f"{CHAPTERS[chapter]}.", ""]
    attachments = {}
    for page in group:
        digest, png, alt = _key_figure(page)
        attachments[f"{digest}.png"] = {"image/png": _thumbnail(png)}
        size = f'width="{_THUMBNAIL[0]}" height="{_THUMBNAIL[1]}"'
        picture = f'<img src="attachment:{digest}.png" alt="{html.escape(alt)}" {size}>'
        names = f"Topic `{page.topic}`"
        if page.recipes:
            names += ", recipe " + ", ".join(f"`{name}`" for name in page.recipes)
        text = f"**[{page.title}]({_address(page)})**<br>{page.summary}<br><small>{names}</small>"
        # Side by side where there is room, and one above the other on a phone.
        box = '<div style="display:inline-block;vertical-align:middle;width:{}px;max-width:100%">'
        lines += [f"<div>{box.format(260)}{picture}</div>{box.format(560)}", "", text, ""]
        lines += ["</div></div>", ""]
    cell = _prose(chapter, *lines)
    cell["attachments"] = attachments
    return cell


def _symptoms(chapter: str, group: list[Page]) -> NotebookNode:
    """In HTML, because a Markdown table grows with its longest word, and off a phone's screen."""
    not_math = {ord(sign): f"&#{ord(sign)};" for sign in "$\\"}
    rows = [
        f"<tr><td><code>{html.escape(symptom, quote=False).translate(not_math)}</code></td>"
        f'<td><a href="{_address(page)}">{page.topic}</a></td></tr>'
        for page in group
        for symptom in symptoms(page.topic)
    ]
    table = '<table style="width:100%;table-layout:fixed;overflow-wrap:break-word">'
    header = '<tr><th style="text-align:left;width:70%">You see</th>'
    header += '<th style="text-align:left">Read</th></tr>'
    heading = f"### {CHAPTERS[chapter]}"
    return _prose(f"symptoms-{chapter}", heading, "", table, header, *rows, "</table>")


def build_index() -> NotebookNode:
    book = pages()
    chapters = {name: list(group) for name, group in itertools.groupby(book, lambda p: p.chapter)}
    *links, last = (f"[{name}](#{name.capitalize()})" for name in chapters)
    count = sum(len(symptoms(page.topic)) for page in book)
    cells = [
        _prose("introduction", _INTRODUCTION.format(chapters=f"{', '.join(links)} and {last}")),
        nbformat.v4.new_code_cell(PASTE_SOURCE, id=PASTE_CELL),
        _prose("using", _USING_A_PAGE),
        *itertools.starmap(_chapter, chapters.items()),
        _prose("symptoms", _BY_SYMPTOM.format(count=count)),
        *(
            _symptoms(name, group)
            for name, group in chapters.items()
            if any(symptoms(page.topic) for page in group)
        ),
    ]
    index: NotebookNode = nbformat.v4.new_notebook(
        cells=cells, metadata=KERNEL_METADATA | {KEY: {}}
    )
    return index


def write_index() -> None:
    write_atomically(NOTEBOOKS / "index.ipynb", nbformat.writes(build_index()) + "\n")
