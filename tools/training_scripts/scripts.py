"""Compose a script from the choices that people make. No code of the audit takes part."""

import random
import textwrap
from collections.abc import Callable
from dataclasses import dataclass

_MARK = "  # culprit"


@dataclass(frozen=True)
class Design:
    seed: int
    task: str
    body: str
    loader: bool
    batch: int
    epochs: int
    micro_batches: int
    optimizer: str
    scheduler: str
    clips: bool
    scales: bool
    averages: bool
    keeps_best: bool
    penalises: bool
    pretrains: bool
    clears_late: bool
    in_a_function: bool
    held_out: str


def design(seed: int) -> Design:
    draw = random.Random(seed)

    def often(share: float) -> bool:
        return draw.random() < share

    return Design(
        seed,
        task=draw.choice(["classes", "classes", "binary", "regression"]),
        body=draw.choice(["mlp", "conv", "gru", "attention"]),
        loader=often(0.7),
        batch=draw.choice([8, 12, 20]),
        epochs=draw.randint(3, 5),
        micro_batches=draw.choice([1, 1, 2, 4]),
        optimizer=draw.choice(["SGD", "Adam", "AdamW", "RMSprop"]),
        scheduler=draw.choice(["", "cosine", "exponential", "one cycle"]),
        clips=often(0.5),
        scales=often(0.3),
        averages=often(0.3),
        keeps_best=often(0.3),
        penalises=often(0.4),
        pretrains=often(0.3),
        clears_late=often(0.4),
        in_a_function=often(0.5),
        held_out=draw.choice(["val", "test", "holdout", "other"]),
    )


BUGS: dict[str, Callable[[Design], object]] = {
    "gradients-never-cleared": lambda d: True,
    "gradients-discarded": lambda d: d.micro_batches > 1,
    "clip-without-effect": lambda d: d.clips and not d.scales,
    "clip-each-micro-batch": lambda d: d.clips and d.micro_batches > 1 and not d.scales,
    "clip-scaled-gradients": lambda d: d.clips and d.scales,
    "weights-replaced": lambda d: True,
    "layers-not-registered": lambda d: not d.pretrains,
    "weights-not-optimized": lambda d: not d.pretrains,
    "average-in-half-precision": lambda d: d.averages,
    "scheduler-never-stepped": lambda d: d.scheduler,
    "scheduler-stepped-per-batch": lambda d: d.scheduler in ("cosine", "exponential"),
    "probabilities-as-logits": lambda d: d.task != "regression",
    "softmax-wrong-axis": lambda d: d.task == "classes",
    "prediction-broadcasts": lambda d: d.task == "regression",
    "loss-term-without-graph": lambda d: d.penalises,
    "left-in-eval-mode": lambda d: True,
    "evaluated-in-train-mode": lambda d: True,
    "dropout-ignores-mode": lambda d: True,
    "samples-reach-each-other": lambda d: d.body in ("gru", "attention"),
    "nothing-loaded": lambda d: d.pretrains,
    "state-dict-not-copied": lambda d: d.keeps_best,
    "data-sorted-by-class": lambda d: d.task != "regression",
    "validation-overlaps-training": lambda d: True,
    "inputs-scaled-differently": lambda d: True,
}
"""For each bug, the designs in which it can be made."""


class _Writer:
    def __init__(self, design: Design, bug: str) -> None:
        self.design, self.bug = design, bug
        self.lines: list[str] = []

    def add(self, depth: int, line: str, *blamed_for: str, when: object = True) -> None:
        """A line that a fair reader would accept as the place of each bug in `blamed_for`."""
        self.lines += ["    " * depth + line + _MARK * (self.bug in blamed_for)] * bool(when)

    def either(self, depth: int, sound: str, bug: str, wrong: str, *, when: object = True) -> None:
        if line := wrong if self.bug == bug else sound:
            self.add(depth, line, bug, when=when)


def _model(w: _Writer) -> None:
    d, first = w.design, ", batch_first=True" * (w.bug != "samples-reach-each-other")
    layer, call = {
        "mlp": ("nn.Linear(30, 16)", "self.body(x.flatten(1))"),
        "conv": ("nn.Sequential(nn.Conv1d(5, 16, 3), nn.BatchNorm1d(16))", "self.body(x).mean(2)"),
        "gru": (f"nn.GRU(6, 16{first})", "self.body(x)[0][:, -1]"),
        "attention": (
            f"nn.TransformerEncoderLayer(6, 2, 16{first})",
            "self.body(x).flatten(1)[:, :16]",
        ),
    }[d.body]
    blocks = "[nn.Linear(16, 16) for _ in range(2)]"
    w.add(0, "class Net(nn.Module):")
    w.add(1, "def __init__(self):")
    w.add(2, "super().__init__()")
    w.add(2, f"self.body = {layer}", "samples-reach-each-other")
    w.either(
        2,
        f"self.blocks = nn.ModuleList({blocks})",
        "layers-not-registered",
        f"self.blocks = {blocks}",
    )
    w.add(2, "self.drop, self.head = nn.Dropout(0.2), nn.Linear(16, OUTPUTS)")
    w.add(1, "def forward(self, x):")
    w.add(2, f"h = {call}", "samples-reach-each-other")
    w.add(2, "for block in self.blocks:")
    w.add(3, "h = h + block(h).tanh()")
    w.either(2, "h = self.drop(h)", "dropout-ignores-mode", "h = F.dropout(h, 0.2)")
    if d.task == "classes" and w.bug == "softmax-wrong-axis":
        w.add(2, "return self.head(h).log_softmax(0)", w.bug)
    elif d.task == "classes":
        w.either(
            2, "return self.head(h)", "probabilities-as-logits", "return self.head(h).softmax(1)"
        )
    elif d.task == "binary":
        sound = "return self.head(h)[:, 0]"
        w.either(2, sound, "probabilities-as-logits", f"{sound}.sigmoid()")
    else:
        w.either(
            2, "return self.head(h).squeeze(1)", "prediction-broadcasts", "return self.head(h)"
        )


def _data(w: _Writer) -> None:
    d, name = w.design, w.design.held_out
    target = {
        "classes": "x[:, -1, :3].argmax(1)",
        "binary": "(x[:, -1, 0] > 0).float()",
        "regression": "x[:, -1].sum(1)",
    }[d.task]
    is_sorted, start = w.bug == "data-sorted-by-class", 200 if "overlaps" in w.bug else 240
    factor = " * 255" * (w.bug == "inputs-scaled-differently")
    splits = "validation-overlaps-training", "inputs-scaled-differently"
    w.add(0, "x = torch.randn(320, 5, 6)")
    w.add(0, f"y = {target}")
    w.add(0, "order = y[:240].argsort()")
    w.add(0, "x_train, y_train = x[order], y[order]")
    w.add(0, f"x_{name}, y_{name} = x[{start}:]{factor}, y[{start}:]", *splits)
    if d.loader:
        loader = f"DataLoader(TensorDataset(x_train, y_train), {d.batch}, shuffle={not is_sorted})"
        w.add(0, f"loader = {loader}", "data-sorted-by-class")
        w.add(0, f"{name}_loader = DataLoader(TensorDataset(x_{name}, y_{name}), 40)", *splits)


def _setup(w: _Writer) -> None:
    d, make = w.design, f"optimizer = torch.optim.{w.design.optimizer}"
    w.add(0, "model = Net()")
    if d.pretrains:
        w.add(0, "saved = nn.DataParallel(Net()).state_dict()")
        w.either(0, "saved = {k[7:]: v for k, v in saved.items()}", "nothing-loaded", "")
        w.add(0, "model.load_state_dict(saved, strict=False)", "nothing-loaded")
    w.add(0, "model.head = nn.Linear(16, OUTPUTS)", when=w.bug != "weights-replaced")
    some = "[*model.head.parameters(), *model.blocks.parameters()]"
    w.either(
        0, f"{make}(model.parameters(), 0.01)", "weights-not-optimized", f"{make}({some}, 0.01)"
    )
    w.either(0, "", "weights-replaced", "model.head = nn.Linear(16, OUTPUTS)")
    steps = d.epochs * 240 // d.batch
    schedule = {
        "cosine": f"CosineAnnealingLR(optimizer, {d.epochs})",
        "exponential": "ExponentialLR(optimizer, 0.7)",
        "one cycle": f"OneCycleLR(optimizer, 0.02, total_steps={steps})",
    }.get(d.scheduler)
    w.add(
        0,
        f"scheduler = torch.optim.lr_scheduler.{schedule}",
        "scheduler-never-stepped",
        when=schedule,
    )
    w.add(0, f"scaler = torch.amp.GradScaler('cpu', init_scale=512.0, enabled={d.scales})")
    sound = "average = copy.deepcopy(model)"
    w.either(0, sound, "average-in-half-precision", f"{sound}.bfloat16()", when=d.averages)
    w.add(0, "lowest = float('inf')")


def _step(w: _Writer) -> None:
    d, bug = w.design, w.bug
    clip, clips = "nn.utils.clip_grad_norm_(model.parameters(), 0.5)", d.clips and bug
    clears = bug not in ("gradients-never-cleared", "gradients-discarded")
    w.add(2, "optimizer.zero_grad()", when=clears and not d.clears_late)
    w.add(2, f"for a, b in zip(inputs.chunk({d.micro_batches}), targets.chunk({d.micro_batches})):")
    w.either(3, "", "gradients-discarded", "optimizer.zero_grad()")
    w.add(
        3,
        f"loss = criterion(model(a), b) / {d.micro_batches}",
        "data-sorted-by-class",
        "prediction-broadcasts",
    )
    penalty = "penalty = model.head.weight.square().sum()"
    w.either(3, penalty, "loss-term-without-graph", f"{penalty}.item()", when=d.penalises)
    w.add(3, "loss = loss + 0.01 * penalty", "loss-term-without-graph", when=d.penalises)
    w.add(3, "scaler.scale(loss).backward()", "gradients-never-cleared")
    w.either(3, "", "clip-each-micro-batch", clip)
    w.either(2, "scaler.unscale_(optimizer)", "clip-scaled-gradients", "", when=d.clips)
    is_moved = clips in ("clip-each-micro-batch", "clip-without-effect")
    w.add(2, clip, "clip-scaled-gradients", when=d.clips and not is_moved)
    w.add(2, "scaler.step(optimizer)", "gradients-never-cleared")
    w.add(2, "scaler.update()")
    w.either(2, "", "clip-without-effect", clip)
    w.add(2, "optimizer.zero_grad()", when=clears and d.clears_late)
    is_due = d.scheduler == "one cycle" or bug == "scheduler-stepped-per-batch"
    is_due &= bug != "scheduler-never-stepped"
    w.add(2, "scheduler.step()", "scheduler-stepped-per-batch", when=is_due)
    w.add(2, "for mean, now in zip(average.parameters(), model.parameters()):", when=d.averages)
    update = "mean.data.mul_(0.999).add_(now.data, alpha=0.001)"
    w.add(3, update, "average-in-half-precision", when=d.averages)


def _training(w: _Writer) -> None:
    d, name = w.design, w.design.held_out
    rows = "torch.arange(240)" if w.bug == "data-sorted-by-class" else "torch.randperm(240)"
    batches = f"((x_train[i], y_train[i]) for i in {rows}.split({d.batch}))"
    w.add(0, f"for epoch in range({d.epochs}):")
    w.either(1, "model.train()", "left-in-eval-mode", "")
    w.add(1, f"for inputs, targets in {'loader' if d.loader else batches}:", "data-sorted-by-class")
    _step(w)
    is_due = d.scheduler in ("cosine", "exponential") and not w.bug.startswith("scheduler")
    w.add(1, "scheduler.step()", when=is_due)
    w.add(1, "model.eval()", "left-in-eval-mode", when=w.bug != "evaluated-in-train-mode")
    w.add(1, "with torch.no_grad():")
    score = f"criterion(model(x_{name}), y_{name}).item()"
    if d.loader:
        score = f"sum(criterion(model(a), b).item() for a, b in {name}_loader)"
    blamed = "evaluated-in-train-mode", "validation-overlaps-training", "inputs-scaled-differently"
    w.add(2, f"score = {score}", *blamed)
    w.add(1, "if score < lowest and epoch < 2:", when=d.keeps_best)
    sound = "lowest, kept = score, copy.deepcopy(model.state_dict())"
    w.either(
        2,
        sound,
        "state-dict-not-copied",
        "lowest, kept = score, model.state_dict()",
        when=d.keeps_best,
    )
    w.add(0, "model.load_state_dict(kept)", "state-dict-not-copied", when=d.keeps_best)
    w.add(0, "print(score, [one.sum().item() for one in model.parameters()], torch.rand(1))")


def script(design: Design, bug: str = "") -> tuple[str, set[int]]:
    """The script's text, and the numbers of the lines that may be blamed for `bug`."""
    criterion = {
        "classes": "nn.CrossEntropyLoss()",
        "binary": "nn.BCEWithLogitsLoss()",
        "regression": "nn.MSELoss()" if design.seed % 2 else "lambda a, b: (a - b).abs().mean()",
    }[design.task]
    writer = _Writer(design, bug)
    writer.add(0, f"torch.manual_seed({design.seed})")
    writer.add(0, f"OUTPUTS = {3 if design.task == 'classes' else 1}")
    writer.add(0, f"criterion = {criterion}", "prediction-broadcasts")
    for part in (_model, _data, _setup, _training):
        part(writer)
    body = "\n".join(writer.lines)
    if design.in_a_function:
        body = f"def main():\n{textwrap.indent(body, '    ')}\nmain()"
    text = (
        "import copy\nimport torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
        f"from torch.utils.data import DataLoader, TensorDataset\n{body}\n"
    )
    culprits = {number for number, line in enumerate(text.splitlines(), 1) if _MARK in line}
    return text.replace(_MARK, ""), culprits


def planted_bug(design: Design) -> str:
    possible = [bug for bug, fits in BUGS.items() if fits(design)]
    return random.Random(f"bug {design.seed}").choice(possible)
