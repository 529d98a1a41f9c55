"""The known reasons for a graph break or a recompile. The tests apply every fix."""

import linecache
import re
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal


class Cause(StrEnum):
    """Why Dynamo broke a graph or compiled again."""

    BRANCH = "branch on a value"
    TO_PYTHON = "value taken into Python"
    DATA_SHAPE = "shape that depends on values"
    LOGGING = "printing or logging"
    DISABLED = "disabled function"
    SIZE = "new size"
    NUMBER = "changing Python number"
    AFTER_BREAK = "result of a graph break"
    OTHER = "other"
    """Only torch's own words are given, and no fix."""


_FIXES = {
    Cause.BRANCH: "For an if, compute both sides and choose with torch.where, or use torch.cond. "
    "For an assert, use torch._assert_async.",
    Cause.TO_PYTHON: "Keep it a tensor: drop the .item(), float() or .tolist(). If Python needs "
    "the number, return the tensor, and read it outside the model.",
    Cause.DATA_SHAPE: "Keep the shape and mask the values, as in torch.where(mask, x, 0). Or set "
    "torch._dynamo.config.capture_dynamic_output_shape_ops = True.",
    Cause.LOGGING: "Move it out of the model, or skip it if torch.compiler.is_compiling().",
    Cause.DISABLED: "If the function can be traced, take torch.compiler.disable off it.",
    Cause.SIZE: "One recompile for an axis is normal, and makes it dynamic. To avoid it, pass "
    "dynamic=True. A size of 1 always gets a graph of its own.",
    Cause.NUMBER: "Hold it in a tensor. Pass an argument as a 0-d tensor; make an attribute a "
    "buffer, and change it in place with add_ or fill_.",
    Cause.AFTER_BREAK: "Remove the graph break that comes before it.",
}
_BREAKS = {
    "Data-dependent branching": Cause.BRANCH,
    r"Tensor\.item\(\)|Tensor\.tolist\(\)": Cause.TO_PYTHON,
    "Dynamic shape operator": Cause.DATA_SHAPE,
    r"builtin operator `print`|logging\.Logger method|`_warnings\.warn`": Cause.LOGGING,
    r"`torch\.compiler\.disable\(\)`d function": Cause.DISABLED,
}
_GUARDS = {
    r"^(tensor ')?___stack\d": Cause.AFTER_BREAK,
    r"size mismatch at index|\.size\(\)\[\d+\]": Cause.SIZE,
    r"^(?!len\()[^ ()]+ == -?\d[\d.e+-]*$": Cause.NUMBER,
}


def cause_of(kind: str, words: str) -> Cause:
    patterns = _BREAKS if kind == "break" else _GUARDS
    return next((one for key, one in patterns.items() if re.search(key, words)), Cause.OTHER)


@dataclass(frozen=True)
class Problem:
    """A graph break, or one reason to recompile."""

    kind: Literal["break", "recompile"]
    cause: Cause
    detail: str
    """In torch's words."""
    file: str
    line: int
    """The innermost line outside torch. For a changed input, the start of the function."""
    count: int = 1
    """How many recompiles it caused. A break counts once."""

    @property
    def code(self) -> str:
        """The text of the source line."""
        return linecache.getline(self.file, self.line).strip()

    @property
    def fix(self) -> str | None:
        """What to change, or None if no fix is known for this cause."""
        return _FIXES.get(self.cause)

    def __str__(self) -> str:
        what = "Graph break" if self.kind == "break" else f"Recompiled {self.count} x"
        lines = [f"{what}: {self.cause}", f"Line:   {self.file}:{self.line}: {self.code}"]
        lines += [f"Torch:  {self.detail}", f"Fix:    {self.fix or 'none is known'}"]
        return "\n    ".join(lines)
