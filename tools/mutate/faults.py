"""The faults that can be planted in a recipe, and a choice among them that seldom changes."""

import ast
import copy
import hashlib
import itertools
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torchbook.content.recipe_bundle import source_files
from torchbook.files import RECIPES

_AXIS_TAKERS = {
    *("sum", "mean", "amax", "argmax", "cumsum", "softmax", "log_softmax", "logsumexp", "flip"),
    *("flatten", "squeeze", "unsqueeze", "unbind", "movedim", "transpose", "gather", "size"),
}
_MASKERS = {"masked_fill", "clamp", "clip", "tril", "triu"}
_OPPOSITES: dict[type[ast.AST], type[ast.cmpop]] = {
    ast.Lt: ast.GtE,
    ast.LtE: ast.Gt,
    ast.Gt: ast.LtE,
    ast.GtE: ast.Lt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
}


@dataclass(frozen=True)
class Fault:
    file: Path
    line: int
    kind: str
    where: str
    """The function that holds it."""
    before: str
    after: str
    source: bytes
    """The whole file, with the fault."""

    @property
    def name(self) -> str:
        """Free of line numbers, so that edits elsewhere leave it alone."""
        file = self.file.relative_to(RECIPES).as_posix()
        return f"{file} {self.where}: {self.before} => {self.after}"


def _integer(node: ast.AST) -> int | None:
    text = ast.unparse(node)
    return int(text) if text.removeprefix("-").isdecimal() else None


def _other_axis(node: ast.Call) -> Iterator[ast.expr]:
    name = getattr(node.func, "attr", "")
    changed = copy.deepcopy(node)
    words = [word for word in changed.keywords if word.arg in ("dim", "axis")]
    if words and (axis := _integer(words[0].value)) is not None:
        words[0].value = ast.Constant(0 if axis else 1)
    elif name == "permute" and len(node.args) > 1:
        changed.args[-2:] = changed.args[-2:][::-1]
    elif name in _AXIS_TAKERS and node.args and (axis := _integer(node.args[0])) is not None:
        changed.args[0] = ast.Constant(0 if axis else 1)
    else:
        return
    yield changed


def _changes(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    match node:
        case ast.Call(func=ast.Attribute(attr=name, value=value)):
            yield from (("swapped axis", changed) for changed in _other_axis(node))
            if name in _MASKERS and ast.unparse(value) not in ("torch", "np"):
                yield "dropped mask", value
        case ast.Call(func=ast.Name(id="min" | "max" | "any" | "all" as name)):
            other = {"min": "max", "max": "min", "any": "all", "all": "any"}[name]
            yield "reversed choice", ast.Call(ast.Name(other), node.args, node.keywords)
        case ast.BinOp(op=ast.Add() | ast.Sub(), right=ast.Constant(value=1)):
            yield "off by one", node.left
        case ast.BinOp(op=ast.Sub()):
            yield "wrong sign", ast.BinOp(node.left, ast.Add(), node.right)
        case ast.BinOp(op=ast.BitAnd()):
            yield "dropped mask", node.left
        case ast.Subscript(slice=ast.Slice(lower=ast.Constant(value=int(start))) as cut):
            later = ast.Slice(ast.Constant(start + 1), cut.upper, cut.step)
            yield "off by one", ast.Subscript(node.value, later)
        case ast.Compare(ops=[op]) if type(op) in _OPPOSITES:
            yield (
                "reversed test",
                ast.Compare(node.left, [_OPPOSITES[type(op)]()], node.comparators),
            )
        case ast.UnaryOp(op=ast.Not() | ast.Invert()):
            yield "reversed test", node.operand


def _edits(node: ast.AST) -> Iterator[tuple[str, ast.AST, ast.expr]]:
    """The kind of each fault, the expression to replace, and what replaces it."""
    yield from ((kind, node, changed) for kind, changed in _changes(node))
    if isinstance(node, ast.If | ast.IfExp) and not isinstance(node.test, ast.NamedExpr):
        yield "skipped branch", node.test, ast.Constant(False)
    if isinstance(node, ast.For | ast.comprehension):
        rest = ast.parse(f"[*({ast.unparse(node.iter)})][:-1]", mode="eval").body
        yield "off by one", node.iter, rest


def _aims_a_signal(node: ast.AST) -> bool:
    """With a fault in such a test, the signal would reach the processes of whoever runs this."""
    return isinstance(node, ast.If) and any(
        ast.unparse(call.func) in ("os.kill", "os.killpg")
        for call in ast.walk(node)
        if isinstance(call, ast.Call)
    )


def _logic(node: ast.AST, where: str = "") -> Iterator[tuple[str, ast.AST]]:
    """What functions compute. The wording of a message is not logic."""
    if isinstance(node, ast.Raise | ast.JoinedStr | ast.arguments) or _aims_a_signal(node):
        return
    if where:
        yield where, node
    for child in ast.iter_child_nodes(node):
        yield from _logic(child, where or (node.name if isinstance(node, ast.FunctionDef) else ""))


def faults_in(file: Path) -> Iterator[Fault]:
    source = file.read_bytes()
    starts = [0, *itertools.accumulate(map(len, source.splitlines(keepends=True)))]
    for where, parent in _logic(ast.parse(source)):
        for kind, node, changed in _edits(parent):
            assert isinstance(node, ast.expr) and node.end_lineno and node.end_col_offset
            start = starts[node.lineno - 1] + node.col_offset
            end = starts[node.end_lineno - 1] + node.end_col_offset
            before, after = ast.unparse(node), ast.unparse(changed)
            planted = source[:start] + f"({after})".encode() + source[end:]
            yield Fault(file, node.lineno, kind, where, before, after, planted)


def harmless() -> dict[str, str]:
    """Faults that change no behaviour which can be seen here, each with the reason."""
    return tomllib.loads(Path(__file__).with_name("harmless.toml").read_text("utf-8"))


def all_faults(recipe: Path) -> list[Fault]:
    return [f for file in source_files(recipe) if file.suffix == ".py" for f in faults_in(file)]


def choose(recipe: Path, count: int, seed: int = 0) -> list[Fault]:
    """`count` faults, of as many kinds as there are."""
    skipped = harmless()
    faults = list({f.name: f for f in all_faults(recipe) if f.name not in skipped}.values())
    faults.sort(key=lambda fault: hashlib.sha256(f"{seed} {fault.name}".encode()).digest())
    kinds: dict[str, list[Fault]] = {}
    for fault in faults:
        kinds.setdefault(fault.kind, []).append(fault)
    turns = itertools.chain.from_iterable(itertools.zip_longest(*kinds.values()))
    return [fault for fault in turns if fault][:count]
