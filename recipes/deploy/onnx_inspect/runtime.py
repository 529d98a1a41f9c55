"""Which versions the installed ONNX Runtime accepts. It has no call for that, so it is tried."""

import bisect
import functools
from collections.abc import Callable, Iterator

import onnx

from ..replay import import_runtime, start_session

_OLDEST = {"": 7, "ai.onnx": 7, "ai.onnx.ml": 1}
_OLDEST_IR, _BEYOND_ANY = 3, 1000


@functools.cache
def _loads(ir_version: int, domain: str, opset: int) -> bool:
    graph = onnx.parser.parse_graph("probe (float[1] x) => (float[1] y) { y = Identity(x) }")
    opsets = {"": 13} | {"" if domain == "ai.onnx" else domain: opset}
    imports = [onnx.helper.make_opsetid(*pair) for pair in opsets.items()]
    model = onnx.helper.make_model(graph, ir_version=ir_version, opset_imports=imports)
    try:
        start_session(model.SerializeToString(), intra_op_num_threads=1)
    except Exception:  # its exceptions share no base class
        return False
    return True


def _limit_below(version: int, oldest: int, loads: Callable[[int], bool]) -> int | None:
    """The newest version that loads, if `version` is beyond it."""
    version = min(version, _BEYOND_ANY)
    if version <= oldest or loads(version):
        return None
    return oldest - 1 + bisect.bisect(range(oldest, version), False, key=lambda v: not loads(v))


def version_problems(model: onnx.ModelProto) -> Iterator[str]:
    try:
        runtime = f"ONNX Runtime {import_runtime().__version__}"
    except ModuleNotFoundError:
        return
    if limit := _limit_below(model.ir_version, _OLDEST_IR, lambda ir: _loads(ir, "", 13)):
        yield (
            f"its IR version {model.ir_version} is newer than {runtime} reads (up to {limit}). "
            f"Upgrade the runtime, or save the model with ir_version={limit}."
        )
    for entry in model.opset_import:
        loads = functools.partial(_loads, 7, entry.domain)
        oldest = _OLDEST.get(entry.domain)
        if oldest and (limit := _limit_below(entry.version, oldest, loads)):
            opset = f"{entry.domain} opset {entry.version}".strip()
            yield (
                f"its {opset} is newer than {runtime} runs (up to {limit}). "
                f"Upgrade the runtime, or export again with opset {limit} or lower."
            )
