"""Python that decides by values or sizes. Each block maps `h` to the same shape."""

from dataclasses import dataclass
from random import Random


@dataclass(frozen=True)
class Block:
    """Lines for `forward`, for `__init__` and for the file. Each `_N` gets the block's number."""

    forward: str
    init: str = ""
    top: str = ""
    paths: int | None = 1
    """How many ways lead through it, or None if the input can make them as many as it likes."""
    shows_after: int | None = None
    """For harmful state, a number of calls after which it has changed an output."""


_LINEAR = "self.fc_N = nn.Linear(8, 8)"
_STATISTICS = ("h.max()", "h.abs().mean()", "h.std()", "h.mean()", "h[:, 0].norm(dim=-1).max()")


def _statistic(random: Random) -> str:
    return random.choice(_STATISTICS) + random.choice(["", ".item()"])


def _rescale(random: Random) -> Block:
    limit = random.choice([1, 1.5, 4, 20])
    return Block(f"if {_statistic(random)} > {limit}:\n    h = h / 255", paths=2)


def _rare(random: Random) -> Block:
    test = random.choice(
        ["h.abs().max() > self.limit_N", "(h == 0).all()", "not h.any()", "h.max() < 0"]
    )
    init = f"self.limit_N = {random.uniform(50, 900):.1f}\n{_LINEAR}"
    return Block(f"if {test}:\n    h = self.fc_N(h.tanh())", init, paths=2)


def _nested(random: Random) -> Block:
    forward = f"""
if h.max() > {random.choice([1, 3])}:
    if h.min() > self.floor_N:
        h = h - h.min()
    h = h / h.max()
"""
    return Block(forward, f"self.floor_N = {random.uniform(5, 400):.1f}", paths=3)


def _three_ways(random: Random) -> Block:
    forward = f"""
level = {_statistic(random)}
if level < {random.uniform(0.05, 0.5):.2f}:
    h = h * 4
elif level < {random.uniform(3, 300):.1f}:
    h = self.fc_N(h)
else:
    h = h.sign()
"""
    return Block(forward, _LINEAR, paths=3)


def _two_tests(random: Random) -> Block:
    test = f"h.mean() > {random.uniform(0.2, 2):.2f} {random.choice(['and', 'or'])} h.std() < 0.5"
    return Block(f"h = h.flip(-1) if {test} else h + 1", paths=3)


def _chosen_head(random: Random) -> Block:
    init = "self.heads_N = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))"
    choice = random.choice(["{}.item()", "int({})"]).format("h.mean((0, 1))[:3].argmax()")
    return Block(f"h = self.heads_N[{choice}](h)", init, paths=3)


def _empty_selection(random: Random) -> Block:
    test = random.choice(["len(kept) > 0", "kept.numel()", "kept.shape[0] != 0", "len(kept) >= 3"])
    forward = f"""
kept = h[h[..., 0] > {random.uniform(0, 2):.2f}]
if {test}:
    h = h - kept.mean(0) / 2
"""
    return Block(forward, paths=2)


def _idle_expert(random: Random) -> Block:
    forward = """
routes, mixed = h[..., :2].argmax(-1), torch.zeros_like(h)
for number, expert in enumerate(self.experts_N):
    chosen = routes == number
    if not chosen.any():
        continue
    mixed[chosen] = expert(h[chosen])
h = h + mixed
"""
    init = "self.experts_N = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))"
    return Block(forward, init, paths=4)


def _by_size(random: Random) -> Block:
    size = random.randint(3, 40)
    test = random.choice([f"h.shape[1] > {size}", "h.size(1) % 2", "len(h) == 1"])
    return Block(f"if {test}:\n    h = h - h.mean(1, keepdim=True) / 2", paths=2)


def _size_then_value(random: Random) -> Block:
    forward = f"""
if h.shape[1] > {random.randint(10, 30)} and h.abs().max() > {random.uniform(2, 30):.1f}:
    h = h.clamp(-1, 1)
"""
    return Block(forward, paths=3)


def _best_few(random: Random) -> Block:
    forward = f"""
scores = h[..., 1].flatten()
kept = scores[scores > {random.uniform(0, 1):.2f}]
best = kept.topk(min({random.choice([3, 5, 50])}, len(kept))).values
h = h + best.sum().tanh()
"""
    return Block(forward, paths=2)


def _as_many_bins_as_needed(random: Random) -> Block:
    forward = f"""
index = (h[..., 2].sigmoid() * {random.uniform(3, 9):.1f}).long().flatten()
sums = h.new_zeros(int(index.max()) + 1).scatter_add(0, index, h[..., 3].flatten().tanh())
h = h + sums.mean()
"""
    return Block(forward)


def _trimmed(random: Random) -> Block:
    forward = """
longest = (h[..., 0] > 0).sum(1).max().item()
h = h + h[:, : longest + 1].mean(1, keepdim=True)
"""
    return Block(forward)


def _scaled_by_a_number(random: Random) -> Block:
    number = random.choice(["{}.item()", "float({})"]).format("h.abs().max()")
    return Block(random.choice([f"h = h / ({number} + 1)", f"h = h / max({number}, 1.0)"]), paths=2)


def _early_exit(random: Random) -> Block:
    forward = f"""
for _ in range(3):
    if h.softmax(-1).amax(-1).mean() > {random.uniform(0.4, 0.9):.2f}:
        break
    h = h * 1.5 + self.fc_N(h)
"""
    return Block(forward, _LINEAR, paths=4)


def _until_small(random: Random) -> Block:
    return Block(f"while h.abs().max() > {random.choice([1, 4, 10])}:\n    h = h / 2", paths=None)


def _counted_loop(random: Random) -> Block:
    forward = """
for _ in range(int((h[0, :, 0] > 0.5).sum())):
    h = h * 0.9 + 0.1
"""
    return Block(forward, paths=None)


def _stop_token(random: Random) -> Block:
    forward = f"""
total = torch.zeros_like(h[:, 0])
for step in range(h.shape[1]):
    total = total + h[:, step].tanh()
    if h[0, step].argmax().item() == {random.randrange(8)}:
        break
h = h + total[:, None]
"""
    return Block(forward, paths=None)


DECISIONS = {
    "rescale": _rescale,
    "rare branch": _rare,
    "nested branch": _nested,
    "three ways": _three_ways,
    "two tests": _two_tests,
    "chosen head": _chosen_head,
    "empty selection": _empty_selection,
    "idle expert": _idle_expert,
    "by size": _by_size,
    "size, then value": _size_then_value,
    "best few": _best_few,
    "bins": _as_many_bins_as_needed,
    "trimmed": _trimmed,
    "scaled by a number": _scaled_by_a_number,
    "early exit": _early_exit,
    "until small": _until_small,
    "counted loop": _counted_loop,
    "stop token": _stop_token,
}
