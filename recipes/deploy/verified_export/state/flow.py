"""Can what a cell holds reach an output? Read from the source, so sides that no call took count.

A *taint* is a set of paths into a value that lead to the state. The empty path is the value
itself. What is computed from a tainted value, or assigned under a tainted condition, is tainted.
"""

import ast
import dis
import inspect
import linecache
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from .cells import MISSING
from .ownership import is_users_code
from .watching import Function, Position, Site

Taint = frozenset[tuple[Any, ...]]
CLEAN, WHOLE = Taint(), Taint({()})
_ANY: Any = object()
_DEEPEST = 4
_INLINE = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>", "<module>")
_OVERWRITE = ("copy_", "zero_", "fill_", "clear")
_PUT = ("append", "appendleft", "extend", "insert", "update", "__setitem__")
_TAKE = ("pop", "popleft", "setdefault")


@dataclass(frozen=True, eq=False)
class Source:
    """A name by which code can reach the state."""

    name: str
    is_attribute: bool
    owner: Any
    """The object that has the attribute, or None for any."""
    path: tuple[Any, ...]


@dataclass(frozen=True)
class Reach:
    site: Site
    """The first line that reads the state on its way."""
    has_source: bool = True


class _Reached(Exception):
    pass


@lru_cache(maxsize=64)
def _definitions(source: str) -> dict[tuple[str, int], list[Any]]:
    found: dict[tuple[str, int], list[Any]] = defaultdict(list)
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            found[
                node.name, min([node.lineno, *(one.lineno for one in node.decorator_list)])
            ].append(node)
        elif isinstance(node, ast.Lambda):
            found["<lambda>", node.lineno].append(node)
    return found


def _body(code: CodeType, scope: dict[str, Any]) -> list[ast.stmt] | None:
    source = "".join(linecache.getlines(code.co_filename, scope))
    body: list[ast.stmt] = []
    for node in _definitions(source).get((code.co_name, code.co_firstlineno), ()):
        is_lambda = isinstance(node, ast.Lambda)
        body += [ast.copy_location(ast.Return(node.body), node.body)] if is_lambda else node.body
    return body or None


def _at(node: ast.expr) -> Position:
    return node.lineno, node.col_offset


def _inside(taint: Taint, key: Any) -> Taint:
    return Taint(p[1:] for p in taint if not p or _ANY in (key, p[0]) or p[0] == key)


def _whole(*taints: Taint) -> Taint:
    return WHOLE if any(taints) else CLEAN


def _key(node: ast.Attribute | ast.Subscript) -> Any:
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.slice.value if isinstance(node.slice, ast.Constant) else _ANY


def _as_attribute(node: ast.AST) -> ast.Attribute | None:
    """`getattr(a, "b")`, `setattr(a, "b", c)` and `a.__dict__["b"]`, as `a.b`."""
    match node:
        case (
            ast.Call(ast.Name("getattr" | "setattr"), [owner, ast.Constant(str(name)), *_])
            | ast.Call(ast.Attribute(owner, "register_buffer"), [ast.Constant(str(name)), *_])
            | ast.Subscript(ast.Attribute(owner, "__dict__" | "_buffers"), ast.Constant(str(name)))
            | ast.Subscript(ast.Call(ast.Name("vars"), [owner]), ast.Constant(str(name)))
        ):
            return ast.copy_location(ast.Attribute(owner, name, ast.Load()), node)
    return None


def _member(owner: Any, name: str) -> Any:
    value = inspect.getattr_static(owner, name, MISSING)
    if value is MISSING and isinstance(owner, nn.Module):
        return getattr(owner, name, MISSING)
    is_bound = isinstance(value, FunctionType) and name not in getattr(owner, "__dict__", ())
    return MethodType(value, owner) if is_bound else value


def _has(owner: Any, holder: Any) -> bool:
    if isinstance(holder, type):
        return holder in (owner.__mro__ if isinstance(owner, type) else type(owner).__mro__)
    return owner is holder or (isinstance(owner, ModuleType) and vars(owner) is holder)


class Flow:
    """Follows the `sources` through the `functions`, except where `is_new` says that a line reads
    only what this very call has put there. With `ends_anew`, so does any `[-1]`."""

    def __init__(
        self,
        functions: dict[CodeType, Function],
        sources: Iterable[Source],
        is_new: Callable[[CodeType, Position], bool] | None = None,
        ends_anew: Callable[[CodeType, Position], bool] | None = None,
    ) -> None:
        self._functions = {
            code: Function(one.scope, one.locals, set(one.callers))
            for code, one in functions.items()
        }
        self._sources, self._is_new, self._ends_anew = list(sources), is_new, ends_anew
        self._bodies: dict[CodeType, list[ast.stmt] | None] = {}
        self._taints: dict[Any, Taint] = defaultdict(Taint)
        self.reads: list[Site] = []
        self._getters: set[CodeType] = set()
        """Functions that only return the state."""
        self._resolved: set[tuple[Site, CodeType]] = set()
        self._grew = False

    def reach(self) -> Reach | None:
        self._grew = True
        try:
            while self._grew:
                self._grew = False
                for code in [code for code in self._functions if code.co_name not in _INLINE]:
                    self._code, self._function = code, self._functions[code]
                    if code not in self._bodies:
                        self._bodies[code] = _body(code, self._function.scope)
                    if body := self._bodies[code]:
                        match body:
                            case [ast.Return(ast.Name() | ast.Attribute() as only)]:
                                self._getters |= (
                                    {code} if self._from_sources(only, False) else set()
                                )
                        self._block(body, bool(self._taints["called", code]))
                    elif line := self._loads_blindly():
                        return Reach((code, line), has_source=False)
        except _Reached:
            return Reach(self.reads[0])
        return None

    def _loads_blindly(self) -> int | None:
        names = {source.name for source in self._sources}
        for one in dis.get_instructions(self._code):
            if (
                one.opname.startswith("LOAD_")
                and isinstance(one.argval, str)
                and one.argval in names
            ):
                line = (one.positions and one.positions.lineno) or self._code.co_firstlineno
                if not (self._is_new and self._is_new(self._code, (line, 0))):
                    return line
        return None

    def _add(self, key: Any, taint: Taint) -> None:
        if not (taint := Taint(path[:_DEEPEST] for path in taint)) <= self._taints[key]:
            self._taints[key] |= taint
            self._grew = True

    def _variable(self, name: str) -> Any:
        is_local = name in self._code.co_varnames and name not in self._code.co_cellvars
        return (self._code, name) if is_local else ("shared", name)

    def _objects(self, node: ast.AST) -> list[Any]:
        """What `node` stood for when the function ran, if that is known."""
        if isinstance(node, ast.Name):
            if seen := self._function.locals.get(node.id):
                return list(seen.values())
            is_global = node.id in self._function.scope and node.id not in self._code.co_varnames
            return [self._function.scope[node.id]] if is_global else []
        if isinstance(node, ast.Attribute):
            found = [_member(owner, node.attr) for owner in self._objects(node.value)]
            is_known = not any(one is MISSING or inspect.isdatadescriptor(one) for one in found)
            return found if is_known else []
        return []

    def _from_sources(self, node: ast.Name | ast.Attribute, is_called: bool) -> Taint:
        found = set()
        for source in self._sources:
            if isinstance(node, ast.Name):
                is_it = not source.is_attribute and node.id == source.name
                is_it &= source.owner is self._code or self._variable(node.id)[0] == "shared"
            elif is_it := source.is_attribute and node.attr == source.name:
                owners = self._objects(node.value)
                is_it = any(_has(o, source.owner) for o in owners) if owners else not is_called
            if is_it and not (self._is_new and self._is_new(self._code, _at(node))):
                found.add(source.path)
        return Taint(found)

    def _value(self, node: ast.AST | None, is_called: bool = False) -> Taint:
        if node is None:
            return CLEAN
        if isinstance(node, ast.Name | ast.Attribute) and (
            own := self._from_sources(node, is_called)
        ):
            self.reads.append((self._code, node.lineno))
        else:
            own = CLEAN
        match node:
            case ast.Name(name):
                return own | self._taints[self._variable(name)]
            case ast.Attribute(_, "device" | "dtype"):
                return CLEAN
            case ast.Attribute(owner, name):
                owners = [id(one) for one in self._objects(owner)]
                keys = [None, *owners] if owners else [] if is_called else [_ANY]
                stored = (self._taints["attribute", name, key] for key in keys)
                above = self._value(owner)
                return own.union(*stored, _whole(above) if is_called else _inside(above, name))
            case ast.Subscript(owner, index):
                if attribute := _as_attribute(node):
                    return self._value(attribute)
                if self._is_newest(node):
                    return CLEAN
                return _inside(self._value(owner), _key(node)) | _whole(self._value(index))
            case ast.Call():
                return self._call(node)
            case ast.NamedExpr(target, value):
                self._assign(target, taint := self._value(value))
                return taint
            case ast.Yield(value) | ast.YieldFrom(value):
                self._return(self._value(value) | self._control)
                return CLEAN
        return _whole(*map(self._value, ast.iter_child_nodes(node)))

    def _is_newest(self, node: ast.Subscript) -> bool:
        if not (self._ends_anew and isinstance(node.value, ast.Name | ast.Attribute)):
            return False
        is_end = ast.unparse(node.slice) == "-1" and self._ends_anew(self._code, _at(node))
        return is_end and bool(self._from_sources(node.value, False))

    def _callees(self, node: ast.Call) -> Iterator[CodeType]:
        """The model's functions that `node` calls, of which some may never have run."""
        for target in self._objects(node.func):
            called = target
            if not isinstance(target, FunctionType | MethodType | type):
                called = _member(target, "forward" if isinstance(target, nn.Module) else "__call__")
            function = inspect.unwrap(called.__func__ if isinstance(called, MethodType) else called)
            if not isinstance(function, FunctionType):
                continue
            if (code := function.__code__) not in self._functions:
                if not is_users_code(code.co_filename):
                    continue
                is_bound = isinstance(called, MethodType) and code.co_argcount
                known = {code.co_varnames[0]: {0: called.__self__}} if is_bound else {}
                self._functions[code], self._grew = Function(function.__globals__, known), True
            if (site := (self._code, node.lineno)) not in self._functions[code].callers:
                self._functions[code].callers.add(site)
                self._grew = True
            self._resolved.add((site, code))
            yield code

    def _call(self, node: ast.Call, is_statement: bool = False) -> Taint:
        func = node.func
        name = func.attr if isinstance(func, ast.Attribute) else getattr(func, "id", "")
        if attribute := _as_attribute(node):
            if name == "getattr":
                return self._value(attribute)
            self._assign(attribute, _whole(*map(self._value, node.args[1:])))
            return CLEAN
        given = [*node.args, *(one.value for one in node.keywords if one.arg != "out")]
        passed = CLEAN.union(*map(self._value, given))
        match node:
            case ast.Call(ast.Attribute(owner, "get"), [ast.Constant(key), *_]):
                called = _inside(self._value(owner), key)
            case _:
                called = CLEAN if name in _OVERWRITE else self._value(func, is_called=True)
        callees = list(self._callees(node))
        for code in callees:
            self._add(("called", code), self._control)
            count = code.co_argcount + code.co_kwonlyargcount
            count += bool(code.co_flags & inspect.CO_VARARGS)
            count += bool(code.co_flags & inspect.CO_VARKEYWORDS)
            for parameter in set(code.co_varnames[:count]) - {"self", "cls"}:
                is_shared = parameter in code.co_cellvars
                self._add(("shared" if is_shared else code, parameter), passed)
        effect = _whole(passed, self._control)
        for one in node.keywords:
            if one.arg == "out":
                self._assign(one.value, effect)
        in_place = name.endswith("_") and not name.endswith("__")
        if effect and not callees:
            receivers = [func.value] if isinstance(func, ast.Attribute) else []
            if any(isinstance(o, ModuleType) for one in receivers for o in self._objects(one)):
                receivers = node.args[:1] if in_place else []
            elif name in ("next", "setattr") and not receivers:
                receivers = node.args[:1]
            elif not (is_statement or in_place or name in (*_TAKE, *_PUT)):
                receivers = []
            for receiver in receivers:
                self._assign(receiver, effect, in_place=in_place)
        result = CLEAN if name in _PUT and not callees else _whole(passed, called)
        if self._is_new and self._is_new(self._code, _at(node)):
            callees = [code for code in callees if code not in self._getters]
        return result.union(*(self._taints["returned", code] for code in callees))

    def _assign(self, target: ast.AST, taint: Taint, in_place: bool = False) -> None:
        if not (taint := taint | self._control):
            return
        target = _as_attribute(target) or target
        if isinstance(target, ast.Name | ast.Attribute):
            name = target.id if isinstance(target, ast.Name) else target.attr
            # What is put back into the state is read from there, under the sources' own rules.
            if self._is_new and any(source.name == name for source in self._sources):
                return
            if () in self._from_sources(target, False):
                return
        match target:
            case ast.Name(name):
                if in_place and self._variable(name)[0] != "shared":
                    raise _Reached  # a local tensor may be a weight, or a view of the output
                self._add(self._variable(name), taint)
            case ast.Attribute(owner, "data"):
                self._assign(owner, taint, in_place=True)
            case ast.Attribute(owner, name):
                owners = self._objects(owner)
                for key in [_ANY, *(map(id, owners) if owners else [None])]:
                    self._add(("attribute", name, key), taint)
                if any(is_read_by_torch(one, name) for one in owners):
                    raise _Reached
            case ast.Subscript(owner, index):
                inner = Taint((_key(target), *path) for path in taint)
                self._assign(owner, inner | _whole(self._value(index)), in_place)
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:
                    self._assign(part, _inside(taint, _ANY))
            case ast.Call() if self._getters & {*self._callees(target)}:
                pass
            case ast.Starred(part) | ast.Call(ast.Attribute(part)):
                self._assign(part, _whole(taint), in_place)

    def _return(self, taint: Taint) -> None:
        self._add(("returned", self._code), taint)
        for caller in self._function.callers if taint else ():
            if caller is None:
                raise _Reached
            if (caller, self._code) in self._resolved:
                continue
            code, line = caller
            while code.co_name in _INLINE and (above := self._functions[code].callers - {None}):
                code, line = next(filter(None, above))
            self._add(("result", code, line), taint)

    def _evaluate(self, node: ast.expr | None) -> Taint:
        """As `_value`, with what the functions that ran on these lines returned."""
        lines = range(node.lineno, (node.end_lineno or node.lineno) + 1) if node else ()
        results = CLEAN.union(*(self._taints["result", self._code, line] for line in lines))
        if results and isinstance(node, ast.Call):
            for part in [*node.args, *(one.value for one in node.keywords)]:
                if any(isinstance(one, ast.Call | ast.Attribute) for one in ast.walk(part)):
                    self._control, before = WHOLE, self._control
                    self._call(node, is_statement=False)
                    self._control = before
                    break
        return self._value(node) | results | _whole(results)

    def _block(self, body: list[ast.stmt], controlled: bool) -> bool:
        """Whether the state decides if the code after `body` runs."""
        leaves = False
        for statement in body:
            self._control = WHOLE if controlled or leaves else CLEAN
            leaves |= self._statement(statement, controlled or leaves)
        return leaves

    def _statement(self, node: ast.stmt, controlled: bool) -> bool:
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                for target, value in zip(targets, values, strict=True):
                    self._assign(target, self._evaluate(value))
            case ast.Assign(targets, value):
                for target in targets:
                    self._store(target, self._evaluate(value))
            case ast.AnnAssign(target, _, value):
                self._store(target, self._evaluate(value))
            case ast.AugAssign(target, _, value):
                self._store(target, _whole(self._value(target), self._evaluate(value)))
            case ast.Delete(targets):
                for target in targets:
                    self._store(target, CLEAN)
            case ast.Expr(value):
                self._evaluate(value)
                if isinstance(value, ast.Call):
                    self._call(value, is_statement=True)
            case ast.Return(value):
                if not (value is None or (isinstance(value, ast.Constant) and value.value is None)):
                    self._return(self._evaluate(value) | self._control)
                return controlled
            case ast.Break() | ast.Continue():
                return controlled
            case ast.Raise() if controlled:
                raise _Reached
            case ast.Assert(test) if self._evaluate(test):
                raise _Reached
            case ast.If(test, body, orelse) | ast.While(test, body, orelse):
                decides = bool(self._evaluate(test)) or controlled
                return self._branches(node, [body, orelse], decides)
            case ast.For(target, iterable, body, orelse):
                self._assign(target, taint := _whole(self._evaluate(iterable)))
                return self._branches(node, [body, orelse], bool(taint) or controlled)
            case ast.Match(subject, cases):
                tests = [subject, *(case.guard for case in cases)]
                decides = any(map(self._evaluate, tests)) or controlled
                return self._branches(node, [case.body for case in cases], decides)
            case ast.With(items, body):
                for item in items:
                    taint = self._evaluate(item.context_expr)
                    if item.optional_vars:
                        self._assign(item.optional_vars, taint)
                return self._block(body, controlled)
            case ast.Try(body, handlers, orelse, finalbody):
                count = len(self.reads)
                leaves = self._block([*body, *orelse, *finalbody], controlled)
                decides = controlled or len(self.reads) > count
                return self._branches(node, [one.body for one in handlers], decides) or leaves
        return False

    def _store(self, target: ast.expr, taint: Taint) -> None:
        index = self._value(target.slice) if isinstance(target, ast.Subscript) else CLEAN
        self._assign(target, taint | _whole(index))

    def _branches(self, node: ast.stmt, bodies: list[list[ast.stmt]], controlled: bool) -> bool:
        leaves = sum(self._block(body, controlled) for body in bodies) > 0
        if leaves and isinstance(node, ast.For | ast.While):
            self._block(node.body, True)
            return any(isinstance(one, ast.Return) for one in ast.walk(node))
        return leaves


def is_read_by_torch(owner: Any, name: str) -> bool:
    """Whether this is a weight, or a setting of a layer of torch's, whose code is not followed."""
    if not isinstance(owner, nn.Module):
        return False
    if name == "training" or name in dict(owner.named_parameters(recurse=False)):
        return True
    forward = type(owner).forward
    is_torchs = forward.__module__.startswith("torch.")
    return is_torchs and name in getattr(getattr(forward, "__code__", None), "co_names", ())
