"""Which outputs a check can really find fault with."""

from collections.abc import Iterable, Sequence

import numpy as np

from ..onnx_inspect import Summary
from .records import LONGEST_COVERED, Record

_NEAR_ZERO, _GROSS = 1e-6, 0.5


def _is_telling(wanted: Record) -> bool:
    """For floats: whether an answer that is off by half would fail."""
    judged = np.isfinite(wanted["bounds"]) & np.isfinite(wanted["values"])
    if wanted["values"].dtype.kind != "f" or not judged.any():
        return bool(judged.any())
    sizes = abs(wanted["values"][judged].astype(float))
    shares = (_GROSS * sizes / wanted["bounds"][judged].clip(1e-30)).clip(max=1e6)
    is_noticed = shares.max() > 1 or np.sqrt(np.mean(shares**2)) > wanted["rms"]
    return bool(sizes.max() >= _NEAR_ZERO and is_noticed)


def telling(probes: Iterable[Record]) -> dict[str, list[Record]]:
    """The expectations of `probes` that a wrong answer would miss, by their output's name."""
    found: dict[str, list[Record]] = {}
    for call in (call for probe in probes for call in probe["calls"]):
        for name, wanted in call["expected"].items():
            if _is_telling(wanted):
                found.setdefault(name, []).append(wanted)
    return found


def proven(probes: Sequence[Record]) -> set[str]:
    """The outputs that `probes` test. A class that never changes is as good as a constant."""
    found = set()
    for name, seen in telling(probes).items():
        values = np.concatenate([one["values"][np.isfinite(one["bounds"])] for one in seen])
        if values.dtype.kind == "f" or values.min() != values.max():
            found.add(name)
    return found


def weaknesses(probes: Sequence[Record], summaries: Sequence[Summary]) -> list[str]:
    """Notes on what `probes` cannot show. An output that feeds a later call is tested there."""
    calls = [call for probe in probes for call in probe["calls"]]
    tested = proven(probes) | {one.get("output") for c in calls for one in c["inputs"].values()}
    outputs = [value for summary in summaries for value in summary.outputs]
    notes = []
    if untested := [value.name for value in outputs if value.name not in tested]:
        why = "empty, zero, always alike or decided by rounding"
        notes.append(f"No probe tests {', '.join(untested)}: the values are {why}.")
    if not any("float" in value.dtype for value in outputs if value.name in tested):
        notes.append("Only whole numbers are tested, so a small error is seldom seen.")
    shapes = (one["shape"] for call in calls for one in call["expected"].values())
    if any(size > LONGEST_COVERED for shape in shapes for size in shape):
        notes.append(f"Of an axis longer than {LONGEST_COVERED:,}, only a sample is compared.")
    return notes
