"""Lay the documents out for Sphinx, run it, and put the finished site in place."""

import html
import io
import json
import posixpath
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.builders.html import StandaloneHTMLBuilder
from sphinx.util.console import strip_colors
from sphinx.util.docutils import docutils_namespace, patch_docutils

from tools.site.book_pages import book_documents
from tools.site.cause_pages import cause_documents
from tools.site.doctrees import adapt
from tools.site.document import Document
from tools.site.manual_pages import manual_documents
from tools.site.output_folder import earlier_files, install
from tools.site.recipe_pages import recipe_documents
from tools.site.search_index import SearchIndex, stemmer_module
from tools.site.why_tables import why_tables
from torchbook.content.catalogue import pages
from torchbook.errors import TorchbookError
from torchbook.files import write_atomically

_HERE = Path(__file__).resolve().parent
_ROOT = _HERE.parent.parent


class _Hooks:
    def __init__(self, site: dict[str, Document]) -> None:
        self._site = site
        self._side_bars: dict[str, str] = {}

    def on_read(self, app: Sphinx, tree: nodes.document) -> None:
        document = self._site[app.env.docname]
        adapt(tree, document, self._site)
        if not document.in_side_bar:
            app.env.metadata[document.name]["orphan"] = True

    def on_page(self, app: Sphinx, name: str, _: str, context: dict[str, Any], tree: Any) -> None:
        document = self._site[name]
        if summary := html.escape(document.summary):
            context["metatags"] += f'<meta name="description" content="{summary}">'
        context["part"] = document.part
        if not document.in_side_bar:
            mark = context["pathto"](document.part.name) if document.part else ""
            context["toctree"] = partial(self._shared, document, mark, context["toctree"])

    def _shared(
        self, document: Document, mark: str, side_bar: Callable[..., str], **options: Any
    ) -> str:
        """Making the same side bar anew for each cause would take a third of the build."""
        folder = posixpath.dirname(document.name)
        if folder not in self._side_bars:
            self._side_bars[folder] = side_bar(**options)
        entry = '<li class="toctree-l1{0}"><a class="reference internal{0}" href="{1}">'
        return self._side_bars[folder].replace(
            entry.format("", mark), entry.format(" current", mark)
        )


@contextmanager
def sphinx_for(
    site: dict[str, Document], scratch: Path, builder: str, warnings: TextIO
) -> Iterator[Sphinx]:
    """Sphinx, ready to build from `scratch`/sources into `scratch`/`builder`."""
    sources, output = scratch / "sources", scratch / builder
    shutil.copytree(_ROOT / "docs", sources / "docs", ignore=shutil.ignore_patterns("*.md"))
    for document in site.values():
        write_atomically(sources / f"{document.name}{document.suffix}", document.source)
    with patch_docutils(_HERE), docutils_namespace():
        app = Sphinx(sources, _HERE, output, scratch / "trees", builder, None, None, warnings)
        hooks = _Hooks(site)
        app.connect("doctree-read", hooks.on_read, priority=100)
        app.connect("html-page-context", hooks.on_page, priority=100)
        yield app


def _write_html(site: dict[str, Document], scratch: Path) -> Path:
    warnings = io.StringIO()
    with sphinx_for(site, scratch, "html", warnings) as app:
        assert isinstance(app.builder, StandaloneHTMLBuilder)
        app.builder.search = False  # its own search sends the query to the server
        app.build()
        index = SearchIndex()
        for document in site.values():
            if document.kind:
                index.add(document, app.env.get_doctree(document.name))
    if warnings.getvalue():
        said = strip_colors(warnings.getvalue()).replace(f"{app.srcdir}/", "")
        raise TorchbookError(f"The site was not built, because Sphinx warned:\n{said}")
    output = Path(app.outdir)
    for name, tables in (("search", index.tables()), ("why", why_tables())):
        text = json.dumps(tables, ensure_ascii=False, separators=(",", ":"))
        write_atomically(output / "_static" / f"{name}.json", text)
    write_atomically(output / "_static" / "stemmer.js", stemmer_module())
    return output


def whole_book() -> Iterator[Document]:
    book = pages()
    yield from book_documents(book)
    yield from manual_documents(_ROOT)
    yield from recipe_documents(book)
    yield from cause_documents(book)


def build(folder: Path, documents: Iterable[Document]) -> None:
    """`folder` is touched only once the new site is whole."""
    earlier_files(folder)  # a wrong folder is refused before the wait
    site = {document.name: document for document in documents}
    with tempfile.TemporaryDirectory() as scratch:
        output = _write_html(site, Path(scratch).resolve())
        for document in site.values():
            for address, content in document.files.items():
                write_atomically(output / address, content)
        install(output, folder)
