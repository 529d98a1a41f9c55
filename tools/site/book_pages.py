"""The notebooks, their chapters, the home page and the search page."""

import base64
import html
from collections.abc import Iterator

import nbformat
from markdown_it import MarkdownIt

from tools.index import _key_figure, _thumbnail
from tools.site.cause_pages import links_to_causes
from tools.site.document import ERRORS, MANUAL, RECIPES, Document, Part, blocks, contents, fenced
from torchbook.content.catalogue import CHAPTERS, Page
from torchbook.content.search import text_of
from torchbook.why.guesses import check_offered_by

ERRORS_HEADING = "Errors that lead here"
_BOX = """\
<form class="ask" action="search.html" role="search">
<label for="ask">Paste an error or a whole traceback, or say what you are doing</label>
<textarea id="ask" rows="4" spellcheck="false" autocapitalize="off"
placeholder="RuntimeError: CUDA out of memory. Tried to allocate 20.00 MiB"></textarea>
<p><button>Look it up</button> <small>It is read in your browser, and sent nowhere.</small></p>
</form>"""
_RESULTS = """\
<div id="results" aria-live="polite"></div>
<noscript><p>The search needs JavaScript. Without it, see
<a href="causes/index.html">the list of errors</a>.</p></noscript>"""


def _chapter(name: str) -> Part:
    return Part(name.capitalize(), f"{name}/index")


def _notebook(page: Page) -> Document:
    notebook = nbformat.read(page.path, 4)
    for cell in notebook.cells:
        if cell.metadata.get("jupyter", {}).get("source_hidden"):
            cell.metadata["tags"] = ["hide-input"]
    links = [f'<a href="{page.path.name}" download>Download the notebook</a>']
    links += [f"[Recipe `{name}`](../recipes/{name}.html)" for name in page.recipes]
    title, _, opening = notebook.cells[0].source.partition("\n")
    notebook.cells[0].source = blocks(title, "{.page-links}\n" + " ".join(links), opening)
    if errors := links_to_causes(page):
        section = blocks(f"## {ERRORS_HEADING}", errors)
        notebook.cells.append(nbformat.v4.new_markdown_cell(section))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    name = f"{page.chapter}/{page.topic}"
    return Document(
        name,
        nbformat.writes(notebook),
        page.summary.replace("`", ""),
        kind="page",
        text=text_of(page),
        check=check_offered_by(page),
        suffix=".ipynb",
        part=_chapter(page.chapter),
        figures=[
            output.metadata.get("image/png", {}).get("alt", "A figure")
            for output in outputs
            if "image/png" in output.get("data", {})
        ],
        files={
            f"{name}.ipynb": page.path.read_bytes(),
            f"{name}.png": base64.b64decode(_thumbnail(_key_figure(page)[1])),
        },
    )


def _cards(group: list[Page], folder: str) -> str:
    inline = MarkdownIt().renderInline
    cards = (
        f'<li><img src="{folder}{page.topic}.png" alt="{html.escape(_key_figure(page)[2])}" '
        f'loading="lazy"><a href="{folder}{page.topic}.html">{inline(page.title)}</a> '
        f"{inline(page.summary)}</li>"
        for page in group
    )
    return fenced("{raw} html", "\n".join(['<ul class="cards">', *cards, "</ul>"]))


def _heading(chapter: str) -> str:
    about = CHAPTERS[chapter]
    return f"{chapter.capitalize()}: {about[0].lower()}{about[1:]}"


def book_documents(book: list[Page]) -> Iterator[Document]:
    yield from map(_notebook, book)
    chapters = {name: [page for page in book if page.chapter == name] for name in CHAPTERS}
    for name, group in chapters.items():
        order = contents(page.topic for page in group)
        source = blocks(f"# {_heading(name)}", _cards(group, ""), order)
        yield Document(_chapter(name).name, source, CHAPTERS[name])
    summary = (
        "Each page reproduces a real PyTorch or ONNX problem, explains it, fixes it and asserts "
        "the fix."
    )
    home = blocks(
        "# Torchbook",
        f"{summary} To run the pages yourself, [install the book](README.md).",
        fenced("{raw} html", _BOX),
        *(
            blocks(f"## {_heading(name)}", _cards(group, f"{name}/"))
            for name, group in chapters.items()
        ),
        "## By symptom",
        "[The list of errors](causes/index.html) has each message that the book knows, with its "
        "cause and its fix.",
        contents((_chapter(name).entry for name in chapters), "Chapters"),
        contents([ERRORS.entry, RECIPES.entry, MANUAL.entry], "Look up"),
    )
    yield Document("index", home, summary)
    search = blocks("# Search", fenced("{raw} html", _BOX + _RESULTS))
    yield Document("search", search, in_side_bar=False)
