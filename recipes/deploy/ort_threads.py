"""Time an ONNX file honestly, pick its thread settings, and find its slowest nodes.

timings = time_settings("model.onnx", {"x": x})
session = open_session("model.onnx", min(timings, key=lambda one: timings[one].median))
"""

import collections
import json
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil

from .replay import start_session

__all__ = [
    "Settings",
    "Timing",
    "available_cpus",
    "open_session",
    "slowest_nodes",
    "time_in_turn",
    "time_settings",
]

Key = TypeVar("Key", bound=Hashable)
File = str | os.PathLike[str]
_WARM_UP, _SHORTEST_BURST = 2, 0.01


@dataclass(frozen=True)
class Settings:
    """How many threads share one operator, and whether they spin while they wait for the next."""

    threads: int
    spinning: bool = False

    def __str__(self) -> str:
        return f"{self.threads} thread{'s' * (self.threads > 1)}" + ", spinning" * self.spinning


@dataclass(frozen=True)
class Timing:
    """Seconds for one call, in each round."""

    rounds: tuple[float, ...]
    cpu: float
    """The process's CPU seconds for one call, which is what a quota counts."""

    @property
    def median(self) -> float:
        """The seconds for one call in the middle round."""
        return statistics.median(self.rounds)

    def speedup_over(self, other: "Timing") -> tuple[float, float, float]:
        """The quartiles of `other`'s time over this one's, round by round."""
        ratios = [theirs / ours for ours, theirs in zip(self.rounds, other.rounds, strict=True)]
        low, middle, high = statistics.quantiles(ratios, method="inclusive")
        return low, middle, high


def available_cpus(cgroup: File = "/sys/fs/cgroup") -> int:
    """The physical cores that this process may use, within its container's CPU quota.

    The result is at least 1.
    """
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if all((files := [Path(cgroup, name) for name in names]) and map(Path.is_file, files)):
            quota, period = " ".join(file.read_text() for file in files).split()
            if quota not in ("max", "-1"):
                counts.append(max(math.floor(int(quota) / int(period)), 1))
    return min(counts)


def open_session(file: File, settings: Settings, options: Any = None) -> Any:
    """An `InferenceSession` on the CPU, with its threads and their spinning set.

    `options` are `SessionOptions` to start from. Raises ValueError for fewer than one thread.
    """
    if settings.threads < 1:
        raise ValueError(f"a session needs at least 1 thread, not {settings.threads}")
    config = {"session.intra_op.allow_spinning": int(settings.spinning)}
    return start_session(
        file, config=config, options=options, intra_op_num_threads=settings.threads
    )


def time_in_turn(
    calls: Mapping[Key, Callable[[], object]], *, rounds: int = 11, pause: float = 0
) -> dict[Key, Timing]:
    """Time each call in every round, so that a change in the machine's load meets all alike.

    Warm-up runs are left out, and a quick call is repeated until it can be timed. A `pause` after
    each turn lets spinning threads fall asleep, so that they do not slow the next one down. Raises
    ValueError for fewer than two rounds.
    """
    if rounds < 2:
        raise ValueError(f"a spread needs at least 2 rounds, not {rounds}")
    repeats = {}
    for key, call in calls.items():
        for _ in range(_WARM_UP):
            start = time.perf_counter()
            call()
        repeats[key] = math.ceil(_SHORTEST_BURST / max(time.perf_counter() - start, 1e-6))
    seconds: dict[Key, list[float]] = {key: [] for key in calls}
    cpu = dict.fromkeys(calls, 0.0)
    for number in range(rounds):
        for key in list(calls)[:: -1 if number % 2 else 1]:
            start, cpu_start = time.perf_counter(), time.process_time()
            for _ in range(repeats[key]):
                calls[key]()
            seconds[key].append((time.perf_counter() - start) / repeats[key])
            cpu[key] += (time.process_time() - cpu_start) / repeats[key] / rounds
            time.sleep(pause)
    return {key: Timing(tuple(seconds[key]), cpu[key]) for key in calls}


def time_settings(
    file: File,
    feed: Mapping[str, Any],
    *,
    between: Callable[[], object] = lambda: None,
    most_threads: int | None = None,
    rounds: int = 7,
) -> dict[Settings, Timing]:
    """Time `file` on 1, 2, 4, ... threads, with and without spinning.

    `between` is the rest of your loop, such as preprocessing in torch. It is timed with each run,
    as it competes for the same cores. Every setting holds a copy of the weights meanwhile. By
    default the counts go up to the available cores.
    """
    most = most_threads or available_cpus()
    counts = sorted({most, *(2**power for power in range(most.bit_length()))})
    settings = [Settings(n, spin) for n in counts for spin in (False, True) if n > 1 or not spin]

    def loop(session: Any) -> Callable[[], object]:
        return lambda: (session.run(None, dict(feed)), between())

    calls = {one: loop(open_session(file, one)) for one in settings}
    return time_in_turn(calls, rounds=rounds, pause=0.1)


def slowest_nodes(
    file: File, feed: Mapping[str, Any], *, runs: int = 5
) -> list[tuple[str, str, float]]:
    """(node, operator, share of the time), slowest first, after the runtime's own fusions.

    The file is profiled on one thread. Raises ValueError for fewer than one run.
    """
    if runs < 1:
        raise ValueError(f"a profile needs at least 1 run, not {runs}")
    with tempfile.TemporaryDirectory() as folder:
        prefix = str(Path(folder, "profile"))
        session = start_session(
            file, intra_op_num_threads=1, enable_profiling=True, profile_file_prefix=prefix
        )
        for _ in range(runs):
            session.run(None, dict(feed))
        events = json.loads(Path(session.end_profiling()).read_bytes())
    times = collections.defaultdict(list)
    for event in events:
        if event["name"].endswith("_kernel_time"):
            node = event["name"].removesuffix("_kernel_time"), event["args"]["op_name"]
            times[node].append(event["dur"])
    # A node in a loop runs many times in each run, and the first run warms up.
    costs = {node: statistics.median(seen) * len(seen) for node, seen in times.items()}
    total = sum(costs.values()) or 1
    return [(*node, costs[node] / total) for node in sorted(costs, key=lambda node: -costs[node])]
