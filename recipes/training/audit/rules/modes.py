"""Dropout and BatchNorm in the wrong mode for what the program is doing."""

from collections.abc import Iterator

from ..ledger import Ledger, Model, Site
from ..ledger.facts import Asleep
from .rule import Claim, at, listed, rule, unless_compiled, without_evaluation

_SOURCES = "modes samples operators loaders"


def is_part_of_the_steps(ledger: Ledger, site: Site) -> bool:
    """As a policy that acts, a teacher, or a generator that makes fakes. It takes steps to tell."""
    steps = ledger.steps - site.steps_before
    return site.rounds > steps / 8 if steps >= 8 else not ledger.finished or site.rounds > 1


def _layers(layers: dict[str, str]) -> str:
    return f"{' and '.join(sorted(set(layers.values())))} ({listed(layers)})"


def _is_validation(ledger: Ledger, site: Site) -> bool:
    if site.purpose:
        return site.purpose == "held out" and site.is_used
    is_new = not (site.overlap and site.overlap.shared > site.overlap.samples / 2)
    return (
        site.is_scored and is_new and (bool(site.loader) or not is_part_of_the_steps(ledger, site))
    )


def _has_learnt(model: Model) -> bool:
    return bool(model.steps) or not any(weight.is_fresh for weight in model.weights)


@rule(
    "left-in-eval-mode",
    fix="Call model.train() at the start of each epoch, and after each validation.",
    topic="batchnorm",
    sources=_SOURCES,
    lacks=without_evaluation,
)
def left_asleep(ledger: Ledger) -> Iterator[Claim]:
    """Steps follow an evaluation's `eval()`. A frozen part, or an `eval()` to train, is meant."""
    for fact in ledger.facts(Asleep, 3):
        if fact.model.trained_awake or len(fact.model.layer.eval_places) == 1:
            yield Claim(
                fact.place,
                f"This put {fact.model.name} into eval mode for an evaluation, and nothing put it "
                f"back. From step {fact.step} on, it was trained{at(fact.called_at)} with "
                f"{_layers(fact.layers)} in eval mode.",
                next(iter(fact.layers)),
                sure=fact.model.trained_awake or fact.model.layer.eval_calls > 1,
                about=fact.model,
            )


@rule(
    "evaluated-in-train-mode",
    fix="Call model.eval() before the evaluation, and model.train() after it.",
    topic="batchnorm",
    sources=_SOURCES,
    lacks=without_evaluation,
)
def evaluated_awake(ledger: Ledger) -> Iterator[Claim]:
    """A trained model is scored with its dropout or BatchNorm in train mode.

    MC dropout repeats its input, and re-estimating statistics uses no output. A `train()` just
    before the call says that it is meant.
    """
    for model, site in ledger.sites():
        # `model.training = False` reaches no layer.
        is_unswitched = site.in_train_mode or (model.trained_awake and not model.layer.eval_calls)
        if not (site.evaluates and is_unswitched and site.awake and _has_learnt(model)):
            continue
        is_sure = _is_validation(ledger, site) and not site.follows_train
        if not site.is_sampling and (
            is_sure or (site.is_scored and not is_part_of_the_steps(ledger, site))
        ):
            absorbs = " BatchNorm also takes these batches into its statistics."
            absorbs *= "BatchNorm" in site.awake.values()
            yield Claim(
                site.place,
                f"{model.name} was evaluated in {site.calls} call{'s' * (site.calls > 1)} with "
                f"{_layers(site.awake)} in train mode.{absorbs}",
                next(iter(site.awake)),
                sure=is_sure,
                about=model,
            )


@rule(
    "dropout-ignores-mode",
    fix="Pass training=self.training, or use an nn.Dropout that is made in __init__.",
    sources=_SOURCES,
    lacks=unless_compiled(without_evaluation),
)
def deaf_dropout(ledger: Ledger) -> Iterator[Claim]:
    """Dropout is active in a model in eval mode.

    MC dropout repeats its input. A `training=True` that is written out is a note.
    """
    for model, site in ledger.sites():
        is_sampled = any(one.dropouts and one.is_sampling for one in model.sites.values())
        for dropout in site.dropouts if site.evaluates and not is_sampled else []:
            yield Claim(
                dropout.place,
                f"{model.name} was in eval mode{at(site.place)}, and this {dropout.operator} still "
                f"dropped {dropout.probability:.0%} of the values.",
                dropout.module,
                sure=not dropout.is_explicit,
            )
