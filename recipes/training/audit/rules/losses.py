"""Losses that measure something else than they seem to. Only what was backpropagated counts."""

from collections.abc import Iterator

from ..ledger import Ledger
from ..ledger.facts import Broadcast, ConstantTerm, IgnoredEnd, Leak, Squashed, Targets, WrongAxis
from .rule import Claim, at, rule, unless_compiled, without, without_passes

_SOURCES = "operators losses"
_WORDS = {"sub": "difference", "mul": "product"}


def _without_a_loss(ledger: Ledger) -> str | None:
    is_outside = "a stock loss" in ledger.seen
    return (without_passes if is_outside else unless_compiled(without_passes))(ledger)


def _without_tokens(ledger: Ledger) -> str | None:
    return (
        None if any(ledger.facts(Targets)) else "No loss had the model's own input as its targets."
    )


def _without_a_verdict_on_shifts(ledger: Ledger) -> str | None:
    is_open = (
        all(fact.offset == 0 for fact in ledger.facts(Targets)) and "future" not in ledger.seen
    )
    why = "The targets equal the inputs, and no copy of the model showed whether that is meant."
    return _without_tokens(ledger) or (why if is_open else None)


@rule(
    "probabilities-as-logits",
    fix="Give the loss the raw scores, and apply the softmax or sigmoid only to predict.",
    topic="cross_entropy",
    sources=_SOURCES,
    lacks=unless_compiled(without_passes),
)
def squashed_twice(ledger: Ledger) -> Iterator[Claim]:
    """Probabilities go straight into an operator for logits. A second log_softmax is harmless."""
    for fact in ledger.facts(Squashed, 2):
        yield Claim(
            fact.place,
            f"The output of this {fact.first}, of shape {fact.shape}, goes into {fact.second}"
            f"{at(fact.second_at)}, which takes it for logits. Between 0 and 1, they can never "
            "give a confident answer.",
        )


@rule(
    "softmax-wrong-axis",
    fix="Normalise over the axis of the classes.",
    topic="cross_entropy",
    sources=_SOURCES,
    lacks=unless_compiled(without_passes),
)
def wrong_axis(ledger: Ledger) -> Iterator[Claim]:
    """Log-probabilities do not sum to one along the axis from which the loss picks a class."""
    for fact in ledger.facts(WrongAxis, 2):
        yield Claim(
            fact.place,
            f"This {fact.operator} normalises axis {fact.axis} of {fact.shape}. The {fact.reader}"
            f"{at(fact.read_at)} picks a class along another axis, where the probabilities do not "
            "sum to 1.",
        )


@rule(
    "prediction-broadcasts",
    fix="Give the prediction and the target the same shape, for example with squeeze(-1).",
    sources=_SOURCES,
    lacks=_without_a_loss,
)
def broadcast(ledger: Ledger) -> Iterator[Claim]:
    """Every prediction meets every target, and the table is averaged whole.

    A pairwise loss masks or ranks its table, or has a graph on both sides.
    """
    for fact in ledger.facts(Broadcast, 2):
        yield Claim(
            fact.place,
            f"In this {_WORDS.get(fact.operator, fact.operator)}, shapes {fact.shapes[0]} and "
            f"{fact.shapes[1]} broadcast to {fact.result}, which is then reduced to the loss. So "
            "each prediction is held to every target of the batch.",
            sure=not fact.is_explicit,
        )


@rule(
    "loss-term-without-graph",
    fix="Keep the term a tensor with its graph, and take item() or detach() only to log it.",
    topic="backward",
    sources="operators terms gradients",
    lacks=_without_a_loss,
)
def constant_term(ledger: Ledger) -> Iterator[Claim]:
    """A value from the trained weights is added to the loss as a constant.

    A target or a baseline goes through a product or a distance. A GAN may subtract its critic's
    score of real samples only to print the gap, so there a subtracted term is a note.
    """
    for fact in ledger.facts(ConstantTerm, 2):
        lost = f"loses its graph here, {fact.how}" if fact.how else "has no graph"
        yield Claim(
            fact.place,
            f"A term of {fact.value:.4g} comes from trainable weights and {lost}. It is added to "
            f"the loss{at(fact.added_at)} as a constant, so it trains nothing.",
            sure=not fact.is_subtracted or sum(one.steps > 0 for one in ledger.optimizers) == 1,
            about=fact.added_at,
        )


@rule(
    "labels-shifted-wrongly",
    fix="Shift the labels exactly once. A transformers model shifts the labels that it is given.",
    sources="operators targets samples",
    lacks=_without_a_verdict_on_shifts,
)
def shifted(ledger: Ledger) -> Iterator[Claim]:
    """The targets lie two tokens ahead, or a causal model is asked for the token it is given.

    A masked model or an autoencoder reads both ways. A multi-token model has a loss for t + 1.
    """
    if "next token" in ledger.seen:
        return
    for fact in (one for one in ledger.facts(Targets, 3) if one.offset == 2):
        yield Claim(
            fact.place,
            f"In a batch of {fact.targets} targets, the target at position t is the input at "
            f"t + 2, and no loss asks {fact.model.name} for t + 1. The labels are shifted twice.",
        )
    for leak in (one for one in ledger.facts(Leak) if one.question == "own target"):
        yield Claim(
            leak.place,
            f"The target at position t is the input at t, which {leak.model.name} is given. A copy "
            "of it read the past and not the future, as a next-token model does. The labels are "
            "not shifted, so it learns to copy.",
        )


@rule(
    "end-token-ignored",
    fix="Pad with another token than the end token, or mask the labels by length and not by id.",
    sources="operators targets",
    lacks=without("an end token", "No end token is named.", first=_without_tokens),
)
def endless(ledger: Ledger) -> Iterator[Claim]:
    """The end token follows the text in the inputs, and is never a target that counts."""
    for fact in (one for one in ledger.facts(IgnoredEnd, 4) if one.ends >= 8):
        yield Claim(
            fact.place,
            f"{fact.ends} sequences ended in token {fact.token} (`{fact.name}`), and the loss "
            "ignored it each time. The model cannot learn to stop.",
        )
