"""Weights that should move and do not, or that move apart."""

from collections.abc import Iterator

from ..ledger import Ledger, Model, Optimizer, Weight
from ..ledger.facts import Drift, Remade, StuckAverage
from .rule import Claim, at, listed, named, rule, sentence, unless_compiled, without, without_steps

_SOURCES = "gradients checkpoints"
_LONG_ENOUGH = 1000
"""Steps after which a weight at its random start is no longer waiting for its own optimiser."""


def _strays(ledger: Ledger) -> list[Weight]:
    """They get gradients, no optimiser holds them, and nothing else moves them."""
    still = (one for one in ledger.strays if one.still_for >= 3 and not one.moved)
    return [one for one in still if one.passes >= 3 and not one.holders]


def _idle(ledger: Ledger) -> list[Optimizer]:
    return [one for one in ledger.optimizers if one.idle >= 4]


def _never_moved(weights: list[Weight]) -> str:
    names = listed(weight.label for weight in weights)
    return f"{names} got gradients and did not move in {weights[0].still_for} steps"


@rule(
    "weights-replaced",
    fix="Make the optimiser after the last change to the model, from the model that is trained.",
    topic="module_and_parameter",
    sources=_SOURCES,
    lacks=without_steps,
)
def replaced(ledger: Ledger) -> Iterator[Claim]:
    """Weights get gradients and never move, while an optimiser holds those that they replaced."""
    strays = _strays(ledger)
    late = [one for one in strays if one.layer and one.layer.replaced]
    for optimizer in ledger.optimizers:
        if late and (layer := late[0].layer) and optimizer.ordinal < layer.optimizers_before:
            yield Claim(
                layer.replaced,
                f"{_never_moved(late)}. {sentence(named(optimizer))} holds the layer that "
                f"{layer.replaced} replaced.",
                layer.name,
            )
            return
    for optimizer in _idle(ledger):
        shapes = {weight.shape for weight in optimizer.weights if weight.trainable}
        if twins := [weight for weight in strays if weight.shape in shapes]:
            yield Claim(
                optimizer.made or optimizer.stepped_at,
                f"{_never_moved(twins)}. {sentence(named(optimizer))} holds other tensors of the "
                f"same shapes, which got no gradient in its last {optimizer.idle} steps.",
                twins[0].label,
            )


@rule(
    "layers-not-registered",
    fix="Make layers in __init__, and keep several of them in an nn.ModuleList or ModuleDict.",
    topic="module_and_parameter",
    sources=_SOURCES,
    lacks=unless_compiled(without_steps),
)
def unregistered(ledger: Ledger) -> Iterator[Claim]:
    """Untrained layers in a plain container never move. A trained one may be hidden on purpose."""
    for fact in ledger.facts(Remade, 3):
        cause = f"This {fact.kind} is made anew in each call, with random weights that never learn."
        yield Claim(fact.place, cause)
    hidden = [one for one in _strays(ledger) if one.layer and one.layer.is_hidden]
    for name in dict.fromkeys(weight.label.partition(".")[0] for weight in hidden):
        weights = [weight for weight in hidden if weight.label.startswith(name)]
        if (layer := weights[0].layer) and layer.model and (weights[0].is_fresh or not layer.made):
            yield Claim(
                layer.made or next(iter(layer.model.sites.values())).place,
                f"{_never_moved(weights)}. {layer.model.name} keeps these layers in a plain Python "
                "container, so they are in no optimiser and no state_dict.",
                layer.name,
                sure=weights[0].is_fresh,
                about=name,
            )


def _is_in_series(ledger: Ledger, model: Model) -> bool:
    """Whether an untrained model is a link of the trained one, and no teacher or fixed judge."""
    sites = [site for site in model.sites.values() if site.backpropagated or site.feeds_a_loss]
    is_called_once = 0 < sum(site.calls for site in sites) <= ledger.passes + 1
    if not is_called_once or not all(site.in_train_mode for site in sites):
        return False
    fed = any(site.takes_features and site.steps for _, site in ledger.sites())
    return sites[0].takes_features or fed


def _trains_its_head(model: Model | None, strays: list[Weight]) -> bool:
    """Whether only the last layer is optimised, as for a linear probe or a reservoir."""
    if model is None or strays[0].was_frozen:
        return False
    return {one.layer for one in model.weights if one.holders} == {model.weights[-1].layer}


@rule(
    "weights-not-optimized",
    fix="Give these weights to the optimiser. If they should stay, call requires_grad_(False).",
    sources=_SOURCES,
    lacks=without_steps,
    follows_from=("weights-replaced", "step-without-gradients"),
)
def left_out(ledger: Ledger) -> Iterator[Claim]:
    """Weights get gradients and stay at their random start, or stay after being unfrozen.

    Loaded or trained weights may be a backbone, a teacher or a fixed loss network, and
    random ones may be the features of a probe. Those are notes.
    """
    groups: dict[tuple[Model | None, bool], list[Weight]] = {}
    for weight in _strays(ledger):
        layer = weight.layer
        if not (layer and layer.is_hidden):
            is_bare = layer is None and "compiled code" not in ledger.seen
            is_forgotten = is_bare or weight.was_frozen or weight.is_fresh
            groups.setdefault((layer.model if layer else None, is_forgotten), []).append(weight)
    trained = [one for one in ledger.optimizers if one.fed and one.ordinal >= 0]
    for (model, is_forgotten), weights in groups.items() if trained else []:
        optimizer = next((one for one in reversed(trained) if model in one.models), None)
        optimizer = optimizer or weights[0].passed_over_by or trained[-1]
        if model:
            is_own = model.is_optimized or _is_in_series(ledger, model)
        else:
            is_own = all(weight.layer is None for weight in weights)
        is_late = ledger.finished or weights[0].still_for >= _LONG_ENOUGH
        if is_own or not model or any(site.in_train_mode for site in model.sites.values()):
            unfrozen = " They were unfrozen after it was made." * weights[0].was_frozen
            yield Claim(
                optimizer.made or optimizer.stepped_at,
                f"{_never_moved(weights)}, since they are in none of the parameter groups of "
                f"{named(optimizer)}.{unfrozen}",
                weights[0].label,
                sure=is_forgotten and is_own and is_late and not _trains_its_head(model, weights),
            )


@rule(
    "step-without-gradients",
    fix="Give the optimiser trainable weights, and keep the graph from them to the loss.",
    topic="backward",
    sources=_SOURCES,
    lacks=without_steps,
    follows_from=("weights-replaced", "gradients-discarded", "checkpoint-without-graph"),
)
def starved(ledger: Ledger) -> Iterator[Claim]:
    """No step of an optimiser finds a gradient. Beside one that trains, its turn may come later."""
    is_alone = not any(one.fed > 1 for one in ledger.optimizers)
    strays = _strays(ledger)
    for optimizer in ledger.optimizers:
        has_no_pass = ledger.finished and not ledger.passes and not without_steps(ledger)
        if optimizer.fed > 1 or not (optimizer.idle >= 4 or has_no_pass):
            continue
        if any(other.fed > 1 for weight in optimizer.weights for other in weight.holders):
            continue  # it wraps another
        place, why = optimizer.stepped_at, "The backward passes did not reach its weights."
        if not any(weight.trainable for weight in optimizer.weights):
            place, why = optimizer.made or place, "All of its weights are frozen."
        elif has_no_pass:
            why = "No backward pass ran."
        elif ledger.gradients.passes:
            place = ledger.gradients.passes[-1].place
        fresh = [weight for weight in strays if weight.is_fresh]
        steps = optimizer.idle or optimizer.watched
        yield Claim(
            place,
            f"{sentence(named(optimizer))} found no gradient in {steps} steps. {why}"
            + (f" Meanwhile {_never_moved(fresh)}." if fresh else ""),
            sure=(is_alone or bool(fresh)) and "a stock optimiser" in ledger.seen,
        )


@rule(
    "checkpoint-without-graph",
    fix="Pass use_reentrant=False to checkpoint().",
    topic="activation_checkpointing",
    sources=_SOURCES,
    lacks=without_steps,
)
def behind_a_checkpoint(ledger: Ledger) -> Iterator[Claim]:
    """Optimised weights get nothing inside a reentrant checkpoint whose inputs have no graph."""
    for optimizer in ledger.optimizers:
        weights = [
            w for w in optimizer.weights if w.behind_checkpoint and w.trainable and not w.passes
        ]
        if weights and optimizer.watched >= 4:
            yield Claim(
                weights[0].behind_checkpoint,
                f"{listed(weight.label for weight in weights)} got no gradient in "
                f"{optimizer.watched} steps. No input of this reentrant checkpoint requires a "
                "gradient, so the backward pass never enters it.",
                weights[0].label,
            )


@rule(
    "average-in-half-precision",
    fix="Keep the average in float32, and cast it only for use.",
    topic="mixed_precision",
    sources="averages operators",
    lacks=without_steps,
)
def stuck_average(ledger: Ledger) -> Iterator[Claim]:
    """Values that lag far behind their weight are updated, and keep every bit."""
    facts = [one for one in ledger.facts(StuckAverage, 4) if one.stuck >= max(0.6 * one.behind, 40)]
    for fact in facts[:1]:
        yield Claim(
            fact.place,
            f"This {fact.dtype} average of `{fact.weight}` kept its old value in "
            f"{fact.stuck:,} of {fact.behind:,} updates of elements that lagged far behind. The "
            "update is smaller than the rounding.",
            about=fact.dtype,
        )


@rule(
    "ranks-drift-apart",
    fix="Wrap the finished model in DDP, call the wrapper, and step alike on every rank.",
    topic="ddp",
    sources="ranks",
    lacks=without("ranks", "No two ranks were compared."),
)
def drift(ledger: Ledger) -> Iterator[Claim]:
    """Replicated weights differ after a step. Local SGD averages them between its steps.

    Ranks without DDP that never average anything may be an ensemble, which is a note.
    """
    for fact in ledger.facts(Drift):
        yield Claim(
            fact.place,
            f"After step {fact.step}{at(fact.optimizer.stepped_at)}, {listed(fact.names)} differ "
            f"between rank 0 and rank {fact.rank}: {fact.why}.",
            fact.names[0],
            sure=fact.is_synchronised or (ledger.finished and fact.is_in_ddp),
        )
