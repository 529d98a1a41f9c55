"""A notebook as one HTML file that loads nothing."""

import copy
import html
import re

from jinja2 import DictLoader
from nbconvert import HTMLExporter
from nbformat import NotebookNode

LEAST_SCALE = 0.8
"""A figure scrolls rather than shrink below this, at which its smallest labels have 9 px."""
# The stock template takes require.js, MathJax and Mermaid from the network. Pages use none.
_TEMPLATE = """
{% extends 'lab/index.html.j2' %}
{% block html_head_js %}
<style>
.jp-RenderedMarkdown pre { font-family: var(--jp-code-font-family) !important; font-size: 13px; }
.jp-RenderedMarkdown .highlight { margin: 0 0 1em 1em; }
body pre, body .jp-RenderedMarkdown { overflow-x: auto; }
body .jp-OutputArea-output pre { word-break: normal; }
</style>
{% endblock %}
{% block html_head_js_mathjax %}{% endblock %}
{% block html_head_js_mermaidjs %}{% endblock %}
"""
_NO_DESCRIPTION = '<img alt="No description has been provided for this image"'
_LINK_TO_PAGE = re.compile(r"\[([^\]]+)\]\(([\w./]+)\.ipynb([^)]*)\)")


def to_html(
    notebook: NotebookNode, title: str, theme: str = "light", *, link_pages: bool = False
) -> str:
    """A link to another page becomes its text, or with `link_pages` a link to that page's HTML."""
    notebook = copy.deepcopy(notebook)
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = _LINK_TO_PAGE.sub(
                r"[\1](\2.html\3)" if link_pages else r"\1", cell.source
            )
        elif cell.metadata.get("jupyter", {}).get("source_hidden"):
            cell.metadata["transient"] = {"remove_source": True}
    exporter = HTMLExporter(
        extra_loaders=[DictLoader({"page.html.j2": _TEMPLATE})],
        template_file="page.html.j2",
        theme=theme,
    )
    markup = exporter.from_notebook_node(notebook, {"metadata": {"name": title}})[0]
    return _with_legible_figures(markup, notebook)


def _with_legible_figures(markup: str, notebook: NotebookNode) -> str:
    """nbconvert drops the text that says what a figure shows, and shrinks it without limit."""
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    for output in outputs:
        if "image/png" in output.get("data", {}):
            figure = output.metadata.get("image/png", {})
            text = html.escape(figure.get("alt", "A figure"))
            least = f"min-width: {LEAST_SCALE * figure.get('width', 0):.0f}px"
            markup = markup.replace(_NO_DESCRIPTION, f'<img alt="{text}" style="{least}"', 1)
    return markup
