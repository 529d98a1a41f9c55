"""Validation data that is shared with the training, augmented, or scaled otherwise."""

from collections.abc import Iterator

from ..ledger import Ledger, Model, Site
from ..ledger.data import Spread
from ..ledger.facts import Reassigned
from ..places import Place
from .data import training_loaders, without_loader
from .modes import is_part_of_the_steps
from .rule import Claim, at, listed, rule, without_evaluation, without_steps

_SOURCES = "modules samples loaders fetches operators"


def _evaluations(ledger: Ledger) -> Iterator[tuple[Model, Site]]:
    for model, site in ledger.sites():
        is_apart = (
            site.purpose == "held out" or site.loader or not is_part_of_the_steps(ledger, site)
        )
        if model.steps and site.evaluates and site.purpose != "training" and is_apart:
            yield model, site


def _place(site: Site) -> Place | None:
    return site.loader.made if site.loader else site.place


def _without_comparison(ledger: Ledger) -> str | None:
    why = "No evaluation's samples could be compared with those of the training."
    is_compared = any(site.overlap for _, site in ledger.sites())
    return without_steps(ledger) or without_evaluation(ledger) or (None if is_compared else why)


@rule(
    "validation-overlaps-training",
    fix="Split once, before any oversampling or copying, so that no sample is on both sides.",
    sources=_SOURCES,
    lacks=_without_comparison,
)
def overlap(ledger: Ledger) -> Iterator[Claim]:
    """Samples that a model's steps have used are in its evaluation.

    Each fold of a cross-validation is judged alone. Scoring the training set is told by its name,
    or by covering all of it. Samples with few possible values may be equal by chance.
    """
    for model, site in _evaluations(ledger):
        if not (seen := site.overlap) or seen.is_chance or seen.shared < max(3, seen.samples / 100):
            continue
        if seen.shared >= 0.95 * seen.trained:
            is_sure = bool(site.loader and site.loader.is_named and site.purpose)
            if not is_sure:
                continue
        elif site.purpose:
            is_sure = seen.shared >= seen.samples / 50
        elif seen.shared < 0.95 * seen.samples:
            is_sure = seen.is_mixed and site.is_scored and seen.samples < seen.trained / 2
            is_sure &= ledger.finished and seen.shared >= seen.samples / 20
        else:
            is_sure = False
        if is_sure or site.is_scored or site.purpose:
            yield Claim(
                _place(site),
                f"{seen.shared:,} of the {seen.samples:,} samples on which {model.name} is "
                f"evaluated{at(site.place)} are among the {seen.trained:,} that it was trained on.",
                sure=is_sure,
            )


@rule(
    "validation-augmented",
    fix="Give the validation data its own dataset object, with only the fixed transforms.",
    topic="preprocessing",
    sources=_SOURCES,
    lacks=lambda ledger: (
        None
        if any(site.loader for _, site in _evaluations(ledger))
        else "No DataLoader fed an evaluation."
    ),
)
def augmented(ledger: Ledger) -> Iterator[Claim]:
    """Reading stored, labelled samples for an evaluation draws random numbers.

    Test-time augmentation makes several passes or views. Random masks and pairs have other targets.
    """
    trainers = list(training_loaders(ledger))
    for model, site in _evaluations(ledger):
        if not (loader := site.loader) or not loader.draws or loader in trainers:
            continue
        shapes = {one.spread.shape for one in model.sites.values() if one.steps}
        sites = [one for _, one in ledger.sites() if one.loader is loader]
        if site.spread.shape not in shapes or any(one.passes_in_a_row > 1 for one in sites):
            continue
        is_fixed = loader.sampler != "SequentialSampler" or len(set(loader.first_labels)) == 1
        is_labelled = loader.has_labels and loader.has_store and is_fixed and site.spread.count
        if is_labelled or loader.augmentations:
            through = f", through {listed(loader.augmentations)}" * bool(loader.augmentations)
            shared = [one for one in loader.shares_dataset_with if one in trainers]
            shares = (
                f" It shares its dataset with the training loader{at(shared[0].made)}."
                if shared
                else ""
            )
            yield Claim(
                loader.made,
                f"Reading the samples that {model.name} is evaluated on{at(site.place)} draws "
                f"random numbers{through}, so each evaluation sees other inputs.{shares}",
                sure=(site.is_scored or bool(site.purpose))
                and site.calls <= loader.passes * max(epoch.batches for epoch in loader.epochs),
            )


@rule(
    "subsets-share-transform",
    fix="Make the dataset twice, once with each transform, and split both by the same indices.",
    topic="preprocessing",
    sources="loaders modules",
    lacks=without_loader,
)
def shared_transform(ledger: Ledger) -> Iterator[Claim]:
    """Training reads the dataset that was changed for validation. It may be switched each epoch."""
    for fact in ledger.facts(Reassigned):
        for loader in training_loaders(ledger) if len(fact.readers) > 1 else []:
            if loader in fact.readers:
                yield Claim(
                    fact.place,
                    f"This replaces `{fact.attribute}` of the one {fact.kind} behind both subsets. "
                    f"So the training loader{at(loader.made)} has lost its own `{fact.attribute}`.",
                    sure=ledger.finished or loader.passes > 2,
                )


def _gap(training: Spread, other: Spread) -> tuple[float, float]:
    """The ratio of the deviations, and the distance of the means in the larger of them."""
    low, high = sorted([training.deviation, other.deviation])
    return high / low, abs(training.mean - other.mean) / high


def _is_far(training: Spread, other: Spread) -> bool:
    ratio, shift = _gap(training, other)
    if len(training.shape) == 3:  # images, whose spread a split hardly changes
        return ratio >= 3 or (ratio >= 1.8 and shift >= 0.15) or shift >= 1.5
    return ratio >= (4 if other.deviation > training.deviation else 12) or shift >= 6


def _words(spread: Spread) -> str:
    return f"mean {spread.mean:.3g} and deviation {spread.deviation:.3g}"


def _is_measured(site: Site) -> bool:
    return site.spread.samples >= 16 and site.spread.count >= 200 and site.spread.deviation > 0


@rule(
    "inputs-scaled-differently",
    fix="Scale the inputs exactly once, with the same function for training and for validation.",
    topic="preprocessing",
    sources=_SOURCES,
    lacks=lambda ledger: (
        without_steps(ledger)
        or (
            None
            if any(s.steps and _is_measured(s) for _, s in ledger.sites())
            else "No model was trained on real-valued inputs."
        )
    ),
    follows_from=("getitem-edits-store",),
)
def scaled(ledger: Ledger) -> Iterator[Claim]:
    """An evaluation's inputs have another spread than any in training.

    Beside an evaluation that matches, it may be a test of robustness. Without one that differs,
    images of an unusual range are a note.
    """
    for model in ledger.models:
        trained = [site for site in model.sites.values() if site.steps and _is_measured(site)]
        if not trained:
            continue
        first = trained[0].spread
        sites = [s for m, s in _evaluations(ledger) if m is model and _is_measured(s)]
        sites = [site for site in sites if site.spread.shape[:1] == first.shape[:1]]
        far = [s for s in sites if all(_is_far(one.spread, s.spread) for one in trained)]
        for site in (one for one in far if one.purpose or one.is_scored):
            pair = [one.loader.spread for one in (trained[0], site) if one.loader]
            is_delivered = len(pair) == 2 and all(one.count and one.deviation for one in pair)
            is_alike = is_delivered and _gap(*pair)[0] < 1.5 and _gap(*pair)[1] < 1
            yield Claim(
                site.place if is_alike else _place(site),
                f"{model.name} was trained on inputs with {_words(first)}. Those that it is "
                f"evaluated on{at(site.place)} have {_words(site.spread)}.",
                sure=len(far) == len(sites)
                and (ledger.finished or site.rounds > 1)
                and bool(site.purpose or site.loader),
                about=model,
            )
        is_image = len(first.shape) == 3 and first.shape[0] in (1, 3) and first.low >= 0
        if is_image and not far and (first.high < 0.004 or 200 < first.high <= 255):
            yield Claim(
                _place(trained[0]),
                f"The images that {model.name} is trained on range from {first.low:.3g} to "
                f"{first.high:.3g}, as if they were divided by 255 twice or not at all.",
                sure=False,
            )
