"""What to do about a decision that no file can hold whole. The advice follows its kind."""

import ast
import linecache
from collections.abc import Sequence

from ...compare_models import Finding, Place
from ..decisions.paths import OTHER_OUTPUTS
from ..decisions.records import Asked, Guard
from ..fixes import ADVICE


def _statements_around(place: Place | None) -> list[ast.stmt]:
    """Those that hold the deciding line, outermost first."""
    file, line = (place and (place.library_line or place.line)) or ("", 0)
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # a notebook's cell may hold more than Python
        return []
    statements = (node for node in ast.walk(tree) if isinstance(node, ast.stmt))
    around = [node for node in statements if node.lineno <= line <= (node.end_lineno or 0)]
    # A body may stand on the line of its `if`.
    tests = (
        i
        for i, node in enumerate(around)
        if (getattr(node, "test", node).end_lineno or 0) >= line
        and isinstance(node, ast.If | ast.While)
    )
    return around[: next(tests, len(around)) + 1]


def only_raises(place: Place | None) -> bool:
    """Whether the line is an `assert`, or an `if` that does nothing but raise an error."""
    innermost = [None, *_statements_around(place)][-1]
    if isinstance(innermost, ast.If):
        return isinstance(innermost.body[-1], ast.Raise) and not innermost.orelse
    is_call = isinstance(innermost, ast.Expr) and isinstance(innermost.value, ast.Call)
    is_assert = is_call and ast.unparse(innermost).partition("(")[0].endswith(("_assert", "_check"))  # type: ignore[arg-type]
    return is_assert or isinstance(innermost, ast.Assert)


def is_whole_check(place: Place | None) -> bool:
    """Whether each condition on the line, if it fails, is enough to raise that error."""
    if not only_raises(place):
        return False
    check = _statements_around(place)[-1]
    needs_two = ast.And if isinstance(check, ast.If) else ast.Or
    parts = ast.walk(getattr(check, "test", check))
    return not any(isinstance(part, needs_two | ast.IfExp | ast.Not) for part in parts)


def _ends_a_loop(place: Place | None) -> bool:
    *outer, innermost = [None, *_statements_around(place)]
    leaves = isinstance(innermost, ast.If) and any(
        isinstance(one, ast.Break | ast.Return) for one in innermost.body + innermost.orelse
    )
    in_a_loop = any(isinstance(one, ast.For | ast.While) for one in outer)
    return isinstance(innermost, ast.While) or (leaves and in_a_loop)


def _advised(kind: str, cause: str, place: Place | None) -> Finding:
    return Finding.at(place, "export-data-dependent", cause, ADVICE[kind], "verified_export")


def undecided(place: Place | None, needs_a_number: bool) -> Finding:
    """An exporter stopped here for want of a value."""
    cause = "Python needs a tensor's values here, and the exporter could not follow each way"
    innermost = [None, *_statements_around(place)][-1]
    if isinstance(innermost, ast.For):
        return _advised("count", cause, place)
    kind = "loop" if _ends_a_loop(place) else "number" if needs_a_number else "branch"
    return _advised(kind, cause, place)


def unexported(place: Place | None) -> Finding:
    cause = "Python decides here by a tensor's values, but not while the model is being exported"
    return _advised("hidden", cause, place)


def missing_ways(guards: Sequence[Guard]) -> list[Finding]:
    """One finding for each line whose guard can stop an input that the model accepts."""
    findings = {}
    for guard in reversed([guard for guard in guards if guard.why]):
        decision = guard.decision
        if decision.by_sizes:
            kind, what = "size", "Python decides here by a size"
        elif decision.asked is Asked.INTEGER:
            kind = "count" if decision.by_count else "number"
            what = "Python takes a number from a tensor here"
        elif _ends_a_loop(decision.place):
            kind, what = "loop", "A tensor's values end this loop"
        elif decision.by_count or decision.if_empty is not None:
            kind, what = "selection", "Python decides here by how much a selection kept"
        else:
            kind, what = "branch", "Python decides here by a tensor's values"
        kind = "outputs" if guard.why == OTHER_OUTPUTS else kind
        findings[decision.where] = _advised(kind, f"{what}, and {guard.why}", decision.place)
    return list(reversed(findings.values()))
