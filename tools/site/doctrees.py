"""What each parsed document needs before Sphinx writes it: links, anchors, formulas and figures."""

import posixpath
import re
from collections.abc import Mapping
from urllib.parse import quote, urlsplit

from docutils import nodes
from latex2mathml.converter import convert

from tools.site.document import Document
from torchbook.running.html_export import LEAST_SCALE


def _linked(path: str, document: Document) -> str:
    """The name that the file at `path`, seen from this document's own file, has in the site."""
    folder = posixpath.dirname(document.name)
    if document.suffix == ".ipynb":
        folder = f"notebooks/{folder}"
    target = posixpath.splitext(posixpath.normpath(posixpath.join(folder, path)))[0]
    return re.sub(r"^notebooks/|^(recipes/)\w+/(\w+).*", r"\1\2", target)


def _relink(tree: nodes.document, document: Document, site: Mapping[str, Document]) -> None:
    """A link to a file of the repository that the site does not hold becomes its text."""
    for link in list(tree.findall(nodes.reference)):
        scheme, host, path, _, anchor = urlsplit(link.get("refuri", ""))
        if host or scheme:
            continue
        link["internal"] = True
        if not path or path.endswith(".html"):
            continue
        name = _linked(path, document)
        if name in site:
            address = posixpath.relpath(name, posixpath.dirname(document.name) or ".")
            link["refuri"] = f"{address}.html" + f"#{anchor}" * bool(anchor)
        else:
            link.replace_self(link.children)


def _add_anchors(tree: nodes.document, document: Document) -> None:
    """Links are written for the anchors that GitHub gives the manual, and Jupyter the rest."""
    for section in tree.findall(nodes.section):
        heading = section[0].astext()
        if document.kind == "manual":
            anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        else:
            anchor = quote(heading.replace(" ", "-"), safe="?/:@!$&'()*+,;=")
        if anchor and anchor not in tree.ids:
            section["ids"].append(anchor)
            tree.ids[anchor] = section


def _typeset(tree: nodes.document) -> None:
    """Browsers draw MathML by themselves, where Sphinx would fetch MathJax from another host."""
    for kind, display in ((nodes.math, "inline"), (nodes.math_block, "block")):
        for formula in list(tree.findall(kind)):
            markup = convert(formula.astext(), display=display)
            formula.replace_self(nodes.raw("", markup, format="html"))


def _describe_figures(tree: nodes.document, document: Document) -> None:
    """MyST-NB drops the text that says what each figure shows."""
    figures = [
        one for one in tree.findall(nodes.image) if one.parent.get("mime_type") == "image/png"
    ]
    for figure, text in zip(figures, document.figures, strict=True):
        figure["alt"] = text


def _frame_figures(tree: nodes.document) -> None:
    """site.css lets a figure scroll in its frame, where shrinking would leave it illegible."""
    for figure in [one for one in tree.findall(nodes.image) if "width" in one]:
        least = LEAST_SCALE * float(figure["width"].removesuffix("px"))
        frame = f'<div class="frame" style="--least-width: {least:.0f}px">'
        place = figure.parent.index(figure)
        figure.parent.insert(place + 1, nodes.raw("", "</div>", format="html"))
        figure.parent.insert(place, nodes.raw("", frame, format="html"))


def adapt(tree: nodes.document, document: Document, site: Mapping[str, Document]) -> None:
    _relink(tree, document, site)
    _add_anchors(tree, document)
    _typeset(tree)
    _describe_figures(tree, document)
    _frame_figures(tree)
