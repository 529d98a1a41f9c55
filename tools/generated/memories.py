"""Python that remembers between calls: each use of a value, in each place where it can be kept."""

from collections.abc import Callable
from random import Random

from tools.generated.decisions import Block

_PLACES = {
    # How it is spelt, and the lines for `__init__` and for the file, in which {} is its first value
    "attribute": ("self.kept_N", "self.kept_N = {}", ""),
    "dict": ("self.stats_N['kept']", "self.stats_N = dict(kept={}, name='block')", ""),
    "list": ("self.box_N[0]", "self.box_N = [{}]", ""),
    "namespace": ("self.run_N.kept", "self.run_N = types.SimpleNamespace(kept={})", ""),
    "child": ("self.child_N.kept", "self.child_N = nn.Identity()\nself.child_N.kept = {}", ""),
    "slots": (
        "self.track_N.kept",
        "self.track_N = Track_N({})",
        "@dataclasses.dataclass(slots=True)\nclass Track_N:\n    kept: object",
    ),
    "class": ("Shared_N.kept", "", "class Shared_N:\n    kept = {}"),
    "global": ("KEPT_N", "", "KEPT_N = {}"),
    "global dict": ("CACHE_N['kept']", "", "CACHE_N = dict(kept={})"),
    "function": ("helper_N.kept", "", "def helper_N():\n    pass\nhelper_N.kept = {}"),
    "closure": (
        "self.memory_N()[0]",
        "memory_N = [{}]\nself.memory_N = lambda: memory_N",
        "",
    ),
    "default": ("memory_N()['kept']", "", "def memory_N(store=dict(kept={})):\n    return store"),
}
_COUNTERS = {
    "buffer": ("self.kept_N", "self.register_buffer('kept_N', torch.tensor({}))", ""),
    "array": ("self.counts_N[0]", "self.counts_N = np.full(2, {})", ""),
}


def _kept(random: Random, first: str, forward: str, shows_after: int | None = None) -> Block:
    """`forward` calls the value IT."""
    places = _PLACES | _COUNTERS if first == "0" else _PLACES
    spelling, init, top = places[random.choice(list(places))]
    forward = "global KEPT_N\n" * (spelling == "KEPT_N") + forward.strip().replace("IT", spelling)
    return Block(forward, init.format(first), top.format(first), shows_after=shows_after)


def _late(random: Random) -> int:
    return random.choice([3, 20, 500, 3000])


def _switch(random: Random) -> Block:
    calls = _late(random)
    return _kept(random, "0", f"IT += 1\nif IT > {calls}:\n    h = h / 2", calls)


def _warm_up(random: Random) -> Block:
    return _kept(random, "0", f"IT += 1\nh = h * min(1, 0.5 + float(IT) / {_late(random)})", 3000)


def _average(random: Random) -> Block:
    forward = "now = h.mean((0, 1))\nIT = now if IT is None else 0.9 * IT + 0.1 * now\nh = h - IT"
    return _kept(random, "None", forward, 1)


def _calibrated(random: Random) -> Block:
    return _kept(random, "None", "if IT is None:\n    IT = h.abs().mean() + 1\nh = h / IT", 1)


def _peak(random: Random) -> Block:
    forward = "IT = max(IT, h.abs().max().item())\nh = h / IT"
    return _kept(random, f"{random.choice([1.0, 25.0])}", forward, 1)


def _history(random: Random) -> Block:
    calls = _late(random)
    forward = f"""
IT.append(h.mean((0, 1)))
if len(IT) >= {calls}:
    h = h - torch.stack(list(IT)[-3:]).mean(0)
"""
    return _kept(
        random, random.choice(["[]", f"collections.deque(maxlen={calls})"]), forward, calls
    )


def _frame_number(random: Random) -> Block:
    calls = _late(random)
    first = random.choice(["itertools.count()", "(n for n in range(10**9))"])
    return _kept(random, first, f"if next(IT) >= {calls}:\n    h = -h", calls)


def _logged(random: Random) -> Block:
    forward = "IT += 1\nif IT % 1000 == 0:\n    logging.debug('call %d: %s', IT, h.shape)"
    return _kept(random, "0", forward)


def _for_a_plot(random: Random) -> Block:
    return _kept(random, "None", "IT = h.softmax(-1)\nh = h + h * IT")


def _collected(random: Random) -> Block:
    first = random.choice(["[]", "collections.deque(maxlen=10)"])
    return _kept(random, first, "h = h.tanh() + h\nIT.append(h.detach())")


def _skips(random: Random) -> Block:
    forward = "IT.clear()\nfor gain in (0.5, 2):\n    IT.append((h * gain).sin())\nh = h + sum(IT)"
    return _kept(random, "[]", forward)


def _table(random: Random) -> Block:
    return _kept(random, "None", "if IT is None:\n    IT = torch.linspace(0, 1, 8)\nh = h + IT")


def _grown_table(random: Random) -> Block:
    forward = """
if IT is None or len(IT) < h.shape[1]:
    IT = torch.arange(h.shape[1])[:, None].cos()
h = h + IT[: h.shape[1]]
"""
    return _kept(random, "None", forward)


HARMFUL: dict[str, Callable[[Random], Block]] = {
    "late switch": _switch,
    "warm-up": _warm_up,
    "moving average": _average,
    "calibrated once": _calibrated,
    "running peak": _peak,
    "history": _history,
    "frame number": _frame_number,
}
HARMLESS: dict[str, Callable[[Random], Block]] = {
    "logged counter": _logged,
    "kept for a plot": _for_a_plot,
    "collected": _collected,
    "skips": _skips,
    "table": _table,
    "grown table": _grown_table,
}
