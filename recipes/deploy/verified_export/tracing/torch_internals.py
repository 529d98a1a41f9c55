"""The tracing's uses of torch's private API. If a hook moves, the export goes on without it:
the probes then find shape conditions unaided, and a failure may be reported without its line."""

import contextlib
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.onnx._internal.exporter._errors import DispatchError
from torch.onnx.errors import UnsupportedOperatorError

from ...compare_models import Place, causes_of, current_place, in_model_code, place_of_lines
from ...onnx_export import to_onnx
from ..decisions.deciding import is_own
from ..sizes.conditions import Question

_MOVED = (AttributeError, TypeError, KeyError)
NEEDS_A_VALUE = (GuardOnDataDependentSymNode, DataDependentOutputException)
UNTRANSLATED = (DispatchError, UnsupportedOperatorError)


def unwrap_compiled(module: nn.Module) -> nn.Module | None:
    """The eager module behind `torch.compile(module)`."""
    return dict(module.named_children()).get("_orig_mod")


def undo_compile_in_place(module: nn.Module) -> bool:
    """`module.compile()` leaves a function that is bound to the module it was called on."""
    return vars(module).pop("_compiled_call_impl", None) is not None


def _expression(symbolic: Any) -> Any:
    return symbolic.node.expr


def _shape_env_expressions(size: Any) -> list[str]:
    env = size.node.shape_env
    found = [guard.expr for guard in env.guards]
    found += [one.expr for asserts in env.deferred_runtime_asserts.values() for one in asserts]
    texts = [str(expression) for expression in found]
    texts += [f"Eq({symbol}, {value})" for symbol, value in env.replacements.items()]
    fixed = {s: span.lower for s, span in env.var_to_range.items() if span.lower == span.upper}
    return texts + [f"Eq({symbol}, {value})" for symbol, value in fixed.items()]


@contextlib.contextmanager
def recording_shape_conditions(
    tensors: Sequence[Tensor],
    axes: Sequence[dict[int, str]],
    report: Callable[[Question], object],
    pinned: Callable[[FrameType], object],
) -> Iterator[None]:
    """While the default exporter traces, report each condition on sizes that it assumes.

    A condition is SymPy text over the axes' names. It has a place if the model's code asked.
    `pinned` is told of each frame in which a size becomes a plain number.
    """
    sizes = [
        (t.shape[i], name)
        for t, named in zip(tensors, axes, strict=True)
        for i, name in named.items()
    ]
    sizes = [(size, name) for size, name in sizes if isinstance(size, torch.SymInt)]
    names: dict[str, str] = {}
    with contextlib.suppress(*_MOVED):
        names = {str(_expression(size)): name for size, name in sizes}

    def named(text: str) -> str:
        return re.sub(r"\b[su]\d+\b", lambda symbol: names.get(symbol[0], "?"), text)

    def watch(kind: type, method: str, template: str) -> contextlib.AbstractContextManager[None]:
        original = getattr(kind, method)

        def observed(value: Any) -> Any:
            caller, text = sys._getframe(1), ""
            if caller.f_code.co_filename == torch.__file__ and caller.f_back:  # `if size % 8:`
                caller = caller.f_back
            if in_model_code(caller.f_code.co_filename):
                with contextlib.suppress(*_MOVED):
                    text = str(_expression(value))
            result = original(value)
            if text:
                text, is_pin = named(template.format(text, result)), kind is not torch.SymBool
                report(Question(text, current_place(caller), is_own(caller), is_pin))
                if is_pin:
                    pinned(caller)
            return result

        return _replaced(kind, method, observed)

    try:
        with (
            watch(torch.SymBool, "__bool__", "{}"),
            watch(torch.SymInt, "__int__", "Eq({}, {})"),
            watch(torch.SymInt, "__index__", "Eq({}, {})"),
            watch(torch.SymFloat, "__float__", "Eq({}, {})"),
        ):
            yield
    finally:
        with contextlib.suppress(*_MOVED):
            for text in _shape_env_expressions(sizes[0][0]) if sizes else []:
                report(Question(named(text)))


@contextlib.contextmanager
def _replaced(owner: type, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _place_of_node(node: Any) -> Place | None:
    if isinstance(node, torch.fx.Node):
        scopes = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        found = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
        module = scopes[-1].removeprefix("model").lstrip(".") if scopes else ""
    elif isinstance(node, torch.Node):
        outside_watchers = str(node.sourceRange()).rpartition("__torch_function__")[2]
        found = re.findall(r"^(.+)\((\d+)\): ", outside_watchers, re.MULTILINE)[::-1]
        names = [scope.partition("::")[2] for scope in node.scopeName().split("/")[1:]]
        # A numbered child repeats its parent's name: `body`, and then `body.1`.
        module = ".".join(name.removeprefix(f"{parent}.") for parent, name in pairwise(names))
    else:
        return None
    lines = [(file, int(number)) for file, number in found if file != to_onnx.__code__.co_filename]
    return place_of_lines(module, lines) if lines else None


def place_of_failed_node(error: BaseException) -> Place | None:
    """Where the node came from that an exporter failed to translate."""
    with contextlib.suppress(*_MOVED):
        for cause in reversed(causes_of(error)):
            for frame, _ in reversed(list(traceback.walk_tb(cause.__traceback__))):
                if place := _place_of_node(frame.f_locals.get("node")):
                    return place
    return None
