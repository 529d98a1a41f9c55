"""`torchbook why` as a whole process, on a traceback and on logs of 10 MB."""

import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.measure import Target, median_seconds
from torchbook.why.store import causes

_ERROR = "\nRuntimeError: grad can be implicitly created only for scalar outputs\n"
_FRAME = '  File "/env/torch/nn/modules/module.py", line {}, in _call_impl\n    return call(x)\n'
# The child reads its own peak: the figure that wait4 gives starts from the parent's size.
_COMMAND = """
import sys, torchbook.cli
status = torchbook.cli.main(sys.argv[1:])
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
sys.exit(status)
"""


def _log(size: int) -> str:
    """Every line differs, and is made of words from the errors that `why` knows."""
    rng = random.Random(0)
    words = [word for cause in causes().values() for word in cause.symptom.split()]
    lines = (
        f"2025-03-01 10:22:{n % 60:02} [rank{n % 8}]: step {n} {' '.join(rng.choices(words, k=8))}"
        for n in range(size // 80)
    )
    return "\n".join(lines)[:size]


def _ask(path: Path) -> float:
    words = [sys.executable, "-c", _COMMAND, "why", str(path)]
    output = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    assert "backward-nonscalar" in output
    return int(output.split()[-1]) / 1000


def run() -> Iterator[Target]:
    large = _log(10**7)
    texts = {
        "a traceback": "".join(map(_FRAME.format, range(40))),
        "a 1 MB log": _log(10**6),
        "a 10 MB log": large,
        "10 MB in one line": large.replace("\n", " "),
        "10 MB of empty lines": "\n" * 10**7,
        "10 MB of Chinese in colour": "\x1b[32m训练：第 1 轮，损失 0.5\x1b[0m " * 250_000,
    }
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{n}.log") for n, name in enumerate(texts)}
        for name, text in texts.items():
            paths[name].write_text(text + _ERROR, "utf-8")
        seconds = median_seconds({name: partial(_ask, path) for name, path in paths.items()}, 3)
        peak = max(map(_ask, paths.values()))
    for name, time in seconds.items():
        yield Target(f"`why`, {name}", time, "s", at_most=0.3 if name == "a traceback" else 3)
    growth = seconds["a 10 MB log"] / seconds["a 1 MB log"]
    yield Target("`why`, 10 x the log", growth, "x the time", at_most=10)
    yield Target("`why`, the highest peak", peak, "MB", at_most=300)
