"""What nbval and papermill would let through, caught by reading the page. conftest.py runs it."""

import ast
import base64
import builtins
import hashlib
import json
import re
from collections.abc import Iterator

from torchbook.content.catalogue import (
    Cell,
    Page,
    assigned_literals,
    helper_calls,
    source_of,
    tags_of,
)
from torchbook.content.records import KEY, records_in
from torchbook.page.lineage import Names
from torchbook.page.local_paths import without_local_paths

EXEMPT = "nbval-ignore-output"
FIGURE = "# Figure"
"""A cell that starts with this is stored folded, so that drawing code stays out of the way."""
MAX_CELL_LINES = 30
_EXITS = {"exit", "quit", "sys.exit", "os._exit", "SystemExit"}
_PARAMETER_RULES = {
    "device": "page.device()",
    "model": "page.model()",
    "output_dir": "page.folder()",
}


def _checks_something(tree: ast.AST) -> bool:
    calls = [*helper_calls(tree, "raises"), *helper_calls(tree, "shows_error")]
    return bool(calls) or any(isinstance(node, ast.Assert) for node in ast.walk(tree))


def _code_problems(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert):
            if node.msg is None:
                yield "an assert does not state its claim"
            if isinstance(node.test, ast.Constant | ast.Tuple):
                yield "an assert of a constant checks nothing"
        elif isinstance(node, ast.Name | ast.Attribute):
            if ast.unparse(node) in _EXITS:
                yield "an exit hides the failures after it"
            if ast.unparse(node) == "get_ipython":
                yield "a magic or shell escape can fail unnoticed"
        elif isinstance(node, ast.ImportFrom) and {a.name for a in node.names} & {"exit", "_exit"}:
            yield "an exit hides the failures after it"
        elif isinstance(node, ast.With):
            by_hand = any(isinstance(inner, ast.Raise) for inner in ast.walk(node))
            if by_hand and any(helper_calls(node, "raises")):
                yield "an error raised by hand is not reproduced"


def _output_problems(cell: Cell) -> Iterator[str]:
    for output in cell["outputs"]:
        if output["output_type"] == "error" or output.get("name") == "stderr":
            yield "it stores an error or a warning; show it with page.raises or page.shows_error"
        data = dict(output.get("data", {}))
        if png := data.pop("image/png", None):
            digest = hashlib.sha256(base64.b64decode("".join(png))).hexdigest()[:16]
            if records_in([output], "figure") != [{"sha256": digest}]:
                yield "its image is not the one that draw.show made"
        text = json.dumps([data, output.get("text"), output.get("metadata")], ensure_ascii=False)
        if without_local_paths(text) != text:
            yield "its output holds a path of this machine"


def _cell_problems(cell: Cell, number: int, after_check: bool) -> Iterator[str]:
    source, tags = source_of(cell), tags_of(cell)
    if cell["execution_count"] != number:
        yield "it was not executed in order; run `make record`"
    if set(tags) - {"parameters", EXEMPT} or re.search("NBVAL_|PYTEST_VALIDATE", source):
        yield f"the only tags allowed are parameters and {EXEMPT}; use page.raises for an error"
    if source.count("\n") >= MAX_CELL_LINES:
        yield f"it is longer than {MAX_CELL_LINES} lines"
    yield from _output_problems(cell)
    tree = ast.parse(source)
    yield from _code_problems(tree)
    is_figure = source.startswith(FIGURE)
    if "draw.show(" in source and not is_figure and "page.can_run(" not in source:
        yield f"drawing belongs in a cell of its own that starts with `{FIGURE}: ...`"
    if EXEMPT in tags and not (_checks_something(tree) or (is_figure and after_check)):
        yield "it is exempt from comparison and asserts nothing"
    if records_in(cell["outputs"], "figure") and not (after_check or _checks_something(tree)):
        yield "neither it nor the cell before asserts the data behind its figure"


def _parameter_problems(code: list[Cell]) -> Iterator[str]:
    if [n for n, cell in enumerate(code) if "parameters" in tags_of(cell)] != [0] or len(code) < 2:
        yield "the first code cell, and no other, must have the tag parameters"
        return
    source = source_of(code[0])
    try:
        defaults = assigned_literals(source)
    except ValueError:
        yield "parameters must be literals"
        return
    if any(type(value) not in (bool, int, float, str, list) for value in defaults.values()):
        yield "a parameter must be a bool, int, float, str or list"
    for line in source.splitlines():
        if line.count("=") != 1 or "  # " not in line:
            yield f"papermill needs one line, one `=` and a comment per parameter: {line}"
    calls = helper_calls(ast.parse(source_of(code[1])), "check_parameters")
    rules = {word.arg: ast.unparse(word.value) for call in calls for word in call.keywords}
    if set(rules) != set(defaults):
        yield "the second code cell must pass each parameter to page.check_parameters"
    if re.search(r"page\.(load_model|call_spec|load_pretrained)\(model", source_of(code[1])):
        yield "load the model in the cell that reports on it, so that this cell can be rerun alone"
    for name, rule in _PARAMETER_RULES.items():
        if rules.get(name, rule) != rule:
            yield f"on every page, {name} is checked by {rule}"


def _prose_problems(page: Page) -> Iterator[str]:
    first = page.notebook["cells"][0]
    if first["cell_type"] != "markdown" or not source_of(first).startswith("# "):
        yield "the page must open with its title"
    facts = page.notebook["metadata"].get(KEY, {})
    if not facts.get("summary") or not facts.get("keywords"):
        yield f"metadata.{KEY} needs a summary and keywords"
    in_chinese = {bool(re.search("[\u3400-\u9fff]", one)) for one in facts.get("questions", [])}
    if in_chinese != {True, False}:
        yield f"metadata.{KEY} needs questions, in English and in Chinese"
    prose = "\n".join(map(source_of, page.cells("markdown")))
    anchors = {heading.replace(" ", "-") for heading in re.findall(r"^#+ (.+)", prose, re.M)}
    for anchor in sorted(set(re.findall(r"\]\(#([^)]+)\)", prose)) - anchors):
        yield f"the link to #{anchor} does not lead to a heading"
    for cell in page.cells("markdown"):
        for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", source_of(cell)):
            if not link.endswith(".ipynb") or not (page.path.parent / link).is_file():
                yield f"the link to {link} does not lead to a page"
        if "$" in re.sub(r"```.*?```|`[^`]*`", "", source_of(cell), flags=re.DOTALL):
            yield "the HTML export has no MathJax; write formulas as code"


def first_fix(page: Page) -> str | None:
    """The first Python snippet of the page's opening."""
    found = re.search(r"^```python\n(.*?)^```", source_of(page.notebook["cells"][0]), re.M | re.S)
    return found[1] if found else None


def _first_fix_problems(page: Page) -> Iterator[str]:
    """tests/book/test_first_fixes.py runs it. This catches the usual faults at once."""
    try:
        statements = ast.parse(first_fix(page) or "").body
    except SyntaxError:
        yield "the opening's first snippet is not valid Python"
        return
    if all(isinstance(one, ast.Import | ast.ImportFrom) for one in statements):
        yield "the opening needs a fix in Python that can be pasted into an empty script"
    names = Names.of(statements)
    if unknown := sorted(names.reads - names.writes - set(dir(builtins))):
        yield f"the opening's first snippet does not define {', '.join(unknown)}"
    if re.search(r"from torchbook import|torchbook\.(page|draw)", first_fix(page) or ""):
        yield "the opening's first snippet must do without the helpers of pages"


def lint(page: Page) -> list[str]:
    code = page.cells("code")
    trees = []
    for number, cell in enumerate(code, 1):
        try:
            trees.append(ast.parse(source_of(cell)))
        except SyntaxError:
            return [f"cell {number}: a magic or shell escape can fail unnoticed; write Python"]
    problems = [*_prose_problems(page), *_first_fix_problems(page), *_parameter_problems(code)]
    for number, cell in enumerate(code, 1):
        after_check = number > 1 and _checks_something(trees[number - 2])
        problems += [f"cell {number}: {one}" for one in _cell_problems(cell, number, after_check)]
    if not any(map(_checks_something, trees)):
        problems.append("the page asserts nothing")
    return list(dict.fromkeys(problems))
