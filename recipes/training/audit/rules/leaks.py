"""What the experiments found: information that reaches an output which must not have it."""

from collections.abc import Iterator

from ..ledger import Ledger
from ..ledger.facts import Leak
from .rule import Claim, Lack, rule, without_steps

_SOURCES = "samples"


def _unasked(question: str, why: str) -> Lack:
    def lacks(ledger: Ledger) -> str | None:
        if question in ledger.seen:
            return None
        obstacles = (
            f"No copy of {name} was tried: {why}." for name, why in ledger.obstacles.items()
        )
        return next(obstacles, None) or without_steps(ledger) or why

    return lacks


def _claims(ledger: Ledger, question: str, experiment: str) -> Iterator[Claim]:
    for leak in (one for one in ledger.facts(Leak) if one.question == question):
        through = f" It passes through {leak.through}." * bool(leak.through)
        cause = f"On a copy of {leak.model.name}, {experiment} by {leak.change:.2%}.{through}"
        depends_on_batch = question == "padding" and len(leak.model.widths) > 1
        depends_on_batch &= leak.through in ("pooling", "a recurrent layer")
        yield Claim(leak.place, cause, leak.module, sure=leak.is_mistake or depends_on_batch)


@rule(
    "samples-reach-each-other",
    fix="Pass batch_first=True, or swap axes with transpose() and never with view() or reshape().",
    topic="lstm_gru",
    sources=_SOURCES,
    lacks=_unasked(
        "samples", "No model had a batch whose samples could be told apart in its output."
    ),
    follows_from=("softmax-wrong-axis",),
)
def across_samples(ledger: Ledger) -> Iterator[Claim]:
    """BatchNorm is held still. A set model mixes on purpose, so an axis must also be misread."""
    return _claims(ledger, "samples", "a change to the first sample moved the others' outputs")


@rule(
    "future-reaches-past",
    fix="Give the attention a causal mask, pad a convolution on the left, or read one way.",
    topic="attention_masks",
    sources=f"{_SOURCES} targets operators",
    lacks=_unasked("future", "No loss had the model's own input as its targets."),
)
def from_the_future(ledger: Ledger) -> Iterator[Claim]:
    """It is asked only where the targets are the next tokens, which leaves encoders alone."""
    experiment = "a change to later tokens moved the output that has to predict them"
    return _claims(ledger, "future", experiment)


@rule(
    "padding-reaches-outputs",
    fix="Pass a padding mask to the attention, pack the sequences, and pool only real positions.",
    topic="attention_masks",
    sources=_SOURCES,
    lacks=_unasked("padding", "No model had a padded batch that could be shortened."),
)
def from_padding(ledger: Ledger) -> Iterator[Claim]:
    """Padding is attended to, or read backwards, or its length depends on the batch.

    Where every batch has one length, a layer may be left to learn what padding is: that is a note.
    """
    return _claims(ledger, "padding", "cutting off a sample's padding moved its real outputs")
