"""The forms that a layer can take, from the boldest to plain float32."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from .layers import Kind


class Form(enum.IntEnum):
    INT4 = enum.auto()
    INT8 = enum.auto()
    """It runs in the runtime's integer kernels."""
    ROWS = enum.auto()
    """Likewise, with a scale for each row of the input, such as a token."""
    STORED_INT8 = enum.auto()
    """It computes in float, from weights that the file holds as int8."""
    STORED_FLOAT16 = enum.auto()
    FLOAT = enum.auto()

    @property
    def is_integer(self) -> bool:
        return self in (Form.INT8, Form.ROWS)

    @property
    def bytes_per_weight(self) -> float:
        return {Form.INT4: 0.625, Form.STORED_FLOAT16: 2, Form.FLOAT: 4}.get(self, 1)


_STORED = (Form.STORED_INT8, Form.STORED_FLOAT16, Form.FLOAT)
Plan = tuple[Form, ...]
"""A form for each unit."""


@dataclass(frozen=True)
class Method:
    """Where a search starts. Each layer then moves down its list of forms as far as it must."""

    name: str
    dense: Sequence[Form] = ()
    convolution: Sequence[Form] = ()

    def forms(self, kind: Kind) -> list[Form]:
        return [
            *{Kind.DENSE: self.dense, Kind.CONVOLUTION: self.convolution}.get(kind, ()),
            *_STORED,
        ]


_INTEGER = (Form.INT8, Form.ROWS)
STATIC = Method("static int8", _INTEGER, [Form.INT8])
DYNAMIC = Method("dynamic int8", _INTEGER)
WEIGHTS_INT8 = Method("weight-only int8")
WEIGHTS_INT4 = Method("weight-only int4", [Form.INT4])
